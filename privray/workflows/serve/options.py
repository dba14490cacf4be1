"""The options of `privray serve`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from privray.workflows.options import Count, Engine, LedgerOptions, Location, Positive, Words, as_list


class ServeOptions(LedgerOptions):
    runs: Annotated[list[Location], BeforeValidator(as_list)] = Field(
        [], description="runs or models to serve, each as RUN or NAME=RUN (default: only the budget service)"
    )
    port: Annotated[int, Field(ge=1, le=65535)] = Field(
        8000, description="the port of the models, the budget service and the dashboard"
    )
    host: Location = Field("127.0.0.1", description="the address to listen on")
    address: Location | None = Field(
        None,
        description="deploy to this cluster, and return: its Jobs API, or HOST:6379 "
        "(default: RAY_ADDRESS, or else this process)",
    )
    remove: Words = Field([], description="stop serving the model of this name (default: remove none)")
    no_budget: bool = Field(False, description="serve the models without the budget service")
    budget_replicas: Annotated[Count, Field(le=64)] = Field(1, description="how many copies of the budget service run")
    allow_non_private: bool = Field(False, description="serve models that are not private, or have no receipt")
    public_key: Location | None = Field(
        None,
        description="serve only models signed by the ledger with this public key (default: check with --ledger)",
    )
    engine: Engine = None
    min_replicas: Annotated[int, Field(ge=0)] = Field(
        1, description="how many copies of each model always run; 0 starts one at the first request"
    )
    max_replicas: Count | None = Field(
        None, description="the most replicas of each model under load (default: one for each GPU, or 1)"
    )
    gpus_per_replica: Positive | None = Field(
        None, description="GPUs for each replica: a fraction, or several for vLLM's tensor parallelism (default: 1)"
    )
    threads: Count | None = Field(
        None, description="threads for each CPU replica (default: this machine's share, or 1 on a cluster)"
    )
    max_context: Annotated[int, Field(ge=8)] = Field(
        4096, description="the most tokens that a prompt and its response may have together"
    )
    max_concurrent: Annotated[Count, Field(le=1024)] | None = Field(
        None, description="how many requests one replica works on at once (default: 1024 for vLLM on a GPU, or else 32)"
    )
    max_queued: Count = Field(128, description="how many requests may wait for a model before it answers HTTP 429")

    @model_validator(mode="after")
    def _options_suit_serving(self) -> Self:
        if self.max_replicas and self.min_replicas > self.max_replicas:
            raise ValueError("--min-replicas cannot be more than --max-replicas")
        if self.no_budget and not (self.runs or self.remove):
            raise ValueError("--no-budget leaves nothing to serve; name a run")
        if self.gpus_per_replica and self.gpus_per_replica > 1 and self.gpus_per_replica % 1:
            raise ValueError("--gpus-per-replica above 1 should be a whole number")
        return self
