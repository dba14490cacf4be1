"""What every reader turns a row into: a comparison, which is only text, and apart from it a vote."""

from enum import IntEnum
from typing import NamedTuple

Message = tuple[str, str]  # (role, content)
Conversation = tuple[Message, ...]


class Vote(IntEnum):
    FIRST = 0
    SECOND = 1
    TIE = 2


class Comparison(NamedTuple):
    """`first` sorts before `second`, so nothing here depends on which one won.

    `plain` records that the source gave three bare strings, so that a release can give them back so.
    """

    prompt: Conversation
    first: str
    second: str
    plain: bool


class Skip(NamedTuple):
    """A row that is no comparison. The reason is one of a fixed few, and quotes nothing."""

    reason: str


Outcome = tuple[Comparison, Vote] | Skip

EMPTY_PROMPT = Skip("the prompt is empty")
EQUAL_RESPONSES = Skip("the responses are equal")
DIFFERENT_HISTORIES = Skip("the conversations differ before the last response")
MISSING_RESPONSE = Skip("a response is missing")
NO_VOTE = Skip("there is no vote")
NOT_TEXT = Skip("a turn is not text (a tool call or an image)")
BROKEN_UNICODE = Skip("the text is not valid Unicode")


class RowError(Exception):
    """A row cannot be read. The message names no value; the caller adds the file and line."""


class SkipRow(Exception):
    """Raised deep in a reader, for a row that turns out to be no comparison."""

    def __init__(self, skip: Skip) -> None:
        self.skip = skip


def compare(prompt: Conversation, a: str, b: str, vote: Vote, plain: bool = False) -> Outcome:
    """Order two responses by their text, and carry the vote along."""
    for role, content in prompt:
        if role != "system" and content and not content.isspace():
            break
    else:
        return EMPTY_PROMPT
    if a.strip() == b.strip():
        return EQUAL_RESPONSES
    if a > b:
        a, b, vote = b, a, _SWAPPED[vote]
    return Comparison(prompt, a, b, plain), vote


def vote_by_score(score_a: float, score_b: float) -> Vote:
    return Vote.FIRST if score_a > score_b else Vote.SECOND if score_b > score_a else Vote.TIE


_SWAPPED = (Vote.SECOND, Vote.FIRST, Vote.TIE)
