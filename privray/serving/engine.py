"""What the two engines have in common: sequences go in at any time, and each step gives some their next token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from privray.models.source import ModelSource


@dataclass(frozen=True)
class Sampling:
    """As OpenAI defines them. `logprobs` is how many likeliest tokens to report, before temperature and penalties."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None


@dataclass(frozen=True)
class Sequence:
    id: str
    prompt: list[int]
    adapter: ModelSource | None
    max_tokens: int
    sampling: Sampling
    scores_prompt: bool


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


class Step(NamedTuple):
    """`prompt` comes with a sequence's first token, if it was asked for. The prompt's own first has no score."""

    sequence: str
    token: Token
    prompt: list[Token] | None = None


class Engine(Protocol):
    """For one thread. The caller decides when a sequence is over, and removes it."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, ids: Iterable[str]) -> None: ...

    def step(self) -> list[Step]: ...
