"""Accounts and charges, and the rule that decides whether one more charge fits."""

from dataclasses import dataclass
from enum import StrEnum

from privray.privacy.guarantee import Guarantee, Unit, totals_by_unit
from privray.runtime.errors import BudgetError


class State(StrEnum):
    RESERVED = "reserved"
    COMMITTED = "committed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Charge:
    id: str
    account: str
    created: str
    state: State
    cost: Guarantee
    mechanism: str
    output: str


@dataclass(frozen=True)
class Account:
    """`charges` holds reservations too, which count against the cap, but nothing cancelled."""

    name: str
    cap: Guarantee | None
    charges: list[Charge]

    def totals(self) -> list[Guarantee]:
        return totals_by_unit([charge.cost for charge in self.charges])

    def spent(self) -> Guarantee:
        """One figure for the private charges: in the cap's unit, or their own, or else for a vote."""
        costs = [charge.cost for charge in self.charges if charge.cost.unit != Unit.NONE]
        units = {cost.unit for cost in costs}
        unit = self.cap.unit if self.cap else units.pop() if len(units) == 1 else Unit.VOTE
        return sum((self._converted(cost, unit) for cost in costs), Guarantee(unit))

    def require_room(self, cost: Guarantee) -> None:
        if self.cap is None:
            return
        spent, converted = self.spent(), self._converted(cost, self.cap.unit)
        total = spent + converted
        if total.epsilon > self.cap.epsilon or total.delta > self.cap.delta:
            cap_delta = "" if self.cap.delta or not total.delta else " with δ = 0"
            raise BudgetError(
                f"account {self.name!r} has spent {spent} of its cap of {self.cap}{cap_delta}, "
                f"so {converted} more does not fit"
            )

    def _converted(self, cost: Guarantee, unit: Unit) -> Guarantee:
        converted = cost.as_unit(unit)
        if converted is not None:
            return converted
        if cost.unit == Unit.NONE:
            raise BudgetError(f"account {self.name!r} has a cap, so it refuses a run that is not private")
        raise BudgetError(
            f"account {self.name!r} protects the unit {unit}, which a {cost.unit} guarantee does not cover"
        )
