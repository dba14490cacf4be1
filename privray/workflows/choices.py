"""Stop before paying, and show the commands to choose between."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from privray.runtime.console import harmless
from privray.runtime.errors import ChoiceError
from privray.workflows.options import flag


class _Call(NamedTuple):
    command: str
    first: str | None
    values: dict[str, Any]


class Choice(NamedTuple):
    """`changes` are the options to set, or with None to take away. `outcome` says what that gives and costs."""

    changes: dict[str, Any]
    outcome: str


_CALL = ContextVar[_Call]("call")


@contextmanager
def called_as(command: str, first: str | None, values: dict[str, Any]) -> Iterator[None]:
    """Note the command as its user gave it, for the choices to repeat."""
    before = _CALL.set(_Call(command, first, values))
    try:
        yield
    finally:
        _CALL.reset(before)


def ask(question: str, *choices: Choice) -> ChoiceError:
    lines = [f"{question} Nothing was charged. Choose one:"]
    call = _CALL.get(_Call("COMMAND", "data", {"data": []}))
    for changes, outcome in choices:
        lines += [f"  {command_line(call.command, call.first, call.values | changes)}", f"      {outcome}"]
    return ChoiceError("\n".join(harmless(line, one_line=True) for line in lines))


def command_line(command: str, first: str | None, values: dict[str, Any]) -> str:
    words = ["privray", *command.split()]
    for name, value in sorted(values.items(), key=lambda item: item[0] != first):
        if name == first:
            words += _as_words(value, name) or [name.upper()]
        elif isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name in ("ledger", "report_to") and "@" in str(value):
            # A URL may hold a password.
            words += [flag(name), name.upper()]
        elif value is not None:
            words += [word for own in _as_words(value, name) for word in (flag(name), own)]
    return shlex.join(words)


def _as_words(value: Any, name: str) -> list[str]:
    """Spell a value as on the command line. Rows or a model that Python gave have only a placeholder."""
    if isinstance(value, list | tuple):
        are_plain = all(isinstance(item, str | int | float | os.PathLike) for item in value)
        return list(map(str, value)) if are_plain else [name.upper()]
    if isinstance(value, dict):
        return [",".join(f"{key}={item}" for key, item in value.items())]
    return [str(value) if isinstance(value, str | int | float | os.PathLike) else name.upper()]
