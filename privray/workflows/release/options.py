"""The options of `privray release` and `privray forget`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from privray.methods import METHODS, PRIVDPO, RELEASE_METHODS, Method, Settings, Votes
from privray.workflows.options import (
    AlsoTakes,
    Editions,
    EncoderName,
    GivenDelta,
    LedgerOptions,
    Location,
    PriorName,
    SpendingOptions,
    flag,
)

# The choices come from the table, which a type checker cannot read.
if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[RELEASE_METHODS]


FOR_A_REWARD = ("delta", "encoder", "prior", "editions")


class ReleaseOptions(SpendingOptions):
    command: ClassVar = "release"

    method: MethodName = Field(
        PRIVDPO.name,
        description="privdpo flips votes at random; central replaces them with the votes of a private reward",
    )
    delta: GivenDelta = None
    encoder: EncoderName = None
    prior: PriorName = None
    editions: Editions = None
    extend: Location | None = Field(
        None,
        description="an earlier release to add to, with its settings, at no new cost "
        "(default: the one that has any of these rows or people, or else a new release)",
    )
    already_randomized: bool | None = Field(
        None,
        description="flip no votes, because they were randomized at ε when they were cast "
        "(default: off, or as in the release that is extended)",
    )
    resume: bool = Field(
        False, description="do not fail if --out is finished already; an unfinished release is always resumed"
    )

    @model_validator(mode="after")
    def _a_first_release_needs_an_epsilon(self) -> Self:
        if not (self.epsilon or self.extend):
            raise ValueError("--epsilon is required")
        return self

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        method = self.privacy_method
        if method.trains_on is not Votes.RELEASED and self.already_randomized:
            raise ValueError(f"--already-randomized is for --method privdpo, not {method.name}")
        if self.extend and self.fresh_coins:
            raise ValueError("--extend keeps the released votes, and --fresh-coins pays for new ones; give one of them")
        # An extension has its release's method. Flipped votes need a reward only when they are trained on.
        if method.trains_on is Votes.RELEASED and not self.extend and (given := self.given(*FOR_A_REWARD)):
            raise ValueError(f"{flag(given[0])} is for --method central, not {method.name}")
        return self

    @property
    def privacy_method(self) -> Method:
        return METHODS[self.method]

    @property
    def settings(self) -> Settings:
        settings = replace(super().settings, delta=self.delta, already_randomized=bool(self.already_randomized))
        return replace(settings, encoder=self.encoder, prior=self.prior, editions=self.editions)


class ForgetOptions(LedgerOptions):
    release: Location = Field(description="a release, a run or synthetic pairs, whose data said who voted")
    annotator: Annotated[
        list[Annotated[str, Field(pattern=r"\S", coerce_numbers_to_str=True), AlsoTakes(int)]],
        BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
        Field(min_length=1),
    ] = Field(description="the id of a person to leave out")
    out: Location = Field(description="a new or empty folder for the output, or an s3:// URI")
