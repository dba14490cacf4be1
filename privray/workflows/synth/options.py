"""The options of `privray synth`."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from privray.methods import DPPREFSYN, Method, Settings
from privray.workflows.options import (
    Count,
    EncoderName,
    Engine,
    GivenDelta,
    Location,
    Locations,
    MaxNewTokens,
    Positive,
    PriorName,
    SharedPrompts,
    SpendingOptions,
)


class SynthOptions(SpendingOptions):
    command: ClassVar = "synth"

    data: Locations = Field(
        description="private data (files, folders, globs or URIs), or a folder that `synth` or `fit-reward` wrote"
    )
    prompts: Location = Field(description="a file of public prompts, which are published verbatim")
    allow_shared_prompts: SharedPrompts = False
    generator: Location = Field(
        description="the model that writes responses: a hub name, a model's or a run's folder, or an OpenAI-"
        "compatible URL"
    )
    revision: str | None = Field(None, description="the hub generator's branch, tag or commit (default: main)")
    generator_model: str | None = Field(
        None, description="which model to ask at the generator's URL (default: its only one)"
    )
    delta: GivenDelta = None
    encoder: EncoderName = None
    prior: PriorName = None
    recipe: Literal["default", "paper"] | None = Field(
        None,
        description="how the rewards are fitted; paper is DPPrefSyn as published "
        "(default: default, PrivRay's own recipe)",
    )
    clusters: Annotated[Count, Field(le=64)] | None = Field(
        None, description="how many reward clusters DPPrefSyn fits (default: 5 for people or --recipe paper, or else 1)"
    )
    max_per_annotator: Count | None = Field(None, description="the most votes kept from each person (default: all)")
    candidates: Annotated[int, Field(ge=2, le=128)] = Field(
        5, description="how many responses to generate for each prompt; the best and the worst make its pair"
    )
    max_prompts: Count | None = Field(None, description="use only this many prompts, from the top (default: all)")
    max_new_tokens: MaxNewTokens = None
    temperature: Annotated[Positive, Field(le=2)] = Field(
        0.9, description="the temperature at which responses are sampled"
    )
    gap_quantile: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.1, description="drop this share of the pairs: those whose two rewards are closest"
    )
    random_reward: bool | None = Field(
        None, description="as a control, rank by a random reward and not the release's (default: off)"
    )
    drop_cut_off: bool = Field(False, description="never use a response that --max-new-tokens cut off")
    engine: Engine = None
    min_actors: Count = Field(1, description="how many copies of the generator always run")
    max_actors: Count | None = Field(
        None, description="the most copies of the generator that run when prompts wait (default: all that can fit)"
    )
    tensor_parallel: Count = Field(1, description="how many GPUs each vLLM generator is split over")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(
        0, description="the seed for sampling responses; privacy noise is never seeded"
    )
    resume: bool = Field(
        False, description="accept an --out that is already finished; an unfinished one resumes without this"
    )

    @model_validator(mode="after")
    def _options_suit_synthesis(self) -> Self:
        if self.max_actors and self.min_actors > self.max_actors:
            raise ValueError("--min-actors cannot be more than --max-actors")
        if self.prior and self.recipe == "paper":
            raise ValueError("--prior has no part in --recipe paper")
        if self.drop_quoting_rows:
            raise ValueError("--drop-quoting-rows lets one record remove others, which synth's guarantee cannot allow")
        return self

    @property
    def privacy_method(self) -> Method:
        return DPPREFSYN

    @property
    def settings(self) -> Settings:
        return replace(
            super().settings,
            delta=self.delta,
            encoder=self.encoder,
            prior=self.prior,
            recipe=self.recipe,
            clusters=self.clusters,
        )
