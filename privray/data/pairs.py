"""What every reader turns a row into: a comparison, which is only text, and apart from it a vote."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from privray.data.turns import CALLS, MARK, REASONING, TOOLS, Chat, Conversation, Rich, as_chat, response_chat

# What the one response of a thumb is compared with.
NO_RESPONSE = MARK
# In a layout, this comes between the prompt's turns and a response's.
REPLY = "reply"
# In a layout, this marks a turn that has text beside its calls.
TEXT = "text"


class Vote(IntEnum):
    FIRST = 0
    SECOND = 1
    TIE = 2
    # A thumb.
    UP = FIRST
    DOWN = SECOND


class Comparison(NamedTuple):
    """`first` sorts before `second`, so nothing here depends on which one won.

    A thumb has its response in `first`, and `NO_RESPONSE` in `second`, which wins if the thumb is down.
    A response or a turn that is more than text is `Rich`; `turns.py` unpacks those.
    `plain` records that the source gave bare strings, so that a release can give them back so.
    """

    prompt: Conversation
    first: str
    second: str
    plain: bool

    @property
    def is_thumb(self) -> bool:
        return self.second == NO_RESPONSE

    @property
    def responses(self) -> tuple[str, ...]:
        return (self.first,) if self.is_thumb else (self.first, self.second)

    @property
    def is_rich(self) -> bool:
        texts = (self.first, self.second, *(content for _, content in self.prompt))
        return self.prompt[0][0] == TOOLS or Rich in map(type, texts)

    def layouts(self) -> set[tuple[str, ...]]:
        """What a chat template must lay out, with no text: the roles, as in `assistant+tool_calls`.

        A response is listed, after `REPLY`, only if it is more than text.
        """
        prompt = _layout(as_chat(self.prompt))
        return {(*prompt, REPLY, *_layout(response_chat(r))) if isinstance(r, Rich) else prompt for r in self.responses}


def _layout(chat: Chat) -> tuple[str, ...]:
    def parts(said: dict[str, Any]) -> list[str]:
        calls = [CALLS] * min(2, len(said.get(CALLS, ())))
        return [said["role"], *{REASONING}.intersection(said), *calls, *([TEXT] if calls and said["content"] else [])]

    return tuple("+".join(parts(said)) for said in chat)


class Skip(NamedTuple):
    """A row that is no comparison. The reason is one of a fixed few, and quotes nothing."""

    reason: str


Outcome = tuple[Comparison, Vote] | Skip

EMPTY_PROMPT = Skip("the prompt is empty")
EQUAL_RESPONSES = Skip("the responses are equal")
DIFFERENT_HISTORIES = Skip("the conversations differ before any response")
MISSING_RESPONSE = Skip("a response is missing")
NO_VOTE = Skip("there is no vote")
NOT_A_REPLY = Skip("a response's last turn is not the assistant's")
NOT_TEXT = Skip("a turn is not text (an image, a sound or a file)")
BAD_CALL = Skip("a tool call has no name, or arguments that are not a JSON object")
ONE_SIDED_CALL = Skip("the layout lets only one of the two responses have tool calls or several turns")
BROKEN_UNICODE = Skip("the text is not valid Unicode")


class RowError(Exception):
    """A row cannot be read. The message names no value; the caller adds the file and line."""


class SkipRow(Exception):
    """Raised deep in a reader, for a row that turns out to be no comparison."""

    def __init__(self, skip: Skip) -> None:
        self.skip = skip


def compare(prompt: Conversation, a: str, b: str, vote: Vote, plain: bool = False) -> Outcome:
    """Order two responses by their text, and carry the vote along."""
    if _is_empty(prompt):
        return EMPTY_PROMPT
    if a.strip() == b.strip():
        return EQUAL_RESPONSES
    if a > b:
        a, b, vote = b, a, _SWAPPED[vote]
    return Comparison(prompt, a, b, plain), vote


def thumb(prompt: Conversation, response: str, vote: Vote, plain: bool = False) -> Outcome:
    if _is_empty(prompt):
        return EMPTY_PROMPT
    return (Comparison(prompt, response, NO_RESPONSE, plain), vote) if response.strip() else MISSING_RESPONSE


def _is_empty(prompt: Conversation) -> bool:
    for role, content in prompt:  # noqa: SIM110
        if role not in ("system", TOOLS) and content and not content.isspace():
            return False
    return True


def vote_by_score(score_a: float, score_b: float) -> Vote:
    return Vote.FIRST if score_a > score_b else Vote.SECOND if score_b > score_a else Vote.TIE


_SWAPPED = (Vote.SECOND, Vote.FIRST, Vote.TIE)


VoteValues = dict[str, Vote]


@dataclass
class Reading:
    """What a shape is told as it reads a row, and what it has to tell the user in return.

    With `legacy`, a row is read as it was for the first format of releases and fingerprints.
    That reading is how a stored release knows its rows, and a ledger its data. So any rule that would give another
    text for a row that was readable must ask `is_current` first. Otherwise a released vote would look new.
    """

    vote_values: VoteValues = field(default_factory=dict)
    good_from: float | None = None
    legacy: bool = False
    # A run that began in the first formats goes on with the text that it had.
    first_formats: bool = False
    differs_from_legacy: bool = False
    is_prompt_implicit: bool = False
    notices: set[str] = field(default_factory=set)
    # Both 0 and -1 stand for a thumb down, but not in one file.
    numbers_for_down: set[int] = field(default_factory=set)

    def is_current(self) -> bool:
        self.differs_from_legacy = True
        return not self.legacy
