"""Messages for the person at the terminal. They go to stderr, so that stdout holds only the result."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_HUSHED = ContextVar("is_hushed", default=False)
# A cluster's job gets its request in this variable, and whoever can list the jobs can read its log.
JOB_REQUEST = "PRIVRAY_JOB"


def say(message: str) -> None:
    if not _IS_HUSHED.get():
        print(harmless(message, one_line=True), file=sys.stderr, flush=True)


def is_log_shared() -> bool:
    return JOB_REQUEST in os.environ


def tell_owner(message: str) -> None:
    """Say a count that comes from private data and has no noise. It stays out of a cluster's log."""
    if not is_log_shared():
        say(message)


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
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", "\ufffd", text)
    return text.replace("\n", " ") if one_line else text
