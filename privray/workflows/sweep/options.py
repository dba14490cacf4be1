"""The options of `privray sweep`."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from privray.methods import METHODS
from privray.workflows.align.options import AlignOptions, CorrectionName
from privray.workflows.measuring.options import JudgingOptions, RewardOptions
from privray.workflows.options import (
    COMMAS,
    ONCE,
    AlsoTakes,
    Count,
    Epsilon,
    Location,
    Locations,
    Positive,
    SharedPrompts,
)

# DPPrefSyn's control: the same candidates, ranked by a random reward.
RANDOM_REWARD = "random-reward"
if TYPE_CHECKING:
    SweepMethodName = str
else:
    SweepMethodName = Literal[*METHODS, RANDOM_REWARD]


class SweepOptions(JudgingOptions, RewardOptions, AlignOptions):
    lacks: ClassVar = dict.fromkeys(["editions", "rounds", "kl", "round_prompts", "engine"])

    methods: Annotated[list[SweepMethodName], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [],
        description="the methods to try: any of align's, dpprefsyn, and random-reward, its control (default: --method)",
    )
    epsilons: Annotated[list[Epsilon], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [], description="the values of ε to try, as in 0.5,1,2 (default: --epsilon)"
    )
    losses: Annotated[list[CorrectionName], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [], description="PrivDPO's corrections for flips to try (default: --loss)"
    )
    learning_rates: Annotated[list[Positive], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [], description="the learning rates to try, as in 1e-5,3e-5 (default: --learning-rate)"
    )
    betas: Annotated[list[Positive], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [], description="the values of β to try, as in 0.1,0.5 (default: --beta)"
    )
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [], description="the seeds to repeat each run with, as in 0,1,2 (default: --seed)"
    )
    fresh_coins: bool = Field(
        False,
        description="pay for a new release for each seed, even of rows that were released before, so that the "
        "intervals cover the privacy noise too",
    )
    prompts: Location | None = Field(
        None, description="a file of public prompts (default: none, but DPPrefSyn needs one)"
    )
    allow_shared_prompts: SharedPrompts = False
    generator: Location | None = Field(
        None, description="the model that writes DPPrefSyn's responses (default: --model)"
    )
    candidates: Count | None = Field(
        None, description="responses that DPPrefSyn generates for each prompt (default: 5)"
    )
    max_prompts: Count | None = Field(
        None, description="give DPPrefSyn only this many prompts, from the top (default: all)"
    )
    held_out: Locations | None = Field(
        None, description="measure each run on these true votes, in a private report (default: only on released votes)"
    )
    max_pairs: Count = Field(
        2000, description="with --held-out, the most held-out pairs, and training pairs, to measure each run on"
    )
    parallel: Count | None = Field(None, description="how many runs train at once (default: all that fit)")
    workers: Count | None = Field(
        None, description="how many GPUs, or CPU workers, each run is sharded over (default: 1)"
    )
    dry_run: bool = Field(False, description="show the runs and their cost, and spend nothing")

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        """Each run's own options are checked when the grid is made."""
        self._require_judge()
        if self.judge and not self.held_out:
            raise ValueError("--judge needs --held-out, for its prompts")
        return self
