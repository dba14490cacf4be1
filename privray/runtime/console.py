"""Messages for the person at the terminal. They go to stderr, so that stdout holds only the result."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"WARNING: {message}")
