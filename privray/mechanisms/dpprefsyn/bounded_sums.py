"""The sums that DPPrefSyn adds noise to.

Each is a sum over contributors of a term that depends on that contributor's rows and on noisy results alone, and
whose L2 norm is at most 1. So leaving a contributor out moves it by at most 1, whatever their rows hold.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from privray.mechanisms.dpprefsyn.contributors import Contributors, Vectors
from privray.reward.linear import unit

# Far above float64's rounding error.
_MARGIN = 1 + 1e-9


def _clipped(terms: Vectors) -> Vectors:
    return terms / np.maximum(1, np.linalg.norm(terms, axis=1, keepdims=True) * _MARGIN)


def _by_cluster(terms: Vectors, clusters: NDArray[np.int64], count: int) -> Vectors:
    """A term lands in one cluster's row, so the stacked sum is as sensitive as one row. Cluster -1 is none."""
    return (clusters == np.arange(count)[:, None]) @ _clipped(terms)


@dataclass(frozen=True)
class Traits:
    """What contributors are clustered by: one unit vector each, or zero for a contributor who has none.

    `all-votes` is their mean difference along `basis`. `odd-votes` takes every second pair, and so leaves
    the rest to fit rewards that the choice of cluster cannot have flattered. `prompt` reads no vote.
    """

    source: Literal["all-votes", "odd-votes", "prompt"]
    basis: Vectors
    projection: Vectors | None = None

    def of(self, contributors: Contributors) -> Vectors:
        rows = unit(contributors.prompts if self.source == "prompt" else contributors.directions @ self.basis)
        traits = unit(contributors.sums(rows * contributors.is_odd if self.source == "odd-votes" else rows))
        return traits if self.projection is None else unit(traits @ self.projection)

    def nearest(self, contributors: Contributors, centroids: Vectors) -> tuple[Vectors, NDArray[np.int64]]:
        traits = self.of(contributors)
        return traits, np.where(traits.any(axis=1), (traits @ centroids.T).argmax(axis=1), -1)


def difference_moment(contributors: Contributors) -> Vectors:
    """Σ d·dᵀ, with each contributor's part cut to a Frobenius norm of 1."""
    return _moment(unit(contributors.differences), contributors)


def _moment(rows: Vectors, contributors: Contributors) -> Vectors:
    starts = contributors.starts
    for contributor in np.flatnonzero(contributors.counts > 1):
        own = rows[starts[contributor] : starts[contributor] + contributors.counts[contributor]]
        # Both products have the same norm, so take the smaller.
        norm = np.linalg.norm(own @ own.T if len(own) < own.shape[1] else own.T @ own)
        own /= np.sqrt(np.maximum(1, norm))
    return rows.T @ rows / _MARGIN


def difference_sum(basis: Vectors, contributors: Contributors) -> Vectors:
    return _clipped(contributors.sums(unit(contributors.directions @ basis))).sum(axis=0)


def prompt_sum(contributors: Contributors) -> Vectors:
    return _clipped(contributors.sums(unit(contributors.prompts))).sum(axis=0)


def prompt_moment(usual: Vectors, contributors: Contributors) -> Vectors:
    """Give the moment of what sets prompts apart from the `usual` direction."""
    prompts = unit(contributors.prompts)
    return _moment(unit(prompts - np.outer(prompts @ usual, usual)), contributors)


def product_sum(topics: Vectors, basis: Vectors, contributors: Contributors) -> Vectors:
    products = (unit(contributors.prompts) @ topics)[:, :, None] * (contributors.directions @ basis)[:, None]
    return _clipped(contributors.sums(unit(products.reshape(len(products), -1)))).sum(axis=0)


def trait_moment(traits: Traits, contributors: Contributors) -> Vectors:
    rows = _clipped(traits.of(contributors))
    return rows.T @ rows


def cluster_sums(traits: Traits, centroids: Vectors, contributors: Contributors) -> Vectors:
    return _by_cluster(*traits.nearest(contributors, centroids), len(centroids))


def cluster_sizes(traits: Traits, centroids: Vectors, contributors: Contributors) -> Vectors:
    return _by_cluster(
        np.ones((len(contributors.counts), 1)), traits.nearest(contributors, centroids)[1], len(centroids)
    )[:, 0]


def reward_gradients(
    traits: Traits, centroids: Vectors, rewards: Vectors, clip_norm: float, contributors: Contributors, *, rescale: bool
) -> Vectors:
    """Each cluster's Bradley–Terry gradient along `traits.basis`, clipped by contributor, in units of `clip_norm`.

    A pair's loss is −log σ(θ·d), for its unit-length difference d and its cluster's row θ of `rewards`.
    With `rescale`, d is instead scaled so that its part along the basis has unit length.
    """
    clusters, rows = traits.nearest(contributors, centroids)[1], contributors.directions
    along = rows @ traits.basis
    margins = np.take_along_axis(rows @ rewards.T, np.repeat(clusters, contributors.counts)[:, None], axis=1)
    if rescale:
        lengths = np.linalg.norm(along, axis=1, keepdims=True).clip(1e-12)
        along, margins = along / lengths, margins / lengths
    gradients = -expit(-margins) * along * (~contributors.is_odd if traits.source == "odd-votes" else 1)
    return _by_cluster(contributors.sums(gradients) / clip_norm, clusters, len(centroids))
