"""A lower bound on ε from one run (Steinke, Nasr and Jagielski 2023).

Each canary's vote is a fair coin, and the number of guesses is fixed beforehand. At 95% and δ = 0,
75 right of 100 gives 0.702.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from privray.privacy.guarantee import Guarantee

# A 95% bound passes a tight claim one time in twenty, so only a surer one may call a claim false.
# A claim with a δ is never tight for these attacks, and its δ alone would outweigh one in a million.
_SURE, _SURE_WITH_DELTA = 1 - 1e-6, 0.99


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """The most that the chance of so many right guesses can be, under (ε, δ)."""
    luck = guesses, expit(epsilon)
    just_short = np.cumsum(binom.pmf(np.arange(right)[::-1], *luck)) / np.arange(1, right + 1) if delta else np.zeros(0)
    return float(min(1, binom.sf(right - 1, *luck) + 2 * canaries * delta * just_short.max(initial=0)))


def lower_bound(canaries: int, guesses: int, right: int, delta: float, confidence: float) -> float:
    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, right, epsilon, delta) - (1 - confidence)

    return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, 50, xtol=1e-6))


def judge_guesses(
    margins: NDArray[np.floating], guesses: int, claim: Guarantee | None, confidence: float
) -> dict[str, Any]:
    """`margins` are positive where a canary's true vote is favoured. The largest are guessed; a zero is wrong."""
    surest = np.argsort(-np.abs(margins), kind="stable")[:guesses]
    counts, delta = (len(margins), guesses, int((margins[surest] > 0).sum())), float(claim.delta) if claim else 0.0
    sure_bound = lower_bound(*counts, delta, _SURE_WITH_DELTA if delta else _SURE)
    return {
        **dict(zip(("canaries", "guesses", "right"), counts, strict=True)),
        "epsilon_lower_bound": lower_bound(*counts, delta, confidence),
        "most_provable": lower_bound(len(margins), guesses, guesses, delta, confidence),
        "disproves_claim": claim is not None and sure_bound > claim.epsilon,
    }
