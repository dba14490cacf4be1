"""What a guarantee means as a risk, for a reader who does not know ε."""

import math

from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Receipt


def best_guess(guarantee: Guarantee) -> float:
    """How often anyone can be right between two neighbouring data sets that had even odds: (e^ε + δ)/(e^ε + 1).

    That is 73.1% at ε = 1, which randomized response attains (Kairouz, Oh and Viswanath 2015).
    """
    odds = math.exp(-float(guarantee.epsilon))
    return min(1.0, (1 + float(guarantee.delta) * odds) / (1 + odds))


def total_in(costs: list[Guarantee], unit: Unit) -> Guarantee | None:
    """Add the costs up in one unit. None if any has no guarantee in that unit."""
    converted = [own for cost in costs if cost.unit != Unit.NONE and (own := cost.as_unit(unit))]
    return sum(converted, Guarantee(unit)) if len(converted) == len(costs) else None


def joint_total(costs: list[Guarantee], unit: Unit) -> Guarantee | None:
    """Add the costs up in `unit` if they all protect that, or else in the widest unit that they do."""
    return next(filter(None, (total_in(costs, own) for own in (unit, Unit.ANNOTATOR_VOTES, Unit.VOTE))), None)


def lineage_costs(receipt: Receipt) -> dict[str, Guarantee]:
    """Give every charge behind a receipt, by its id."""
    return {entry.charge_id: entry.charged.guarantee for entry in receipt.lineage()}


def strongest_total(receipt: Receipt) -> Guarantee | None:
    return joint_total(list(lineage_costs(receipt).values()), receipt.unit) if receipt.is_private else None
