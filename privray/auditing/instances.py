"""Per-instance Rényi divergence under DP-SGD (Thudi et al. 2024, "Gradients Look Alike").

A record whose clipped gradient has norm Δ leaks, in that step, as a sampled Gaussian with multiplier σC/Δ.
The expectation in their composition theorem is taken over a few runs, so this is an estimate and no bound.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp
from scipy.stats import binom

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
    """From [directions, runs, records, steps] to each record's divergence, in the worse direction."""
    expected = logsumexp(exponents, axis=1) - np.log(exponents.shape[1])
    return (expected @ weights).max(axis=0) / (order - 1)
