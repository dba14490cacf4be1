"""From logits to a token, by one sequence's own settings and random stream."""

import random
from collections import Counter

import torch
from torch import Tensor

from privray.serving.engine import Sampling, Token


class Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._random = sampling, random.Random(sampling.seed)
        self._said: Counter[int] = Counter()

    def next(self, logits: Tensor) -> Token:
        """`logits` is float32 [vocabulary]."""
        chosen = self._draw(self._adjusted(logits))
        self._said[chosen] += 1
        count = self._sampling.logprobs
        return Token(chosen) if count is None else scored(logits[None], [chosen], count)[0]

    def _adjusted(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._said.items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        if not shifts:
            return logits
        places = torch.tensor(list(shifts), device=logits.device)
        return logits.index_add(0, places, logits.new_tensor(list(shifts.values())))

    def _draw(self, logits: Tensor) -> int:
        sampling, order = self._sampling, None
        if sampling.temperature < 1e-5:
            return int(logits.argmax())
        if sampling.top_k or sampling.top_p < 1:
            logits, order = logits.topk(min(sampling.top_k or len(logits), len(logits)))
        running = (logits / sampling.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        last = min(int(torch.searchsorted(running, sampling.top_p * running[-1])), len(running) - 1)
        place = min(int(torch.searchsorted(running, self._random.random() * running[last], right=True)), last)
        return place if order is None else int(order[place])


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
