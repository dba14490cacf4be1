"""The protocols of generation. A generator turns conversations into responses, and a local one steps an engine."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

from privray.data.pairs import Conversation
from privray.models.source import ModelSource
from privray.runtime.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """OpenAI's sampling settings. `logprobs` is how many likeliest tokens to report, before any of them apply."""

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
    """One continuation of a prompt. With `ends`, an engine may hold its tokens back until it reaches one of those."""

    id: str
    prompt: list[int]
    adapter: ModelSource | None
    max_tokens: int
    sampling: Sampling
    scores_prompt: bool
    ends: tuple[int, ...] = ()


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
    """Use an engine from one thread. The caller decides when a sequence is over, and removes it."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, ids: Iterable[str]) -> None: ...

    def step(self) -> list[Step]: ...


def choose_engine(asked: str | None, tensor_parallel: int) -> str:
    missing = None if find_spec("vllm") else "vLLM is not installed (it is the `vllm` extra)"
    if asked == "vllm" and missing:
        raise InputError(f"--engine vllm cannot be used: {missing}")
    if tensor_parallel > 1 and (missing or asked == "transformers"):
        raise InputError(f"--tensor-parallel needs vLLM and GPUs, but {missing or '--engine is transformers'}")
    return asked or ("transformers" if missing else "vllm")


def require_divisible(config: Any, tensor_parallel: int) -> None:
    """vLLM deals out the heads evenly. Key heads are dealt out too, or else each is copied as often."""
    heads = getattr(config, "num_attention_heads", tensor_parallel)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % tensor_parallel:
        raise InputError(f"--tensor-parallel must divide the generator's {heads} heads")
    if key_heads % tensor_parallel and tensor_parallel % key_heads:
        raise InputError(
            f"--tensor-parallel must divide the generator's {key_heads} key heads, or be a multiple of them"
        )


class ResponseSettings(NamedTuple):
    candidates: int
    max_new_tokens: int
    temperature: float


class Candidate(NamedTuple):
    """`finished` is false for a response that `max_new_tokens` cut off."""

    text: str
    finished: bool


@dataclass(frozen=True)
class Generated:
    """Each prompt's candidates, and the tokens made. One that is too long has None, and one that is refused, why."""

    candidates: list[list[Candidate] | str | None]
    tokens: int


class Writer(Protocol):
    def generate(self, prompts: list[Conversation], seed: int) -> Generated: ...


class Generator(Protocol):
    """A generator that was checked before anything was spent. Each actor starts a writer from it."""

    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str: ...

    @property
    def engine(self) -> str: ...

    @property
    def sampling(self) -> ResponseSettings: ...

    def start(self) -> Writer: ...
