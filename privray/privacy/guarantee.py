"""What a guarantee is about (its unit), how strong it is, and how one unit converts to another."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from enum import StrEnum

# Wide enough to add any two floats' decimals exactly, and rounding against ourselves beyond that.
EXACT = Context(prec=700, rounding=ROUND_CEILING)
_UPWARD = Context(prec=12, rounding=ROUND_CEILING)


class Unit(StrEnum):
    VOTE = "vote"
    RECORD = "record"
    ANNOTATOR_VOTES = "annotator-votes"
    ANNOTATOR_RECORDS = "annotator-records"
    NONE = "none"


def as_typed(number: float) -> Decimal:
    """The decimal that the user wrote: 0.1, not the binary 0.1000000000000000055…"""
    return Decimal(repr(number))


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ) for one unit. Under `Unit.NONE` the numbers are zero and mean nothing."""

    unit: Unit
    epsilon: Decimal = Decimal(0)
    delta: Decimal = Decimal(0)

    def __add__(self, other: "Guarantee") -> "Guarantee":
        """Basic composition, which holds even when each run is chosen after seeing the last."""
        if other.unit != self.unit:
            raise ValueError(f"cannot add a {other.unit} guarantee to a {self.unit} one")
        return Guarantee(self.unit, EXACT.add(self.epsilon, other.epsilon), EXACT.add(self.delta, other.delta))

    def times(self, count: int) -> "Guarantee":
        return Guarantee(self.unit, EXACT.multiply(count, self.epsilon), EXACT.multiply(count, self.delta))

    def __str__(self) -> str:
        if self.unit == Unit.NONE:
            return "no privacy"
        delta = f", δ = {float(self.delta):.10g}" if self.delta else ""
        return f"ε = {float(self.epsilon):.10g}{delta} ({self.unit})"

    def as_unit(self, unit: Unit) -> "Guarantee | None":
        """The guarantee that this one implies for another unit, or None where the table has none."""
        if unit == self.unit:
            return self
        steps = _NEIGHBOUR_STEPS.get((self.unit, unit))
        if steps is None:
            return None
        if steps == 1:
            return Guarantee(unit, self.epsilon, self.delta)
        growth = _UPWARD.add(1, _UPWARD.next_plus(_UPWARD.exp(self.epsilon)))
        return Guarantee(unit, EXACT.multiply(2, self.epsilon), _UPWARD.multiply(growth, self.delta))


# How many neighbours of the first unit one change in the second spans. A changed vote is one record
# zeroed out and another put in, so group privacy gives (2ε, (1 + e^ε)δ).
_NEIGHBOUR_STEPS = {
    (Unit.ANNOTATOR_VOTES, Unit.VOTE): 1,
    (Unit.RECORD, Unit.VOTE): 2,
    (Unit.ANNOTATOR_RECORDS, Unit.VOTE): 2,
    (Unit.ANNOTATOR_RECORDS, Unit.ANNOTATOR_VOTES): 2,
}


def has_same_neighbours(unit: Unit, other: Unit) -> bool:
    """Say whether any change in the unit `other` is one change in `unit`, so that a Rényi divergence carries over."""
    return unit == other or _NEIGHBOUR_STEPS.get((unit, other)) == 1


def totals_by_unit(guarantees: list[Guarantee]) -> list[Guarantee]:
    return [
        sum((guarantee for guarantee in guarantees if guarantee.unit == unit), Guarantee(unit))
        for unit in Unit
        if any(guarantee.unit == unit for guarantee in guarantees)
    ]


def weakest(silos: list[Guarantee]) -> Guarantee:
    """What holds for something that is in one silo only, whichever that is."""
    for unit in (silos[0].unit, Unit.ANNOTATOR_VOTES, Unit.VOTE):
        converted = [own for silo in silos if (own := silo.as_unit(unit))]
        if len(converted) == len(silos):
            return Guarantee(unit, max(own.epsilon for own in converted), max(own.delta for own in converted))
    return Guarantee(Unit.NONE)
