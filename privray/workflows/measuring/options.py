"""The options that the measuring commands share."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from privray.methods import METHODS
from privray.workflows.options import (
    Count,
    EncoderName,
    Location,
    Locations,
    MaxNewTokens,
    Options,
    PriorName,
    ReadingOptions,
    flag,
)

if TYPE_CHECKING:
    AnyMethodName = str
else:
    AnyMethodName = Literal[*METHODS]


NO_JUDGE = "none"


class JudgingOptions(Options):
    judge: Location | None = Field(
        None,
        description="measure a win rate, judged by this reward model or its run, `synth` folder, or OpenAI-compatible "
        "URL (default: `evaluate` fits one to the held-out votes, unless this is `none`)",
    )
    judge_model: str | None = Field(None, description="which model to ask at the judge's URL (default: its only one)")
    against: Location | None = Field(
        None,
        description="the win rate's opponent: a model, or `chosen` for the data's winners "
        "(default: the model that training started from)",
    )
    judged_prompts: Count = Field(200, description="how many held-out prompts the judge sees answers to")
    max_new_tokens: MaxNewTokens = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = Field(
        None, description="the temperature at which the judged responses are sampled (default: 1)"
    )

    def _require_judge(self) -> None:
        if not self.judge and (given := self.given("judge_model", "against", "judged_prompts")):
            raise ValueError(f"{flag(given[0])} needs --judge")


class RewardOptions(Options):
    encoder: EncoderName = None
    prior: PriorName = None
    recipe: Literal["default", "paper"] | None = Field(
        None,
        description="how DPPrefSyn fits its rewards; paper is as published (default: default, PrivRay's own recipe)",
    )
    clusters: Count | None = Field(
        None, description="how many reward clusters DPPrefSyn fits (default: 5 for people or --recipe paper, or else 1)"
    )


class EvaluateOptions(JudgingOptions, ReadingOptions):
    run: Locations = Field(
        description="the models to measure: run folders, a run's reference/ folder, or the URL of `privray serve`"
    )
    data: Locations = Field(description="held-out pairs or thumbs, or a release of them")
    max_pairs: Count | None = Field(None, description="score a random sample of this many pairs (default: all)")
    group_column: Location | None = Field(
        None, description="also give results for each value of this column (default: no groups)"
    )
    samples: Annotated[int, Field(ge=0)] = Field(
        3, description="how many example answers from each model and its base go in the private report"
    )
    served_model: str | None = Field(None, description="which model to ask when RUN is a URL (default: its only one)")
    best_of: Annotated[int, Field(ge=2, le=256)] | None = Field(
        None, description="also judge the best of this many answers, from each model and its base (default: off)"
    )
    reward: Location | None = Field(
        None, description="the central release, reward run or `synth` folder that picks for --best-of (default: none)"
    )
    prompts: Location | None = Field(
        None, description="public prompts, for a page of answers before and after that can be shared (default: no page)"
    )
    allow_shared_prompts: bool = Field(False, description="accept --prompts that the private data has too")

    @model_validator(mode="after")
    def _check_judging(self) -> Self:
        if self.judge_model and not self.judge:
            raise ValueError("--judge-model needs --judge")
        if bool(self.best_of) != bool(self.reward):
            raise ValueError("--best-of and --reward go together")
        if self.judge == NO_JUDGE and (given := self.given("against", "judged_prompts", "best_of")):
            raise ValueError(f"{flag(given[0])} needs a judge")
        return self

    @property
    def takes_conversations(self) -> bool:
        return True
