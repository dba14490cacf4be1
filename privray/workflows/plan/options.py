"""The options of `privray plan`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from privray.methods import Settings
from privray.workflows.align.options import ScheduleOptions
from privray.workflows.options import (
    COMMAS,
    ONCE,
    AlsoTakes,
    Count,
    Epsilon,
    LedgerOptions,
    Location,
    MaxLength,
    Positive,
    Revision,
    UnitOptions,
    as_list,
    between,
    flag,
)


class PlanOptions(ScheduleOptions, UnitOptions, LedgerOptions):
    data: Annotated[list[Location], BeforeValidator(as_list)] = Field(
        [],
        description="private preference data, to forecast quality from (default: plan from --rows)",
    )
    rows: Annotated[Count, Field(le=10**9)] | None = Field(
        None, description="how many rows the data has, to plan without reading it (default: counted from the data)"
    )
    epsilon: Epsilon | None = Field(
        None, description="the privacy budget ε; smaller is more private (default: with data, advise one)"
    )
    epsilons: Annotated[list[Epsilon], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [], description="with data, the values of ε to forecast, as in 0.5,1,2 (default: --epsilon, or else 0.5,1,2)"
    )
    annotators: Count | None = Field(
        None,
        description="with --rows, how many people voted, to plan for protecting all of each one's votes "
        "(default: each row is protected alone)",
    )
    account: str | None = Field(
        None, description="say how many such runs fit on this ledger account (default: no account is read)"
    )
    fresh_coins: bool = Field(False, description="with data, plan to pay again for rows that were released before")
    model: Location | None = Field(
        None,
        description="say which ways of training this model fit, and how long they take (default: plan privacy alone)",
    )
    revision: Revision = None
    gpu_memory: Annotated[Positive, between(1, 4096)] = Field(80, description="with --model, one GPU's memory in GiB")
    workers: Count | None = Field(None, description="with --model, how many such GPUs there are (default: 1)")
    max_length: MaxLength = None

    @model_validator(mode="after")
    def _options_suit_the_input(self) -> Self:
        if (given := self.given("gpu_memory", "revision", "workers", "max_length")) and not self.model:
            raise ValueError(f"{flag(given[0])} needs --model")
        if self.model and not self.plans_privacy:
            return self
        if not (self.data or self.rows):
            raise ValueError("--rows is required, or else the data")
        if self.data and (given := self.given("rows", "annotators")):
            raise ValueError(f"{flag(given[0])} is counted from the data; give one or the other")
        reading = (name for name in self.private_only() if name != "max_per_annotator")
        if self.rows and (given := self.given("epsilons", *reading)):
            raise ValueError(f"{flag(given[0])} is for a forecast from data, not from --rows")
        if self.epsilon and self.epsilons:
            raise ValueError("give --epsilons or --epsilon, not both")
        if self.rows and not self.epsilon:
            raise ValueError("--epsilon is required")
        return self

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        self._require_own_options()
        if not self.privacy_method.is_private and self.plans_privacy:
            raise ValueError(f"--method {self.method} is not private, so there is no noise to plan")
        if self.annotators and self.rows and self.annotators > self.rows:
            raise ValueError("--annotators cannot be more than --rows")
        return self

    @property
    def plans_privacy(self) -> bool:
        return not self.model or bool(self.given("data", "epsilon", "epsilons", "account"))

    @property
    def annotator_cap(self) -> int | None:
        """A forecast reads every vote, and caps only those that it flips."""
        return None

    @property
    def protects_text(self) -> bool:
        """A forecast is of votes, whatever the method."""
        return False

    @property
    def settings(self) -> Settings:
        by_person = self.annotators is not None
        cap = self.max_per_annotator or (1 if by_person and not self.privacy_method.bounds_people else None)
        return self.scheduled(Settings(epsilon=self.budget, by_person=by_person, annotator_cap=cap))

    @property
    def size(self) -> int:
        """`rows`, once they are known."""
        assert self.rows
        return self.rows

    @property
    def budget(self) -> float:
        """`epsilon`, once one is chosen."""
        assert self.epsilon
        return self.epsilon
