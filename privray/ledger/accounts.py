"""Accounts and charges, and the rule that decides whether one more charge fits."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from privray.privacy.guarantee import Guarantee, Unit, as_typed, totals_by_unit
from privray.privacy.receipt import Cost
from privray.runtime.errors import BudgetError, InputError


class MissingError(InputError):
    """The ledger has no such account, charge or token."""


class ConflictError(InputError):
    """What was asked for goes against something final."""


class State(StrEnum):
    RESERVED = "reserved"
    COMMITTED = "committed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Charge:
    """One that `extends` another adds nothing to the total."""

    id: str
    account: str
    created: str
    state: State
    cost: Guarantee
    mechanism: str
    output: str
    extends: str | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "account": self.account,
            "created": self.created,
            "state": self.state.value,
            "mechanism": self.mechanism,
            **Cost.of(self.cost).model_dump(mode="json"),
            "out": self.output,
            "extends": self.extends,
        }

    @staticmethod
    def from_json(shown: dict[str, Any]) -> "Charge":
        names = {name: shown[name] for name in ("id", "account", "created", "mechanism", "extends")}
        return Charge(**names, state=State(shown["state"]), cost=Cost(**shown).guarantee, output=shown["out"])


@dataclass(frozen=True)
class Standing:
    """`costs` counts the charges of each size that weigh on the cap, reservations included."""

    name: str
    cap: Guarantee | None
    costs: Counter[Guarantee]

    def totals(self) -> list[Guarantee]:
        return totals_by_unit([cost.times(count) for cost, count in self.costs.items()])

    def spent(self) -> Guarantee:
        """One figure for the private charges: in the cap's unit, or their own, or else for a vote."""
        costs = {cost: count for cost, count in self.costs.items() if cost.unit != Unit.NONE}
        units = {cost.unit for cost in costs}
        unit = self.cap.unit if self.cap else units.pop() if len(units) == 1 else Unit.VOTE
        return sum((self._converted(cost, unit).times(count) for cost, count in costs.items()), Guarantee(unit))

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


@dataclass(frozen=True)
class Account(Standing):
    """`charges` holds reservations too, but nothing cancelled."""

    charges: list[Charge]

    @staticmethod
    def of(name: str, cap: Guarantee | None, charges: list[Charge]) -> "Account":
        return Account(name, cap, Counter(charge.cost for charge in charges if not charge.extends), charges)

    def as_json(self) -> dict[str, Any]:
        spent = self.spent()
        return {
            "name": self.name,
            "unit": spent.unit.value,
            "spent_epsilon": float(spent.epsilon),
            "spent_delta": float(spent.delta),
            "cap_epsilon": self.cap and float(self.cap.epsilon),
            "cap_delta": self.cap and float(self.cap.delta),
            "totals": [Cost.of(total).model_dump(mode="json") for total in self.totals()],
            "charges": [charge.as_json() for charge in self.charges],
        }

    @staticmethod
    def from_json(shown: dict[str, Any]) -> "Account":
        cap = shown["cap_epsilon"] and cap_of(shown["unit"], shown["cap_epsilon"], shown["cap_delta"])
        return Account.of(shown["name"], cap, [Charge.from_json(charge) for charge in shown["charges"]])


def cap_of(unit: str, epsilon: float, delta: float | None) -> Guarantee:
    usual_delta = 1e-4 if unit in (Unit.RECORD, Unit.ANNOTATOR_RECORDS) else 0.0
    return Guarantee(Unit(unit), as_typed(epsilon), as_typed(usual_delta if delta is None else delta))
