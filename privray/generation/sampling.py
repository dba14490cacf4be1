"""From logits to a token, by one sequence's own settings and random stream."""

import random
from collections import Counter

import torch
from torch import Tensor

from privray.generation.protocols import Sampling, Token

# Below this temperature, the likeliest token is taken.
_COLD = 1e-5
# Each row's probabilities are summed in float64, so only this many are held at once.
_ROWS_AT_ONCE = 64


class Sampler:
    """One sequence's settings, its random stream, and the tokens that it has drawn."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling, self.random = sampling, random.Random(sampling.seed)
        self.said: Counter[int] = Counter()

    def adjusted(self, logits: Tensor) -> Tensor:
        """Apply the bias, the penalties, the temperature, top-k and top-p. What cannot be drawn gets −inf."""
        sampling, shifts = self.sampling, dict(self.sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self.said.items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        if shifts:
            places = torch.tensor(list(shifts), device=logits.device)
            logits = logits.index_add(0, places, logits.new_tensor(list(shifts.values())))
        is_greedy = sampling.temperature < _COLD
        if not is_greedy:
            logits = logits / sampling.temperature
        if not (is_greedy or sampling.top_k or sampling.top_p < 1):
            return logits
        best, order = logits.topk(1 if is_greedy else min(sampling.top_k or len(logits), len(logits)))
        chances = best.softmax(-1)
        is_past_top_p = chances.cumsum(-1, dtype=torch.float64) - chances >= sampling.top_p
        is_past_top_p[0] = False
        return torch.full_like(logits, -torch.inf).scatter(0, order, best.masked_fill(is_past_top_p, -torch.inf))


def draw(samplers: list[Sampler], logits: Tensor) -> list[Token]:
    """Draw a token for each sampler from its row of `logits`. Rows go together, so a GPU is waited for rarely."""
    tokens = []
    for start in range(0, len(samplers), _ROWS_AT_ONCE):
        some, rows = samplers[start : start + _ROWS_AT_ONCE], logits[start : start + _ROWS_AT_ONCE].float()
        adjusted = torch.stack([sampler.adjusted(row) for sampler, row in zip(some, rows, strict=True)])
        running = adjusted.softmax(-1).cumsum(-1, dtype=torch.float64)
        points = running.new_tensor([[1 - sampler.random.random()] for sampler in some]) * running[:, -1:]
        drawn = torch.searchsorted(running, points)[:, 0].clamp(max=rows.shape[1] - 1).tolist()
        for sampler, row, token in zip(some, rows, drawn, strict=True):
            sampler.said[token] += 1
            count = sampler.sampling.logprobs
            tokens.append(Token(token) if count is None else scored(row[None], [token], count)[0])
    return tokens


def scored(logits: Tensor, tokens: list[int], count: int) -> list[Token]:
    """Each token under its row of `logits`, with that row's `count` likeliest."""
    found = []
    # In blocks, so that a long prompt's logits are not copied whole.
    for block, targets in zip(logits.split(256), torch.tensor(tokens, device=logits.device).split(256), strict=True):
        log_probs = block.float().log_softmax(-1)
        own, (values, ids) = log_probs.gather(1, targets[:, None])[:, 0], log_probs.topk(count)
        for token, logprob, *top in zip(targets.tolist(), own.tolist(), ids.tolist(), values.tolist(), strict=True):
            found.append(Token(token, logprob, tuple(zip(*top, strict=True))))
    return found
