"""Charges, and an account with the list of them, as the ledger's callers see both."""

from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Any

from privray.ledger.balances import Balance, Spending, Tally, Terms, cap_of
from privray.privacy.accounting import Gaussian
from privray.privacy.guarantee import Guarantee, as_typed
from privray.privacy.receipt import Cost
from privray.runtime.errors import InputError

# What a token is told in place of the name of an account that it may not see.
UNSEEN_ACCOUNT = "that this token cannot see"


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
    """One that `extends` another adds nothing to the total. Only a Rényi account's have a `divergence`."""

    id: str
    account: str
    created: str
    state: State
    cost: Guarantee
    mechanism: str
    output: str
    extends: str | None = None
    events: tuple[Gaussian, ...] = ()
    divergence: Decimal | None = None
    # Its place among all the ledger's charges.
    number: int = 0

    @property
    def spending(self) -> Spending:
        return Spending(self.cost, self.events)

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "number": self.number,
            "account": self.account,
            "created": self.created,
            "state": self.state.value,
            "mechanism": self.mechanism,
            **Cost.of(self.cost).model_dump(mode="json"),
            "events": [event._asdict() for event in self.events],
            "divergence": None if self.divergence is None else float(self.divergence),
            "out": self.output,
            "extends": self.extends,
        }

    @staticmethod
    def from_json(shown: dict[str, Any]) -> "Charge":
        return Charge(
            **{name: shown[name] for name in ("id", "number", "account", "created", "mechanism", "extends")},
            state=State(shown["state"]),
            cost=Cost(**shown).guarantee,
            output=shown["out"],
            events=tuple(Gaussian(**event) for event in shown["events"]),
            divergence=None if shown["divergence"] is None else as_typed(shown["divergence"]),
        )


@dataclass(frozen=True)
class Account(Balance):
    """`charges` holds reservations too, but nothing cancelled."""

    charges: list[Charge]

    def runs_left(self) -> int | None:
        """How many more fit that are like the latest one paid for."""
        latest = next((charge for charge in reversed(self.charges) if not charge.extends), None)
        return self.room_for(latest.spending) if latest else None

    def as_json(self) -> dict[str, Any]:
        spent, budget = self.spent(), self.terms.budget
        renyi = budget and {"order": self.terms.order, "used": float(self.tally.divergence), "budget": float(budget)}
        return {
            "name": self.name,
            "purpose": self.terms.purpose,
            "unit": spent.unit.value,
            "composition": self.terms.composition,
            "spent_epsilon": float(spent.epsilon),
            "spent_delta": float(spent.delta),
            "cap_epsilon": self.cap and float(self.cap.epsilon),
            "cap_delta": self.cap and float(self.cap.delta),
            "renyi": renyi,
            "runs_left": self.runs_left(),
            "totals": [Cost.of(total).model_dump(mode="json") for total in self.totals()],
            "charges": [charge.as_json() for charge in self.charges],
        }

    @staticmethod
    def from_json(shown: dict[str, Any]) -> "Account":
        cap = shown["cap_epsilon"] and cap_of(shown["unit"], shown["cap_epsilon"], shown["cap_delta"])
        terms = Terms(cap, shown["renyi"] and shown["renyi"]["order"], shown["purpose"])
        tally, charges = Tally(Guarantee(terms.unit)), [Charge.from_json(charge) for charge in shown["charges"]]
        for (cost, divergence), count in Counter((c.cost, c.divergence) for c in charges if not c.extends).items():
            tally = tally.plus(cost, divergence, count)
        return Account(shown["name"], terms, tally.counting(**Counter(c.state.value for c in charges)), charges)
