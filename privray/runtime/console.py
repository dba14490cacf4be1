"""Messages for the person at the terminal. They go to stderr, so that stdout holds only the result."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_HUSHED = ContextVar("is_hushed", default=False)


def say(message: str) -> None:
    if not _IS_HUSHED.get():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def hushed() -> Iterator[None]:
    """Progress bars still show."""
    before = _IS_HUSHED.set(True)
    try:
        yield
    finally:
        _IS_HUSHED.reset(before)


def warn(message: str) -> None:
    say(f"WARNING: {message}")


def harmless(text: str, one_line: bool = False) -> str:
    """Users' text stays text: it must not steer the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
    return text.replace("\n", " ") if one_line else text
