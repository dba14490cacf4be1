"""The ε of Gaussian mechanisms within one run, and the noise that meets a target.

A neighbouring data set has one record replaced by one that contributes nothing. For sums, with or
without Poisson sampling, that is accounted as adding or removing it.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, Context
from functools import lru_cache
from typing import Any, NamedTuple

# Below this the noise's far tails would matter, and the accountant's grid would outgrow memory.
MIN_NOISE_MULTIPLIER = 0.3
_FOUR_DIGITS_UP = Context(prec=4, rounding=ROUND_CEILING)


class Gaussian(NamedTuple):
    """`steps` noisy sums, each over a fresh Poisson sample, with noise of `noise_multiplier` × sensitivity."""

    noise_multiplier: float
    sampling_rate: float = 1.0
    steps: int = 1


def events_of(plan: object) -> tuple[Gaussian, ...]:
    """Give the Gaussian noise that a plan draws. A plan with a pure ε has no `events`."""
    return tuple(Gaussian(*event) for event in getattr(plan, "events", ()))


def default_delta(records: int) -> float:
    return min(1e-5, 1 / (10 * records))


def epsilon_of(events: Sequence[Gaussian], delta: float, *, near: float) -> float:
    """An upper bound, by dp-accounting's privacy loss distributions. `near`, the ε expected, sets the grid."""
    return _pld_epsilon(tuple(events), delta, _grid(near))


def _grid(epsilon: float) -> float:
    return 1e-3 if epsilon > 10 else 1e-4 if epsilon >= 0.1 else 1e-5


def _composed(accountant: Any, events: tuple[Gaussian, ...]) -> Any:
    import dp_accounting

    for multiplier, rate, steps in events:
        event = dp_accounting.GaussianDpEvent(multiplier)
        accountant.compose(event if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, event), steps)
    return accountant


@lru_cache(maxsize=4096)
def _pld_epsilon(events: tuple[Gaussian, ...], delta: float, grid: float) -> float:
    import dp_accounting

    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=grid)
    return float(_composed(accountant, events).get_epsilon(delta))


@lru_cache(maxsize=4096)
def renyi_divergences(events: tuple[Gaussian, ...], orders: tuple[int, ...]) -> tuple[float, ...]:
    import dp_accounting

    return tuple(_composed(dp_accounting.rdp.RdpAccountant(orders), events).rdp.tolist())


def shortfall(events: Sequence[Gaussian], epsilon: float, delta: float) -> str | None:
    """Why this noise does not give (ε, δ), if it does not. Whoever states the events may be anyone."""
    if min(event.noise_multiplier for event in events) < MIN_NOISE_MULTIPLIER or not delta:
        return "it has less noise, or a smaller δ, than any that PrivRay accounts for"
    # Noise that is far too little would need a grid larger than memory. At order 2 it shows at once.
    if renyi_divergences(tuple(events), (2,))[0] > 1 + 100 * min(epsilon, 100):
        return "its noise gives a far larger ε"
    # Another machine's rounding may differ in the last digits.
    if (found := epsilon_of(events, delta, near=epsilon)) > epsilon * (1 + 1e-6):
        return f"its noise gives ε = {found:.6g}"
    return None


def calibrate(events_at: Callable[[float], Sequence[Gaussian]], epsilon: float, delta: float) -> float:
    """The least noise multiplier, to four digits, whose events meet (ε, δ). More of it must mean more noise."""
    from scipy.optimize import brentq

    def excess(multiplier: float, grid: float) -> float:
        return min(_pld_epsilon(tuple(events_at(multiplier)), delta, grid), 1e6) - epsilon

    def solve(start: float, stride: float, grid: float) -> float:
        low = high = start
        while excess(high, grid) > 0:
            low, high, stride = high, high * stride, min(stride**2, 2)
        while excess(low, grid) <= 0:
            if low == MIN_NOISE_MULTIPLIER:
                return low
            low, high, stride = max(low / stride, MIN_NOISE_MULTIPLIER), low, min(stride**2, 1.5)
        return brentq(excess, low, high, args=(grid,), rtol=2e-4)

    # A coarse grid is ten times as quick, and leaves the fine one only a few tries.
    grid = _grid(epsilon)
    multiplier = solve(solve(max(1, 1 / math.sqrt(epsilon)), 1.5, 10 * grid), 1.002, grid)
    while excess(multiplier := float(_FOUR_DIGITS_UP.create_decimal(repr(multiplier))), grid) > 0:
        multiplier *= 1.0002
    return multiplier


@lru_cache(maxsize=256)
def second_opinion(events: tuple[Gaussian, ...], delta: float, *, near: float) -> tuple[float, float]:
    """Bounds on the true ε from Opacus's PRV accountant, which shares no code with the first."""
    from opacus.accountants import PRVAccountant

    accountant, error = PRVAccountant(), max(0.01, near / 100)
    accountant.history = [tuple(event) for event in events]
    with warnings.catch_warnings():
        # It takes log(1 − rate), harmlessly, at a rate of 1.
        warnings.simplefilter("ignore")
        upper = float(accountant.get_epsilon(delta, eps_error=error))
    return upper - 2.5 * error, upper
