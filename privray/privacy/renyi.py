"""Composition across runs by a Rényi filter (Feldman and Zrnic 2021).

The order α is fixed before the first run. If the runs' divergences at α never add up to more than a fixed budget, then
all of them together have that divergence, even when each run is chosen after seeing the last. The guarantee is that
of the whole budget: a running sum converts to no ε of its own.
"""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from functools import lru_cache

from privray.privacy.accounting import Gaussian, renyi_divergences
from privray.privacy.guarantee import Guarantee

# Whole orders, at which a sampled Gaussian's divergence is a finite sum.
_ORDERS = (*range(2, 65), 96, 128, 192, 256, 384, 512, 768, 1024)
_UP, _DOWN = Context(prec=12, rounding=ROUND_CEILING), Context(prec=12, rounding=ROUND_FLOOR)
# Far above float64's rounding error in the log of one step's moment.
_SLACK_A_STEP = 1e-14


@lru_cache(maxsize=1024)
def budget_at(order: int, cap: Guarantee) -> Decimal:
    """The ρ for which ρ + ln(1 − 1/α) − ln(αδ)/(α − 1) is the cap's ε. For (4, 1e-5) at α = 6 it is 2.238."""
    alpha = Decimal(order)
    return _DOWN.next_minus(_DOWN.plus(cap.epsilon - (1 - 1 / alpha).ln() + (alpha * cap.delta).ln() / (alpha - 1)))


def best_order(cap: Guarantee) -> int:
    """The one that admits the most Gaussian noise, whose divergence grows as α does. It depends on the cap alone."""
    return max(_ORDERS, key=lambda order: budget_at(order, cap) / order)


def divergence(cost: Guarantee, events: Sequence[Gaussian], order: int) -> Decimal | None:
    """Give one run's divergence, rounded up. A pure ε has min(ε, αε²/2) (Bun and Steinke 2016), and a bare δ none."""
    if events:
        [found] = renyi_divergences(tuple(events), (order,))
        return _UP.create_decimal(max(found, 0) * (1 + 1e-10) + _SLACK_A_STEP * sum(event.steps for event in events))
    if cost.delta:
        return None
    return _UP.plus(min(cost.epsilon, _UP.multiply(_UP.multiply(cost.epsilon, cost.epsilon), Decimal(order) / 2)))
