"""The options of `privray federate`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from privray.workflows.options import (
    AlsoTakes,
    BatchSize,
    ClipNorm,
    Count,
    GivenDelta,
    LedgerOptions,
    Location,
    MaxLength,
    Positive,
    Revision,
    RowTokens,
    SpendingOptions,
)


def _as_weights(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    entries = [str(entry).partition("=") for entry in (value.split(",") if isinstance(value, str) else value)]
    if len({name.strip() for name, _, _ in entries}) < len(entries):
        raise ValueError("names a silo twice")
    return {name.strip(): weight or 1 for name, _, weight in entries}


class CoordinatorOptions(LedgerOptions):
    model: Location = Field(description="the base model, which every silo must have too")
    revision: Revision = None
    silos: Annotated[
        dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]{0,63}$")], Positive],
        BeforeValidator(_as_weights),
        AlsoTakes(str | Sequence[str]),
        Field(min_length=2, max_length=500),
    ] = Field(description="the silos' names, with any public weights, as in north=2,south,east")
    out: Location = Field(description="a new or empty folder for the output, or an s3:// URI")
    rounds: Count = Field(10, description="how many times the silos' adapters are averaged")
    local_steps: Count = Field(5, description="how many steps each silo trains for in a round")
    threshold: Count | None = Field(
        None, description="the fewest silos whose updates may be added up (default: just over half)"
    )
    patience: Positive = Field(600, description="how many seconds each phase of a round waits for slow silos")
    lora_rank: Count = Field(16, description="the rank of the LoRA adapter")
    learning_rate: Positive | None = Field(
        None, description="the silos' peak learning rate (default: chosen by model and method)"
    )
    beta: Positive = Field(0.1, description="DPO's β; a larger one keeps the model closer to its reference")
    max_length: MaxLength = None
    port: Annotated[int, Field(ge=1, le=65535)] = Field(8000, description="the port that the silos connect to")
    host: Location = Field("127.0.0.1", description="the address to listen on")

    @model_validator(mode="after")
    def _the_threshold_is_a_majority(self) -> Self:
        if self.threshold and not len(self.silos) / 2 < self.threshold <= len(self.silos):
            raise ValueError("--threshold should be over half of the silos, and no more than all")
        return self


class SiloOptions(SpendingOptions):
    coordinator: Location = Field(description="the coordinator's URL; the silo's token goes in PRIVRAY_SILO_TOKEN")
    model: Location = Field(description="this silo's copy of the coordinator's base model")
    method: Literal["dp-sgd", "privdpo", "dpo"] = Field(
        "dp-sgd", description="the privacy method; privdpo protects no text, and dpo nothing"
    )
    delta: GivenDelta = None
    clip_norm: ClipNorm = None
    batch_size: BatchSize = None
    quantize: Literal["nf4"] | None = Field(
        None, description="hold this silo's frozen weights in 4 bits, as QLoRA does (default: they are not quantized)"
    )
    row_tokens: RowTokens = None
