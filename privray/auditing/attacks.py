"""What a model gives away: attacks on membership and on votes, and the divergence of single records."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp
from scipy.stats import binom

from privray.evaluation.samples import Sample, all_of, towards_winner
from privray.evaluation.subjects import Trained
from privray.privacy.estimates import Z, share, sides_with
from privray.reward.encoder import Describers, LinearScorer
from privray.reward.linear import Rewards

FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
Signals = dict[str, NDArray[np.float64]]


def memorization(seen: NDArray[np.float64], unseen: NDArray[np.float64]) -> dict[str, Any]:
    """Compare accuracy on training votes and on unseen ones. The difference has Newcombe's interval."""
    both = share("training_accuracy", sides_with(seen)) | share("unseen_accuracy", sides_with(unseen))
    a, (a_low, a_high), b, (b_low, b_high) = both.values()
    bounds = [a - b - math.hypot(a - a_low, b_high - b), a - b + math.hypot(a_high - a, b - b_low)]
    counts = {"training_pairs": len(seen), "unseen_pairs": len(unseen)}
    return counts | both | {"memorization_advantage": a - b, "memorization_advantage_interval": bounds}


def model_signals(model: Trained, sample: Sample) -> Signals:
    """Calibrated by the base, since a reference after SFT has seen the members too."""
    (own, tokens), (base, _) = (model.log_probs(source, sample) for source in (model.policy, model.base))
    signals = {"loss": own[:, 0] / tokens[:, 0], "reference": (own - base)[:, 0] / tokens[:, 0]}
    return signals if sample.is_thumbs else signals | {"margin": model.scores(sample).margins}


def reward_margins(rewards: Rewards, models: Describers, sample: Sample) -> NDArray[np.float64]:
    prompts, firsts, seconds, _ = zip(*sample, strict=True)
    scores = LinearScorer(rewards, models, 0).scores(prompts * 2, firsts + seconds)[0]
    return -np.diff(towards_winner(scores.reshape(2, -1).T, sample.second_won))[:, 0]


def set_signals(pairs: Path, rewards: Rewards, models: Describers, sample: Sample) -> Signals:
    """A set has no model, so its word pairs are counted. Its rejected side calibrates for the generator."""
    synthetic = all_of(pairs)
    liked, disliked = (_Bigrams(synthetic.side(winners=side)) for side in (True, False))
    own, other = (np.array([counts.score(text) for text in sample.side(winners=True)]) for counts in (liked, disliked))
    return {"loss": own, "reference": own - other, "margin": reward_margins(rewards, models, sample)}


class _Bigrams:
    def __init__(self, texts: Iterable[str]) -> None:
        self._pairs = Counter(pair for text in texts for pair in self._split(text))
        self._firsts = Counter(first for first, _ in self._pairs.elements())

    def score(self, text: str) -> float:
        """The mean log-probability of a word, with add-one smoothing."""
        chances = [(self._pairs[pair] + 1) / (self._firsts[pair[0]] + len(self._firsts)) for pair in self._split(text)]
        return float(np.log(chances).mean())

    @staticmethod
    def _split(text: str) -> Iterable[tuple[str, str]]:
        return pairwise(["", *re.findall(r"\w+", text.casefold()), ""])


def attack(members: NDArray[np.float64], others: NDArray[np.float64]) -> dict[str, Any]:
    """AUC with DeLong's interval, and the true-positive rate at each false-positive rate that `others` can show."""
    beaten, beating = _share_below(others, members), 1 - _share_below(members, others)
    area = float(beaten.mean())
    error = Z * math.sqrt(sum(part.var() / max(len(part) - 1, 1) for part in (beaten, beating)))
    falling = np.sort(others)[::-1]

    def caught(rate: float) -> NDArray[np.bool_]:
        return members > falling[int(rate * len(others) + 1e-9)]

    shown = [rate for rate in FALSE_POSITIVE_RATES if rate * len(others) >= 1]
    curve = np.unique(np.geomspace(1, len(others), 40).astype(int))[:-1] / len(others)
    return {
        "auc": area,
        "auc_interval": [max(area - error, 0), min(area + error, 1)],
        "rates": [{"false_positive_rate": rate, **share("true_positive_rate", caught(rate))} for rate in shown],
        "curve": [*([float(rate), float(caught(rate).mean())] for rate in curve), [1.0, 1.0]],
    }


def _share_below(population: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """An equal one counts half."""
    rising = np.sort(population)
    return (np.searchsorted(rising, values, "left") + np.searchsorted(rising, values, "right")) / (2 * len(rising))


Array = NDArray[np.float64]


def log_moment(order: float, rate: float, multipliers: Array) -> Array:
    """(α − 1) times a sampled Gaussian's divergence. It is convex in α, so a chord between whole orders bounds it."""

    def whole(alpha: int) -> Array:
        taken = np.arange(alpha + 1)
        growth = taken * (taken - 1) / (2 * multipliers[..., None] ** 2)
        return np.maximum(logsumexp(binom.logpmf(taken, alpha, rate) + growth, axis=-1), 0)

    below, part = int(order), order % 1
    return (1 - part) * whole(below) + part * whole(below + 1) if part else whole(below)


def weighted_moments(order: float, rate: float, multipliers: Array) -> tuple[Array, Array]:
    """The theorem's exponent for each entry of `multipliers`, whose last axis is the steps, and each step's weight."""
    steps = multipliers.shape[-1]
    p, exponents, weights = 3 * steps, np.empty_like(multipliers), np.empty(steps)
    for back in range(steps):
        exponents[..., -1 - back] = p * log_moment(order, rate, multipliers[..., -1 - back])
        weights[-1 - back] = ((p - 1) / p) ** back / p
        order = p * order / (p - 1) - 1 / p
    return exponents, weights


def composed(order: float, exponents: Array, weights: Array) -> Array:
    """Estimate each record's divergence, in the worse direction (Thudi et al. 2024, "Gradients Look Alike").

    The input is [directions, runs, records, steps]. A clipped gradient of norm Δ leaks as a sampled Gaussian with
    multiplier σC/Δ. Their theorem's expectation is taken over a few runs, so this is no bound.
    """
    expected = logsumexp(exponents, axis=1) - np.log(exponents.shape[1])
    return (expected @ weights).max(axis=0) / (order - 1)
