"""From conversations to responses: what a local generator and one behind a URL both take and give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from privray.data.pairs import Conversation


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

    candidates: Sequence[list[Candidate] | str | None]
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
