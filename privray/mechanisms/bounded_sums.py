"""The sums that DPPrefSyn adds noise to.

Each is a sum over givers of a term that depends on that giver's rows and on noisy results alone, and
whose L2 norm is at most 1. So leaving a giver out moves it by at most 1, whatever their rows hold.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from privray.mechanisms.givers import Givers, Vectors
from privray.models.rewards import unit

# Far above float64's rounding error.
_MARGIN = 1 + 1e-9


def _clipped(terms: Vectors) -> Vectors:
    return terms / np.maximum(1, np.linalg.norm(terms, axis=1, keepdims=True) * _MARGIN)


def _by_cluster(terms: Vectors, clusters: NDArray[np.int64], count: int) -> Vectors:
    """A term lands in one cluster's row, so the stacked sum is as sensitive as one row. Cluster -1 is none."""
    return (clusters == np.arange(count)[:, None]) @ _clipped(terms)


@dataclass(frozen=True)
class Traits:
    """What givers are clustered by: one unit vector each, or zero for a giver who has none.

    `all-votes` is their mean difference along `basis`. `odd-votes` takes every second pair, and so leaves
    the rest to fit rewards that the choice of cluster cannot have flattered. `prompt` reads no vote.
    """

    source: Literal["all-votes", "odd-votes", "prompt"]
    basis: Vectors
    projection: Vectors | None = None

    def of(self, givers: Givers) -> Vectors:
        rows = unit(givers.prompts if self.source == "prompt" else givers.directions @ self.basis)
        traits = unit(givers.sums(rows * givers.is_odd if self.source == "odd-votes" else rows))
        return traits if self.projection is None else unit(traits @ self.projection)

    def nearest(self, givers: Givers, centroids: Vectors) -> tuple[Vectors, NDArray[np.int64]]:
        traits = self.of(givers)
        return traits, np.where(traits.any(axis=1), (traits @ centroids.T).argmax(axis=1), -1)


def difference_moment(givers: Givers) -> Vectors:
    """Σ d·dᵀ, with each giver's part cut to a Frobenius norm of 1."""
    rows, starts = unit(givers.differences), givers.starts
    for giver in np.flatnonzero(givers.counts > 1):
        own = rows[starts[giver] : starts[giver] + givers.counts[giver]]
        # Both products have the same norm, so take the smaller.
        norm = np.linalg.norm(own @ own.T if len(own) < own.shape[1] else own.T @ own)
        own /= np.sqrt(np.maximum(1, norm))
    return rows.T @ rows / _MARGIN


def difference_sum(basis: Vectors, givers: Givers) -> Vectors:
    return _clipped(givers.sums(unit(givers.directions @ basis))).sum(axis=0)


def trait_moment(traits: Traits, givers: Givers) -> Vectors:
    rows = _clipped(traits.of(givers))
    return rows.T @ rows


def cluster_sums(traits: Traits, centroids: Vectors, givers: Givers) -> Vectors:
    return _by_cluster(*traits.nearest(givers, centroids), len(centroids))


def cluster_sizes(traits: Traits, centroids: Vectors, givers: Givers) -> Vectors:
    return _by_cluster(np.ones((len(givers.counts), 1)), traits.nearest(givers, centroids)[1], len(centroids))[:, 0]


def reward_gradients(
    traits: Traits, centroids: Vectors, rewards: Vectors, clip_norm: float, givers: Givers, *, rescale: bool
) -> Vectors:
    """Each cluster's Bradley–Terry gradient along `traits.basis`, clipped for each giver, in units of `clip_norm`.

    A pair's loss is −log σ(θ·d), for its unit-length difference d and its cluster's row θ of `rewards`.
    With `rescale`, d is instead scaled so that its part along the basis has unit length.
    """
    clusters, rows = traits.nearest(givers, centroids)[1], givers.directions
    along = rows @ traits.basis
    margins = np.take_along_axis(rows @ rewards.T, np.repeat(clusters, givers.counts)[:, None], axis=1)
    if rescale:
        lengths = np.linalg.norm(along, axis=1, keepdims=True).clip(1e-12)
        along, margins = along / lengths, margins / lengths
    gradients = -expit(-margins) * along * (~givers.is_odd if traits.source == "odd-votes" else 1)
    return _by_cluster(givers.sums(gradients) / clip_norm, clusters, len(centroids))
