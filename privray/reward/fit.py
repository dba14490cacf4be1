"""Fit a linear reward to released votes, or to a noisy sum. Neither reads a true vote, so this is post-processing.

A pair with features z gets a vote of ±1 with mean θ·z. A Gaussian prior on θ then has a posterior in closed form.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from scipy.special import chdtrc, ndtri, softmax

from privray.data.selection import PrivatePairs

Array = NDArray[np.float64]
_NEGLIGIBLE = 1e-10
# The factors on a block's usual variance that the votes choose among.
_FACTORS = 4.0 ** np.arange(-3, 4)
_MOST_VARIANCE = 1.0
ROWS_AT_ONCE = 2048


class Block(NamedTuple):
    """Features that are shrunk alike. `variance` is how much of the votes' variance they explain, as a rule.

    `mean` is the correlation with the votes that a single feature is expected to have.
    """

    size: int
    variance: float
    mean: float = 0.0


@dataclass(frozen=True)
class Rows:
    """Each row's distinct pair, and its person, both counted from 0."""

    pairs: NDArray[np.int64]
    people: NDArray[np.int64]

    @staticmethod
    def of(pairs: NDArray[np.int64], annotators: NDArray[Any] | None) -> "Rows":
        """Number the people. Without annotators, each row is one."""
        return Rows(pairs, np.arange(len(pairs)) if annotators is None else np.unique_inverse(annotators)[1])

    @property
    def people_count(self) -> int:
        return int(self.people.max()) + 1

    def repeats(self, distinct_pairs: int) -> NDArray[np.int64]:
        return np.bincount(self.pairs, minlength=distinct_pairs)


def distinct_pairs(pairs: PrivatePairs, *, by_annotator: bool) -> tuple[PrivatePairs, Rows]:
    """Give one row for each text, and the kept rows. Pairs are numbered by hash, as `write_pairs` orders them."""
    index, kept = pairs.snapshot.index, np.flatnonzero(pairs.kept)
    hashes = np.column_stack([index["high"][kept], index["low"][kept]]).astype(np.uint64)
    _, firsts, numbers = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    is_first = np.zeros(len(index), np.bool_)
    is_first[kept[firsts]] = True
    return replace(pairs, kept=is_first), Rows.of(numbers.ravel(), index["annotator"][kept] if by_annotator else None)


def second_moment(rows: NDArray[np.floating], weights: NDArray[np.floating]) -> Array:
    moment = np.zeros((rows.shape[1], rows.shape[1]))
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = np.asarray(rows[start : start + ROWS_AT_ONCE], np.float64)
        moment += (some.T * weights[start : start + ROWS_AT_ONCE]) @ some
    return moment


class Evidence(NamedTuple):
    """What the data says of θ: its log-likelihood is `pull`·θ − θ·`precision`·θ/2."""

    precision: Array
    pull: Array


@dataclass(frozen=True)
class Prior:
    """The mean and the standard deviation of each weight."""

    means: Array
    deviations: Array

    @staticmethod
    def of(blocks: Sequence[Block], mean_squares: Array, evidence: Evidence) -> "Prior":
        """Give each block the variance that the evidence makes likely, by averaging over a few in log space."""
        sizes = [block.size for block in blocks]
        totals = np.array([own.sum() for own in np.split(mean_squares, np.cumsum(sizes)[:-1])])
        scales = np.where(totals > _NEGLIGIBLE, totals.clip(_NEGLIGIBLE) ** -0.5, 0)
        means = np.repeat(scales * [block.mean for block in blocks], sizes)

        def at(variances: Array) -> Prior:
            return Prior(means, np.repeat(scales * np.sqrt(variances), sizes))

        variances, places = np.array([block.variance for block in blocks]), np.arange(len(blocks))
        # The widest go first, since what they explain is the noise that the others are judged in.
        for place in sorted(np.flatnonzero(scales), key=lambda place: -sizes[place]):
            tried = (variances[place] * _FACTORS).clip(max=_MOST_VARIANCE)
            likelihoods = [at(np.where(places == place, one, variances))._solve(evidence)[1] for one in tried]
            variances[place] = np.exp(softmax(likelihoods) @ np.log(tried))
        return at(variances)

    def weights(self, evidence: Evidence) -> Array:
        """Give θ's posterior mean, which is a ridge regression."""
        return self._solve(evidence)[0]

    def _solve(self, evidence: Evidence) -> tuple[Array, float]:
        """Give the posterior mean, and the log-likelihood of the evidence, up to a constant."""
        scale = self.deviations
        pull = scale * (evidence.pull - evidence.precision @ self.means)
        factor = cho_factor(evidence.precision * np.outer(scale, scale) + np.eye(len(scale)), check_finite=False)
        solved = cho_solve(factor, pull, check_finite=False)
        return self.means + scale * solved, float(pull @ solved / 2 - np.log(factor[0].diagonal()).sum())


@dataclass(frozen=True)
class SumModel:
    """A sum of people's signed features is near a Gaussian with mean `slope` × `moment` @ θ.

    `root` is the Cholesky factor of its covariance if the votes are fair coins: their own scatter, and the noise.
    """

    moment: Array
    slope: float
    root: Array

    @staticmethod
    def of(features: NDArray[np.floating], rows: Rows, noise_std: float, flip_probability: float = 0.0) -> "SumModel":
        votes, people = len(rows.pairs), rows.people_count
        moment = second_moment(features, rows.repeats(len(features)) / votes)
        # Scaling k votes to unit length divides each by about √k. The true factors are secret, so the mean k stands in.
        slope = (1 - 2 * flip_probability) * math.sqrt(votes * people)
        covariance = people * moment + max(noise_std**2, 1e-6) * np.eye(len(moment))
        return SumModel(moment, slope, cholesky(covariance, lower=True))

    def weights(self, total: Array, blocks: Sequence[Block]) -> Array:
        slopes = solve_triangular(self.root, self.slope * self.moment, lower=True)
        evidence = Evidence(slopes.T @ slopes, slopes.T @ self._deviations(total))
        return Prior.of(blocks, self.moment.diagonal(), evidence).weights(evidence)

    def signal(self, total: Array, *, has_constant: bool = False) -> float:
        """Say how far the sum is from what fair coins and the noise give. That most thumbs are up is no signal."""
        return signal(self._deviations(total)[has_constant:])

    def _deviations(self, total: Array) -> Array:
        return solve_triangular(self.root, total, lower=True)


def log_odds(features: NDArray[np.floating], weights: Array) -> Array:
    """Give the log-odds that each first response wins. A vote's mean is tanh(log-odds / 2), near half of them."""
    blocks = np.split(features, range(ROWS_AT_ONCE, len(features), ROWS_AT_ONCE))
    return 2 * np.concatenate([block @ weights for block in blocks])


def signal(deviations: NDArray[np.float64]) -> float:
    """A one-sided z-score from 0 to 37. `deviations` would be standard normal if the votes were fair coins.

    It is the best of three chi-square tests, with Bonferroni's correction: on the first feature, on the leading ones,
    and on all. So votes with no signal pass 1.645 at most about one time in twenty.
    """
    sizes = np.unique(np.minimum([1, 8, len(deviations)], len(deviations)))
    p_value = len(sizes) * chdtrc(sizes, np.cumsum(deviations**2)[sizes - 1]).min()
    return abs(float(ndtri(np.clip(p_value, 1e-300, 0.5))))
