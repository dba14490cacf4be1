"""What an account has spent, as running totals, and the rule that decides whether one more charge fits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from privray.privacy import renyi
from privray.privacy.accounting import Gaussian
from privray.privacy.guarantee import EXACT, Guarantee, Unit, as_typed, has_same_neighbours, totals_by_unit
from privray.runtime.errors import BudgetError, InputError


class Spending(NamedTuple):
    """What one run asks of an account: its (ε, δ), and the Gaussian noise behind that, if any."""

    cost: Guarantee
    events: Sequence[Gaussian] = ()


@dataclass(frozen=True)
class Terms:
    """Fixed when an account opens. One with an `order` is a Rényi filter, and the others keep plain sums."""

    cap: Guarantee | None = None
    order: int | None = None
    purpose: str | None = None

    @staticmethod
    def chosen(cap: Guarantee, composition: str, purpose: str | None) -> "Terms":
        if composition == "sum":
            return Terms(cap, None, purpose)
        if not cap.delta:
            raise InputError("a Rényi account needs a --delta above 0, such as 1e-5")
        if renyi.budget_at(order := renyi.best_order(cap), cap) <= 0:
            raise InputError(f"a cap of {cap} is too small for a Rényi account; use --composition sum")
        return Terms(cap, order, purpose)

    @property
    def composition(self) -> str:
        return "renyi" if self.order else "sum"

    @property
    def budget(self) -> Decimal | None:
        """What a Rényi account's divergences may add up to."""
        return renyi.budget_at(self.order, self.cap) if self.order and self.cap else None

    @property
    def unit(self) -> Unit:
        """Without a cap it is the vote, to which every private unit converts."""
        return self.cap.unit if self.cap else Unit.VOTE


@dataclass(frozen=True)
class Tally:
    """Sums over the charges that stand, reservations included. `counted` has them all in the account's unit."""

    counted: Guarantee
    by_unit: list[Guarantee] = field(default_factory=list)
    divergence: Decimal = Decimal(0)
    reserved: int = 0
    committed: int = 0

    def plus(self, cost: Guarantee, divergence: Decimal | None, times: int = 1) -> "Tally":
        converted = cost.as_unit(self.counted.unit) or Guarantee(self.counted.unit)
        return replace(
            self,
            counted=self.counted + converted.times(times),
            by_unit=totals_by_unit([*self.by_unit, cost.times(times)]),
            divergence=EXACT.fma(divergence or 0, times, self.divergence),
        )

    def counting(self, reserved: int = 0, committed: int = 0) -> "Tally":
        return replace(self, reserved=self.reserved + reserved, committed=self.committed + committed)

    def as_json(self) -> dict[str, Any]:
        """A stored format, with every digit."""
        sums = {"counted": _spelt(self.counted), "by_unit": [_spelt(total) for total in self.by_unit]}
        return sums | {"divergence": str(self.divergence), "reserved": self.reserved, "committed": self.committed}

    @staticmethod
    def from_json(shown: dict[str, Any]) -> "Tally":
        sums = guarantee_of(*shown["counted"]), [guarantee_of(*total) for total in shown["by_unit"]]
        return Tally(*sums, Decimal(shown["divergence"]), shown["reserved"], shown["committed"])


@dataclass(frozen=True)
class Balance:
    """An account without its list of charges, so it is as quick to read however many there are."""

    name: str
    terms: Terms
    tally: Tally

    @property
    def cap(self) -> Guarantee | None:
        return self.terms.cap

    def totals(self) -> list[Guarantee]:
        return self.tally.by_unit

    def spent(self) -> Guarantee:
        """A guarantee that holds for all the private charges: in the cap's unit, or their own, or else for a vote.

        Once the plain sums have passed a Rényi account's cap, that guarantee is the cap.
        """
        private = [total for total in self.totals() if total.unit != Unit.NONE]
        if self.cap is None:
            return private[0] if len(private) == 1 else self.tally.counted
        return self.cap if self.terms.order and not _is_within(self.tally.counted, self.cap) else self.tally.counted

    def share_used(self) -> float | None:
        """Give the share used of the Rényi budget, or of whichever of the cap's ε and δ runs out first."""
        return max((float(used / limit) for used, limit in self._limits(self.tally) if limit), default=None)

    def __str__(self) -> str:
        if self.terms.order:
            return f"{self.share_used():.1%} of the Rényi budget that keeps it within its cap of {self.cap}"
        if self.cap:
            return f"{self.spent()} of its cap of {self.cap}"
        totals = ("a run with no privacy" if total.unit == Unit.NONE else str(total) for total in self.totals())
        return f"{' and '.join(totals) or 'nothing'}, with no cap"

    def divergence(self, spending: Spending) -> Decimal | None:
        """What a Rényi account counts for it."""
        if self.terms.order is None:
            return None
        if (found := renyi.divergence(*spending, self.terms.order)) is None:
            raise BudgetError(
                f"account {self.name!r} is a Rényi account, so a charge with δ > 0 must state its Gaussian `events`"
            )
        return found

    def after(self, spending: Spending) -> "Balance":
        """With this much more, or a `BudgetError` if that does not fit."""
        converted, divergence = self._converted(spending.cost), self.divergence(spending)
        tally = self.tally.plus(spending.cost, divergence)
        if all(used <= limit for used, limit in self._limits(tally)):
            return replace(self, tally=tally)
        if divergence is not None and self.terms.budget:
            share = divergence / self.terms.budget
            raise BudgetError(f"account {self.name!r} has used {self}, so {share:.1%} more does not fit")
        cap_delta = " with δ = 0" if self.cap and tally.counted.delta and not self.cap.delta else ""
        raise BudgetError(f"account {self.name!r} has spent {self}{cap_delta}, so {converted} more does not fit")

    def require_chance(self, least: Guarantee) -> None:
        """Refuse what cannot fit, whatever its noise turns out to be."""
        if self.terms.order:
            self._converted(least)
        else:
            self.after(Spending(least))

    def room_for(self, *spendings: Spending) -> int | None:
        """How many more times all of these together fit. None is no limit."""
        needed = Tally(Guarantee(self.terms.unit))
        try:
            for spending in spendings:
                self._converted(spending.cost)
                needed = needed.plus(spending.cost, self.divergence(spending))
        except BudgetError:
            return 0
        each = zip(self._limits(self.tally), self._limits(needed), strict=True)
        left = (EXACT.divide_int(EXACT.subtract(limit, used), more) for (used, limit), (more, _) in each if more)
        return min(map(int, left), default=None)

    def as_json(self) -> dict[str, Any]:
        terms = vars(self.terms) | {"cap": self.cap and _spelt(self.cap)}
        return {"name": self.name, "terms": terms, "tally": self.tally.as_json()}

    @staticmethod
    def from_json(shown: dict[str, Any]) -> "Balance":
        cap, order, purpose = (shown["terms"][name] for name in ("cap", "order", "purpose"))
        return Balance(
            shown["name"], Terms(cap and guarantee_of(*cap), order, purpose), Tally.from_json(shown["tally"])
        )

    def _limits(self, tally: Tally) -> list[tuple[Decimal, Decimal]]:
        """Each sum that the cap bounds, and its bound."""
        if (budget := self.terms.budget) is not None:
            return [(tally.divergence, budget)]
        return [(tally.counted.epsilon, self.cap.epsilon), (tally.counted.delta, self.cap.delta)] if self.cap else []

    def _converted(self, cost: Guarantee) -> Guarantee:
        if self.cap is None:
            return cost
        if cost.unit == Unit.NONE:
            raise BudgetError(f"account {self.name!r} has a cap, so it refuses a run that is not private")
        if (converted := cost.as_unit(self.cap.unit)) is None:
            is_by_person = (cost.unit, self.cap.unit) == (Unit.ANNOTATOR_RECORDS, Unit.RECORD)
            raise BudgetError(
                f"account {self.name!r} protects the unit {self.cap.unit}, which a {cost.unit} guarantee does not cover"
                + ("; give --protect row, or use an account for people" if is_by_person else "")
            )
        if self.terms.order and not has_same_neighbours(cost.unit, self.cap.unit):
            raise BudgetError(
                f"account {self.name!r} is a Rényi account for the unit {self.cap.unit}, and a {cost.unit} guarantee "
                f"does not carry over to it; use an account for {cost.unit}, or one with --composition sum"
            )
        return converted


def cap_of(unit: str, epsilon: float, delta: float | None) -> Guarantee:
    usual_delta = 1e-4 if unit in (Unit.RECORD, Unit.ANNOTATOR_RECORDS) else 0.0
    return Guarantee(Unit(unit), as_typed(epsilon), as_typed(usual_delta if delta is None else delta))


def guarantee_of(unit: str, epsilon: str, delta: str) -> Guarantee:
    return Guarantee(Unit(unit), Decimal(epsilon), Decimal(delta))


def _spelt(guarantee: Guarantee) -> list[str]:
    return [guarantee.unit.value, str(guarantee.epsilon), str(guarantee.delta)]


def _is_within(total: Guarantee, cap: Guarantee) -> bool:
    return total.epsilon <= cap.epsilon and total.delta <= cap.delta
