"""Estimates with 95% intervals. Items are taken as independent."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z = 1.959963984540054
_RESAMPLES = 400
# No thumb weighs more than 1/(2 × this).
_LEAST_SHARE = 0.01


def share(name: str, outcomes: ArrayLike) -> dict[str, Any]:
    """The mean of outcomes from 0 to 1, with Wilson's interval, which stays honest near either end."""
    count, seen = np.size(outcomes), float(np.mean(np.asarray(outcomes)))
    centre = (seen + Z**2 / (2 * count)) / (1 + Z**2 / count)
    reach = Z * math.sqrt(seen * (1 - seen) / count + (Z / (2 * count)) ** 2) / (1 + Z**2 / count)
    return {name: seen, f"{name}_interval": [max(centre - reach, 0.0), min(centre + reach, 1.0)]}


def mean(name: str, values: ArrayLike) -> dict[str, Any]:
    """Give the mean with Student's interval, which one value does not have."""
    from scipy.special import stdtrit

    values = np.asarray(values, np.float64)
    centre, interval = float(values.mean()), None
    if len(values) > 1:
        error = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1)) / math.sqrt(len(values))
        interval = [centre - error, centre + error]
    return {name: centre, f"{name}_interval": interval}


def resampled(statistic: Callable[[NDArray[np.int64]], ArrayLike], count: int) -> NDArray[np.float64]:
    """The statistic of each bootstrap sample of rows. The samples depend on `count` alone, so two calls are paired."""
    rng = np.random.default_rng(count)
    return np.array([statistic(rng.integers(0, count, count)) for _ in range(_RESAMPLES)], np.float64)


def middle_range(draws: NDArray[np.float64]) -> list[float] | None:
    draws = draws[np.isfinite(draws)]
    return np.percentile(draws, [2.5, 97.5]).tolist() if len(draws) else None


def sides_with(margins: NDArray[np.floating]) -> NDArray[np.floating]:
    """A margin of exactly zero counts half."""
    return (np.sign(margins) + 1) / 2


def agreement(margins: NDArray[np.floating], flip_probability: float = 0.0) -> dict[str, Any]:
    """Accuracy and mean margin, where a margin is positive if the model sides with the recorded vote.

    Flips at rate p turn a true accuracy t into p + (1 − 2p)·t and shrink the mean margin by 1 − 2p,
    so both are scaled back.
    """
    signal, (seen, bounds) = 1 - 2 * flip_probability, share("", sides_with(margins)).values()
    accuracy, *interval = (min(max((value - flip_probability) / signal, 0.0), 1.0) for value in (seen, *bounds))
    return {
        "pairs": len(margins),
        "reward_accuracy": accuracy,
        "reward_accuracy_interval": interval,
        **mean("reward_margin", np.asarray(margins, np.float64) / signal),
    }


Values = NDArray[np.float64]


class Ranking(NamedTuple):
    """`auc` is the chance that a response whose thumb is truly up outscores one whose thumb is truly down.

    `outcomes` has each thumb's part in that, as values whose mean it is, so two rankings of one sample pair up.
    `signal` is Mann and Whitney's z on the recorded thumbs.
    """

    auc: float
    interval: list[float]
    outcomes: Values
    signal: float

    def named(self, name: str) -> dict[str, Any]:
        return {name: self.auc, f"{name}_interval": self.interval}


def rank_thumbs(scores: NDArray[np.floating], is_down: NDArray[np.bool_], flip_probability: float = 0.0) -> Ranking:
    """A tie counts half. A flipped thumb is an up of weight (z − p)/(1 − 2p), and a down of the rest."""
    count, places = len(scores), np.unique(scores, return_inverse=True)[1]

    def lead(weights: Values) -> Values:
        """For each thumb, half of the weight that it outscores less the weight that outscores it."""
        tied = np.bincount(places, weights)
        return (np.cumsum(tied) - tied / 2)[places] - weights.sum() / 2

    ranks, recorded = lead(np.ones(count)), (~is_down).astype(np.float64)
    spread = math.sqrt(recorded.var() * (ranks @ ranks) * count / max(count - 1, 1))
    signal = float(recorded @ ranks) / spread if spread else 0.0
    up = (recorded - flip_probability) / (1 - 2 * flip_probability)
    ups, downs = float(up.sum()), count - float(up.sum())
    if min(ups, downs) < 0.5:
        return Ranking(0.5, [0.0, 1.0], np.full(count, 0.5), signal)
    # Each thumb meets every other one, but not itself.
    meetings = ups * downs - float(up @ (1 - up))
    gain = float(up @ ranks) / meetings
    parts = (up * (lead(1 - up) - gain * downs) - (1 - up) * (lead(up) + gain * ups)) / meetings
    parts -= parts.mean()
    auc, reach = min(max(0.5 + gain, 0.0), 1.0), Z * float(np.linalg.norm(parts))
    # DeLong's interval has no width when a few thumbs are all in order. Wilson's, on the rarer class, still has.
    low, high = share("", np.full(max(1, int(min(ups, downs))), auc))["_interval"]
    interval = [max(min(low, 0.5 + gain - reach), 0.0), min(max(high, 0.5 + gain + reach), 1.0)]
    return Ranking(auc, interval, 0.5 + gain + count * parts, signal)


def up_share(is_down: NDArray[np.bool_], flips: NDArray[np.float64]) -> float:
    """Estimate the share of true thumbs up, as (q − p)/(1 − 2p), where q is the share of recorded ups.

    In a mixture, a noisier thumb counts for less.
    A class that seems rarer than the estimate's own error may be all flips, so it is weighted as if it were that rare.
    """
    kept = 1 - 2 * flips
    information = float(np.square(kept).sum())
    found = float(kept @ (~is_down - flips)) / information
    error = float(np.sqrt(np.square(kept) @ (flips * (1 - flips)))) / information
    least = min(max(error, _LEAST_SHARE), 0.5)
    return min(max(found, least), 1 - least)
