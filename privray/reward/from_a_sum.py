"""Fit a linear reward to a noisy sum. This sees no vote, so it is post-processing.

If a pair with features z gets a vote of ±1 with mean θ·z, the sum is near a Gaussian, with mean `slope` @ θ.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, ndtri, softmax

from privray.data.selection import PrivatePairs
from privray.reward.linear import Features, unit

Array = NDArray[np.float64]
ENCODER_FEATURES = Features(reads_prompt=False, length_weight=1.0)
# Length's share of the features' mean square.
_LENGTH_SHARE = 0.25
_NEGLIGIBLE = 1e-10

# The prior's variance for the weight of length, and those that the sum chooses among for the other weights.
_LENGTH_VARIANCE = 0.36
_VARIANCES = 0.006 * 4.0 ** np.arange(6)


@dataclass(frozen=True)
class Rows:
    """Each row's distinct pair, and its person, both counted from 0."""

    pairs: NDArray[np.int64]
    people: NDArray[np.int64]

    @staticmethod
    def of(pairs: NDArray[np.int64], annotators: NDArray[Any] | None) -> "Rows":
        """Without annotators, each row is a person."""
        return Rows(pairs, np.arange(len(pairs)) if annotators is None else np.unique_inverse(annotators)[1])

    @property
    def people_count(self) -> int:
        return int(self.people.max()) + 1

    def repeats(self, distinct_pairs: int) -> NDArray[np.int64]:
        return np.bincount(self.pairs, minlength=distinct_pairs)


def distinct_pairs(pairs: PrivatePairs, *, by_annotator: bool) -> tuple[PrivatePairs, Rows]:
    """One row for each text, and the kept rows. Pairs are numbered by their hash, as `write_pairs` orders them."""
    index, kept = pairs.snapshot.index, np.flatnonzero(pairs.kept)
    hashes = np.column_stack([index["high"][kept], index["low"][kept]]).astype(np.uint64)
    _, firsts, numbers = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    is_first = np.zeros(len(index), np.bool_)
    is_first[kept[firsts]] = True
    return replace(pairs, kept=is_first), Rows.of(numbers.ravel(), index["annotator"][kept] if by_annotator else None)


@dataclass(frozen=True)
class Directions:
    """The principal directions of pairs' differences, largest first.

    A difference is the first response's embedding less the second's, and then the same for log length.
    """

    vectors: Array
    mean_squares: Array
    length_mean_square: float

    @staticmethod
    def of(blocks: Iterable[NDArray[np.floating]], repeats: NDArray[np.int64]) -> "Directions":
        """`blocks` hold the distinct pairs' differences, and `repeats` says how many rows each pair has."""
        moment, start = np.zeros(()), 0
        for block in blocks:
            moment = moment + second_moment(block, repeats[start : start + len(block)] / repeats.sum())
            start += len(block)
        mean_squares, vectors = np.linalg.eigh(moment[:-1, :-1])
        kept = np.flatnonzero(mean_squares > _NEGLIGIBLE)[::-1]
        return Directions(vectors[:, kept], mean_squares[kept], float(moment[-1, -1]))

    def features(self, differences: NDArray[np.floating], dimensions: int) -> Array:
        """Unit rows: length, and then the leading directions. These are not whitened, which only spreads the noise."""
        length = differences[:, -1] * _scale(_LENGTH_SHARE, self.length_mean_square)
        scale = _scale(1 - _LENGTH_SHARE, self.mean_squares[:dimensions].sum())
        return unit(np.column_stack([length, differences[:, :-1] @ self.vectors[:, :dimensions] * scale]))


def second_moment(rows: NDArray[np.floating], weights: NDArray[np.floating]) -> Array:
    rows = np.asarray(rows, np.float64)
    return (rows.T * weights) @ rows


def _scale(share: float, mean_square: float) -> float:
    return float(np.sqrt(share / mean_square)) if mean_square > _NEGLIGIBLE else 0.0


@dataclass(frozen=True)
class SumModel:
    """`covariance` is the sum's if the votes are fair coins: their own scatter, and the noise."""

    slope: Array
    covariance: Array

    @staticmethod
    def of(features: Array, rows: Rows, noise_std: float, flip_probability: float = 0.0) -> "SumModel":
        votes, people = len(rows.pairs), rows.people_count
        moment = second_moment(features, rows.repeats(len(features)) / votes)
        # Scaling k votes to unit length divides each by about √k. The true factors are secret, so the mean k stands in.
        slope = (1 - 2 * flip_probability) * math.sqrt(votes * people) * moment
        return SumModel(slope, people * moment + max(noise_std**2, 1e-6) * np.eye(len(moment)))

    def weights(self, total: Array) -> Array:
        """θ's posterior mean: ridge regression, averaged over ridges by how likely each makes the sum."""
        fits, log_likelihoods = [], []
        for variance in _VARIANCES:
            prior = np.r_[_LENGTH_VARIANCE, np.full(len(total) - 1, variance)]
            spread = (self.slope * prior) @ self.slope + self.covariance
            solved = np.linalg.solve(spread, total)
            fits.append(prior * (self.slope @ solved))
            log_likelihoods.append(-(total @ solved + np.linalg.slogdet(spread)[1]) / 2)
        return softmax(log_likelihoods) @ np.array(fits)

    def signal(self, total: Array) -> float:
        """How far the sum is from what fair coins and the noise would give. The first feature is length."""
        return signal(np.linalg.solve(np.linalg.cholesky(self.covariance), total))


def log_odds(features: Array, weights: Array) -> Array:
    """That the first response wins. Under Bradley–Terry a vote's mean is tanh(log-odds / 2), near half of them."""
    return 2 * features @ weights


def signal(deviations: NDArray[np.float64]) -> float:
    """A one-sided z-score from 0 to 37. `deviations` would be standard normal if the votes were fair coins.

    It is the best of three chi-square tests, with Bonferroni's correction: on the first feature, on the leading ones,
    and on all. So votes with no signal pass 1.645 at most about one time in twenty.
    """
    sizes = np.unique(np.minimum([1, 8, len(deviations)], len(deviations)))
    p_value = len(sizes) * chdtrc(sizes, np.cumsum(deviations**2)[sizes - 1]).min()
    return abs(float(ndtri(np.clip(p_value, 1e-300, 0.5))))
