"""The options of `privray audit`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from privray.methods import PRIVDPO
from privray.workflows.align.options import TrainingOptions
from privray.workflows.measuring.options import AnyMethodName, RewardOptions
from privray.workflows.options import COMMAS, Count, Editions, Epsilon, Location, Locations, ReadingOptions, UnitOptions


class TrialOptions(TrainingOptions, ReadingOptions):
    """For an audit that trains models of its own."""

    epsilon: Epsilon | None = Field(None, description="the ε to audit; nothing is charged (default: a run's own)")

    @property
    def protects_text(self) -> bool:
        return self.privacy_method.protects_text


class VoteAuditOptions(RewardOptions, TrialOptions, UnitOptions):
    target: Locations = Field(description="a run to audit, or private data to try a mechanism on")
    method: AnyMethodName = Field(PRIVDPO.name, description="the privacy method to try on private data")
    model: Location | None = Field(None, description="the model to train (default: audit the release alone)")
    data: Locations | None = Field(None, description="a run's private data (default: where it was read from)")
    held_out: Locations | None = Field(
        None, description="pairs that training never saw (default: the audit holds some out)"
    )
    max_pairs: Count = Field(2000, description="how many training pairs, and how many unseen pairs, are scored")
    canaries: Annotated[int, Field(ge=0, le=10**7)] | None = Field(
        None,
        description="how many canaries, which are pairs with random votes, to add "
        "(default: 20000; 500 with --model or central; none for a run)",
    )
    editions: Editions = None
    guesses: Count | None = Field(
        None, description="how many canaries' votes to guess from a model, the surest first (default: half)"
    )
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = Field(
        0.95, description="the confidence level of the lower bound on ε"
    )


class MembershipAuditOptions(ReadingOptions):
    target: Location = Field(description="the run or the synthetic set to audit")
    data: Locations | None = Field(None, description="the target's private data (default: where it was read from)")
    held_out: Locations | None = Field(
        None, description="similar pairs that the target never saw (default: those it held out)"
    )
    max_pairs: Count = Field(2000, description="how many training pairs, and how many unseen pairs, are scored")
    encoder: Location | None = Field(
        None, description="where a synthetic set's encoder is now, if it has moved (default: where it was)"
    )


class InstanceAuditOptions(TrialOptions):
    # It follows single records under DP-SGD, on one worker.
    lacks: ClassVar = {"method": "dp-sgd", "annotator_column": None, "max_per_annotator": None, "workers": None}

    data: Locations = Field(description="private preference data: files, folders, globs or URIs")
    model: Location = Field(description="the model to train")
    epsilon: Epsilon = Field(description="the ε to audit; nothing is charged")
    points: Count = Field(8, description="how many random records to follow")
    ids: Annotated[list[str], COMMAS] = Field(
        [], description="the records to follow, by their ids in --id-column (default: random ones)"
    )
    runs: Count = Field(3, description="how many runs train with the records, and as many without")
    alpha: Annotated[float, Field(gt=1, le=64)] = Field(8, description="the order of the Rényi divergence")
    parallel: Count | None = Field(None, description="how many runs train at once (default: all that fit)")

    @model_validator(mode="after")
    def _options_suit_the_audit(self) -> Self:
        if self.ids and not self.id_column:
            raise ValueError("--ids needs --id-column")
        return self
