"""Messages for the person at the terminal. They go to stderr, so that stdout holds only the result."""

import re
import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"WARNING: {message}")


def harmless(text: str, one_line: bool = False) -> str:
    """Users' text stays text: it must not steer the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)
    return text.replace("\n", " ") if one_line else text
