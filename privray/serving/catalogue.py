"""What is served, on what, and what passes between the routes and a replica. It is plain data, which Ray ships."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from privray.data.pairs import Conversation
from privray.generation.protocols import Sampling
from privray.privacy.facts import Facts
from privray.privacy.receipt import Receipt

# After a model's name, this asks for its reference.
BEFORE = ":reference"
MODELS_APP, BUDGET_APP, ENGINE_APPS = "privray-models", "privray-budget", "privray-engine-"


class Weights(NamedTuple):
    """A replica that starts later finds them again by this, and refuses files that have changed."""

    name: str
    revision: str


@dataclass(frozen=True)
class EngineSpec:
    """The replicas that hold one set of full weights, with any LoRA adapters on top. `cpus` is what Ray reserves."""

    weights: Weights
    engine: str
    context: int
    max_lora_rank: int
    gpus: float
    cpus: int
    threads: int
    min_replicas: int
    max_replicas: int
    max_concurrent: int
    max_queued: int

    @property
    def key(self) -> str:
        return ENGINE_APPS + hashlib.sha256(repr(self).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Placed:
    weights: Weights
    on: EngineSpec


@dataclass(frozen=True)
class ServedModel:
    """`receipt` is the file's JSON as it stands, so that its signature holds for whoever fetches it."""

    name: str
    created: str
    policy: Placed
    receipt: dict[str, Any] | None
    reference: Placed | None
    unscored_because: str | None

    @property
    def engines(self) -> list[EngineSpec]:
        return [placed.on for placed in (self.policy, self.reference) if placed]

    @property
    def facts(self) -> Facts | None:
        return Receipt.model_validate(self.receipt).facts if self.receipt else None

    def card(self) -> dict[str, Any]:
        receipt = Receipt.model_validate(self.receipt) if self.receipt else None
        is_private = receipt is not None and receipt.is_private
        return {
            "id": self.name,
            "object": "model",
            "created": int(datetime.fromisoformat(self.created).timestamp()),
            "owned_by": "privray",
            "max_model_len": self.policy.on.context,
            "engine": self.policy.on.engine,
            "private": is_private,
            "guarantee": "no receipt" if not receipt else str(receipt.guarantee) if is_private else "NOT PRIVATE",
        }


Prompt = Conversation | str | list[int]


@dataclass(frozen=True)
class Ask:
    """`max_tokens` None is as many as fit. The choices are numbered prompt by prompt."""

    weights: Weights
    prompts: list[Prompt] = field(repr=False)
    max_tokens: int | None
    sampling: Sampling
    n: int = 1
    stops: tuple[str, ...] = ()
    echo: bool = False
    stream: bool = False


class Word(NamedTuple):
    """A token as text."""

    text: str
    logprob: float | None
    likeliest: list[tuple[str, float]]


class Piece(NamedTuple):
    """What a choice has gained since its last piece. `tokens` counts the generated ones."""

    choice: int
    text: str
    words: list[Word]
    tokens: int
    finish_reason: str | None


class Refusal(NamedTuple):
    """Sent as a value, since Serve would log an exception's traceback."""

    message: str
    code: str = "invalid_request"
