"""A linear reward that is fitted to released votes, and gives each pair a soft label. It reads only the release.

A pair's own vote has no part in the reward that scores it. So the two are separate evidence, and their log-odds add up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from torch import Tensor

from privray.models.packing import TokenPair, each_response, pack
from privray.models.sharding import ShardedModel
from privray.models.token_store import TokenStore
from privray.reward.basis import load_features
from privray.reward.fit import ROWS_AT_ONCE, Block, Evidence, Prior

# A wider model's states are summed down to this, which bounds the teacher's memory and time.
_MOST_STATES = 1024
# Of the encoder's. Every worker holds a square of all the features for each fold.
MOST_DIRECTIONS = 1024

Values = NDArray[np.float64]
FOLDS = 5
# The last features are length and likelihood. Either can carry a preference alone, so each is a block of its own.
PLAIN_FEATURES = 2


class Described(NamedTuple):
    """The encoder's features for the training rows, in a file that `Basis.write_features` wrote."""

    path: Path
    blocks: list[Block]

    def load(self) -> NDArray[np.float32]:
        return load_features(self.path, sum(block.size for block in self.blocks))


def feature_count(model: ShardedModel) -> int:
    return min(model.policy.causal_lm.config.get_text_config().hidden_size, _MOST_STATES) + PLAIN_FEATURES


@torch.no_grad()
def score_with_features(model: ShardedModel, pairs: Sequence[TokenPair]) -> Tensor:
    """[pairs, 2 + features]: both log-probabilities, and then the first response's features less the second's.

    A response's features are its mean hidden state, the log of its length, and its log-probability a token.
    """
    width, outputs, responses = feature_count(model) - PLAIN_FEATURES, [], each_response(pairs)
    found = torch.zeros(len(responses), 1 + feature_count(model), device=model.device)
    last_block = model.policy.last_block()
    with last_block.register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out)):
        for indexes, log_probs in model.passes(responses):
            states = torch.nn.functional.layer_norm(last := outputs.pop().float(), last.shape[-1:])
            if own := [responses[index] for index in indexes]:
                lengths = torch.tensor([response.lengths for response in own], device=model.device)
                means = _mean_states(states, own, model.policy.packed)
                means = torch.nn.functional.pad(means, (0, -means.shape[1] % width)).view(len(own), -1, width).sum(1)
                found[indexes] = torch.cat([log_probs, means, lengths.log(), log_probs / lengths], dim=1)
    model.release()
    dist.all_reduce(found)
    first, second = found.view(len(pairs), 2, -1).unbind(1)
    return torch.cat([first[:, :1], second[:, :1], (first - second)[:, 1:]], dim=1)


def _mean_states(states: Tensor, pairs: list[TokenPair], packed: bool) -> Tensor:
    """For each response, over the states that predict its tokens."""
    if packed:
        layout = pack(pairs)
        each = states[0, layout.sources].split(np.bincount(layout.owners).tolist())
    else:
        places = [len(pair.prompt) - 1 + np.flatnonzero(mask) for pair in pairs for mask in pair.masks]
        each = tuple(own[place] for own, place in zip(states, places, strict=True))
    return torch.stack([own.mean(0) for own in each])


def folds_of(store: TokenStore) -> NDArray[np.int64]:
    """Split by prompt, so that the teacher is judged on new prompts. With very few prompts, split by pair."""
    rows = (store.pairs([row])[0] for row in range(len(store)))
    keys = np.array([[crc32(part.tobytes()) for part in (pair.prompt, *pair.responses)] for pair in rows], np.int64)
    groups = keys[:, 0] if len(np.unique(keys[:, 0])) >= 2 * FOLDS else keys.sum(axis=1)
    return np.unique(groups, return_inverse=True)[1] % FOLDS


@dataclass(frozen=True)
class Teaching:
    """`log_odds` is the reward's that each pair's first response won, and `labels` the posterior chance of that."""

    log_odds: Values
    labels: Values


def teach(
    states: NDArray[np.floating],
    second_won: NDArray[np.bool_],
    flips: Values,
    folds: NDArray[np.int64],
    described: Described | None = None,
) -> Teaching:
    """`states` has each pair's features from the base model, the first response's less the second's.

    The pairs of one fold are scored by a reward that is fitted to the others. Features are read a block at a time.
    """
    signs, kept = np.where(second_won, -1.0, 1.0), 1 - 2 * flips
    blocks = [Block(states.shape[1] - PLAIN_FEATURES, 0.03), *[Block(1, 0.015)] * PLAIN_FEATURES]
    parts, blocks = ([states, described.load()], blocks + described.blocks) if described else ([states], blocks)
    width = sum(block.size for block in blocks)
    moments, sums = np.zeros((FOLDS, width, width)), np.zeros((FOLDS, width))
    for rows, block in _blocks(parts):
        # In a mixture of releases, a noisier vote counts for less.
        block *= kept[rows, None]
        for fold in range(FOLDS):
            own = folds[rows] == fold
            moments[fold] += block[own].T @ block[own]
            sums[fold] += signs[rows][own] @ block[own]
    # A few of a language model's states are far larger than the rest, so those are standardised.
    mean_squares, scale = moments.sum(0).diagonal() / (kept @ kept), np.ones(width)
    scale[: states.shape[1]] = (mean_squares[: states.shape[1]] + 1e-12) ** -0.5
    moments *= np.outer(scale, scale)
    sums *= scale

    whole = Evidence(moments.sum(0), sums.sum(0))
    prior = Prior.of(blocks, mean_squares * scale**2, whole)
    others = (Evidence(whole.precision - moments[fold], whole.pull - sums[fold]) for fold in range(FOLDS))
    rewards, margins = scale * np.array(list(map(prior.weights, others))), np.empty(len(signs))
    for rows, block in _blocks(parts):
        margins[rows] = (block * rewards[folds[rows]]).sum(axis=1)
    log_odds = _calibrated(margins, signs, flips)
    return Teaching(log_odds, expit(log_odds - signs * logit(flips)))


def _blocks(parts: list[NDArray[np.floating]]) -> Iterator[tuple[slice, Values]]:
    for start in range(0, len(parts[0]), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        block = np.concatenate([part[rows] for part in parts], axis=1, dtype=np.float64)
        yield rows, np.nan_to_num(block, copy=False, posinf=0, neginf=0)


def _calibrated(margins: Values, signs: Values, flips: Values) -> Values:
    """Turn margins into log-odds, at the scale that explains the released votes best. With no signal, that is zero."""
    margins = margins / max(float(np.sqrt(np.mean(margins**2))), 1e-30)

    def loss(scale: float) -> float:
        # A mild prior keeps a few lucky votes from making the reward sure of itself.
        return float(-np.log(flips + (1 - 2 * flips) * expit(scale * signs * margins)).sum() + scale**2 / 8)

    return minimize_scalar(loss, bounds=(0, 10), method="bounded").x * margins
