"""Say where in a file something is wrong, and quote nothing that may be private."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from privray.data.files.sources import Shard
from privray.runtime.errors import InputError

Place = tuple[str, int]  # ("line", 7) or ("row", 7)
Rows = Iterator[tuple[Place, Any]]
HeaderTest = Callable[[list[str]], bool]

NOT_UTF8 = "the text is not UTF-8; save the file as UTF-8"
_LIKE_A_NAME = re.compile(r"(?:[^\W_]|[.#/()])*(?:_(?:[^\W_]|[.#/()])*){0,3}")
_COLUMN_WORDS = re.compile(
    r"(?:(?:a|b|q|accepted|annotation|annotator|answer|article|assistant|at|bad|best|better|body|by|candidate|category"
    r"|chat|choice|chosen|comment|completed|completion|content|context|conversation|created|data|date|dispreferred"
    r"|feedback|field|first|generation|good|history|human|id|idx|index|info|input|instruction|judge|label|lang|left"
    r"|loser|message|meta|metadata|model|name|neg|negative|non|option|output|pos|positive|post|preference|preferred"
    r"|prompt|quality|queries|query|question|rank|ranking|rater|rating|reason|rejected|replies|reply|response|result"
    r"|right|role|score|second|source|split|star|status|summaries|summary|system|tag|task|text|thumb|tie|time|title"
    r"|tool|turn|type|user|value|vote|winner|worker|worse|worst)s?[_.]?\d?(?:[_.]|$))+"
)


class UnknownColumnsError(InputError):
    """The columns fit no shape. Their names may be private, so only `inspect` goes on to show them all."""


def bad_row(shard: Shard, place: Place, cause: str) -> InputError:
    return InputError(f"{shard.uri}, {place[0]} {place[1]}: {cause}")


def is_usual_name(name: str) -> bool:
    return len(name) <= 40 and _COLUMN_WORDS.fullmatch(name) is not None


def is_like_a_name(name: str) -> bool:
    return len(name) <= 40 and _LIKE_A_NAME.fullmatch(name) is not None


def listing(columns: Collection[str]) -> str:
    """Column names for a message. One that reads like a sentence may be private text, so it stays out."""
    names = [repr(name) if is_like_a_name(name) else "…" for name in columns]
    return ", ".join(names[:20]) + (", …" if len(names) > 20 else "")


def guarded_listing(keys: Collection[str]) -> str:
    """For a row of no known shape, whose keys may be people or prompts. Only usual column names are quoted."""
    usual = [key for key in keys if is_usual_name(key)]
    others = f"{len(keys) - len(usual):,} whose names are not shown" if len(usual) < len(keys) else ""
    return " and ".join(filter(None, [listing(usual) if usual else "", others]))
