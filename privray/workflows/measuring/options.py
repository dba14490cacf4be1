"""The options that the measuring commands share."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from privray.methods import DEFAULT_ENCODER, METHODS
from privray.workflows.options import Count, Location, Options, flag

if TYPE_CHECKING:
    AnyMethodName = str
else:
    AnyMethodName = Literal[*METHODS]


class JudgingOptions(Options):
    judge: Location | None = Field(
        None,
        description="measure a win rate, judged by this reward model or its run, `synth` folder, or OpenAI-compatible "
        "URL (default: no win rate)",
    )
    judge_model: str | None = Field(None, description="which model to ask at the judge's URL (default: its only one)")
    against: Location | None = Field(
        None,
        description="the win rate's opponent: a model, or `chosen` for the data's winners "
        "(default: the model that training started from)",
    )
    judged_prompts: Count = Field(200, description="how many held-out prompts the judge sees answers to")
    max_new_tokens: Count | None = Field(None, description="the longest response to generate, in tokens (default: 256)")
    temperature: Annotated[float, Field(ge=0, le=2)] | None = Field(
        None, description="the temperature at which the judged responses are sampled (default: 1)"
    )

    def _require_judge(self, *names: str) -> None:
        if not self.judge and (given := self.given("judge_model", "against", "judged_prompts", *names)):
            raise ValueError(f"{flag(given[0])} needs --judge")


class RewardOptions(Options):
    encoder: Location | None = Field(
        None, description=f"the public sentence encoder of DPPrefSyn and central (default: {DEFAULT_ENCODER})"
    )
    recipe: Literal["default", "paper"] | None = Field(
        None,
        description="how DPPrefSyn fits its rewards; paper is as published (default: default, PrivRay's own recipe)",
    )
    clusters: Count | None = Field(None, description="how many reward clusters DPPrefSyn fits (default: 5)")
