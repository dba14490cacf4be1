"""What passes between the HTTP routes and a model's replica."""

from dataclasses import dataclass, field
from typing import NamedTuple

from privray.data.pairs import Conversation
from privray.generation.engine import Sampling
from privray.serving.catalogue import Weights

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
