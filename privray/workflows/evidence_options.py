"""The options of the commands that measure: `evaluate`, `sweep`, `audit` and `bias`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from privray.workflows.options import (
    AlignOptions,
    Count,
    Epsilon,
    Location,
    Locations,
    Options,
    Positive,
    ReadingOptions,
    TrainingOptions,
    Words,
    flag,
)

Method = Literal["privdpo", "rr", "duchi", "piecewise", "dp-sgd", "dpo", "dpprefsyn"]


def _split(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    parts = (item.split(",") if isinstance(item, str) else [item] for item in items)
    return [part.strip() if isinstance(part, str) else part for own in parts for part in own if part != ""]


_COMMAS, _ONCE = BeforeValidator(_split), AfterValidator(lambda items: list(dict.fromkeys(items)))


class JudgingOptions(Options):
    judge: Location | None = Field(None, description="a reward model, a `synth` folder, or an OpenAI-compatible URL")
    judge_model: str | None = Field(None, description="the model at the judge's URL (default: its only one)")
    against: Location | None = Field(None, description="the win rate's opponent: a model, or `chosen` for the data's")
    judged_prompts: Count = Field(200, description="prompts that the win rate is taken on")
    max_new_tokens: Count | None = Field(None, description="tokens of one response (default: 256)")
    temperature: Annotated[float, Field(ge=0, le=2)] | None = Field(None, description="of the responses (default: 1)")

    def _require_judge(self, *names: str) -> None:
        if not self.judge and (given := self.given("judge_model", "against", "judged_prompts", *names)):
            raise ValueError(f"{flag(given[0])} needs --judge")


class EvaluateOptions(JudgingOptions, ReadingOptions):
    run: Location = Field(description="a run's folder, its reference/, or the URL of `privray serve`")
    data: Locations = Field(description="held-out pairs, or a release of them")
    max_pairs: Count | None = Field(None, description="score a random sample of this many")
    group_column: Location | None = Field(None, description="also give results for each of this column's values")
    served_model: str | None = Field(None, description="the model at the URL (default: its only one)")

    @model_validator(mode="after")
    def _judging_needs_a_judge(self) -> Self:
        self._require_judge("max_new_tokens", "temperature")
        return self


class RewardOptions(Options):
    encoder: Location | None = Field(None, description="dpprefsyn's sentence encoder")
    recipe: Literal["default", "paper"] | None = Field(None, description="dpprefsyn's")
    clusters: Count | None = Field(None, description="dpprefsyn's")


class SweepOptions(JudgingOptions, RewardOptions, AlignOptions):
    methods: Annotated[list[Literal[Method, "random-reward"]], _COMMAS, _ONCE] = Field(
        [], description="align's methods, dpprefsyn, and random-reward, its control"
    )
    epsilons: Annotated[list[Epsilon], _COMMAS, _ONCE] = Field([], description="as in 0.5,1,2")
    losses: Annotated[list[Literal["unbiased", "likelihood"]], _COMMAS, _ONCE] = Field([], description="privdpo's")
    learning_rates: Annotated[list[Positive], _COMMAS, _ONCE] = Field([], description="as in 1e-5,3e-5")
    betas: Annotated[list[Positive], _COMMAS, _ONCE] = Field([], description="as in 0.1,0.5")
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], _COMMAS, _ONCE] = Field([], description="as in 0,1,2")
    fresh_coins: bool = Field(False, description="pay for a release for each seed, so that intervals cover the noise")
    prompts: Location | None = Field(None, description="dpprefsyn's public prompts")
    generator: Location | None = Field(None, description="dpprefsyn's (default: --model)")
    candidates: Count | None = Field(None, description="dpprefsyn's responses for each prompt")
    max_prompts: Count | None = Field(None, description="dpprefsyn takes only the first so many prompts")
    held_out: Locations | None = Field(None, description="measure each run on these true votes, for the owner")
    max_pairs: Count = Field(2000, description="held-out pairs, and training pairs, that a run is measured on")
    parallel: Count | None = Field(None, description="runs at once (default: all that fit)")
    workers: Count | None = Field(None, description="FSDP workers for each run (default: 1)")
    dry_run: bool = Field(False, description="show the runs and their cost, and spend nothing")

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        """Each run's own options are checked when the grid is made."""
        self._require_judge()
        if self.judge and not self.held_out:
            raise ValueError("--judge needs --held-out, for its prompts")
        return self


class TrialOptions(TrainingOptions, ReadingOptions):
    """For an audit that trains models of its own."""

    epsilon: Epsilon | None = Field(None, description="the ε to audit; nothing is charged")


class VoteAuditOptions(RewardOptions, TrialOptions):
    target: Locations = Field(description="a run; or data, to try a mechanism on")
    method: Method = Field("privdpo", description="the mechanism to try")  # type: ignore[assignment]
    model: Location | None = Field(None, description="the model to train (default: audit the release alone)")
    data: Locations | None = Field(None, description="a run's private data (default: where it was read from)")
    held_out: Locations | None = Field(None, description="unseen pairs (default: some that training holds out)")
    max_pairs: Count = Field(2000, description="training pairs, and unseen pairs, that are scored")
    canaries: Annotated[int, Field(ge=0, le=10**7)] | None = Field(
        None, description="randomly voted pairs to add (default: 20000, or 500 with a model; none for a run)"
    )
    guesses: Count | None = Field(None, description="a model's surest canaries that are guessed (default: half)")
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = Field(0.95, description="of the lower bound on ε")


class MembershipAuditOptions(ReadingOptions):
    target: Location = Field(description="a run, or a synthetic set")
    data: Locations | None = Field(None, description="its private data (default: where it was read from)")
    held_out: Locations | None = Field(None, description="like pairs that it never saw (default: those it held out)")
    max_pairs: Count = Field(2000, description="members, and non-members, that are scored")
    encoder: Location | None = Field(None, description="where a set's encoder is now, if it has moved")


class InstanceAuditOptions(TrialOptions):
    data: Locations = Field(description="private data")
    model: Location = Field(description="the model to train")
    method: Literal["dp-sgd"] = Field("dp-sgd", description="the one that this audit is for")
    epsilon: Epsilon = Field(description="the ε to audit; nothing is charged")
    points: Count = Field(8, description="how many random records to follow")
    ids: Annotated[list[str], _COMMAS] = Field([], description="follow these records instead, by --id-column")
    runs: Count = Field(3, description="runs with the records, and as many without")
    alpha: Annotated[float, Field(gt=1, le=64)] = Field(8, description="the order of the Rényi divergence")
    parallel: Count | None = Field(None, description="runs at once (default: all that fit)")

    @model_validator(mode="after")
    def _options_suit_the_audit(self) -> Self:
        if self.ids and not self.id_column:
            raise ValueError("--ids needs --id-column")
        if given := self.given("annotator_column", "workers"):
            raise ValueError(f"this audit follows single records on one worker, so it takes no {flag(given[0])}")
        return self


class BiasOptions(Options):
    models: Locations = Field(description="runs, sweeps or models; the base of the first run comes first")
    benchmark: Annotated[Words, Field(min_length=1)] = Field(
        description="NAME=FILE, where NAME is crows, stereoset, bold, adult or bbq"
    )
    max_items: Count | None = Field(None, description="a random sample of this many from each benchmark")
    classifier: Location = Field(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        description="scores BOLD's completions: it needs a label `negative` or `toxic`",
    )
