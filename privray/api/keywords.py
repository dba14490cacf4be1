"""Reword errors for a Python caller, who passes keywords and has no flags."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import get_args

from pydantic.fields import FieldInfo

from privray.api.commands import COMMANDS
from privray.runtime.errors import PrivRayError

# A whole command in backticks stays as it is. Otherwise this is a flag, and perhaps its value.
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*[a-z])(?![\w/])(?: ('[^']*'|[^\s;]*[^\s;,.:)]))?")
_CHOICE = re.compile(r"^  privray .*", re.MULTILINE)


@contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except PrivRayError as error:
        if len(error.args) == 1:
            error.args = (in_keywords(str(error)),)
        raise


def in_keywords(message: str) -> str:
    return _FLAG.sub(_keyword, _CHOICE.sub(_call, message))


@cache
def _fields() -> dict[str, list[FieldInfo]]:
    found: dict[str, list[FieldInfo]] = {}
    for name, field in (item for command in COMMANDS.values() for item in command.fields().items()):
        found.setdefault(name, []).append(field)
    return found


def _name(flag: str) -> str | None:
    spelt = flag.replace("-", "_")
    return next((name for name in (spelt, f"{spelt}_", spelt.removeprefix("no_")) if name in _fields()), None)


def _is_switch(name: str) -> bool:
    return any(bool in (field.annotation, *get_args(field.annotation)) for field in _fields()[name])


def _is_on(flag: str, name: str) -> bool:
    """`--no-x` turns `x` off, but it turns on a keyword that is itself called `no_x`."""
    return flag.startswith("no-") == name.startswith("no_")


def _keyword(found: re.Match[str]) -> str:
    flag, value = found.groups()
    if not flag or not (name := _name(flag)):
        # A keyword that was misspelt is in no table.
        is_misspelt = flag and found.string.startswith(f"--{flag} is not an option")
        return f"{flag.replace('-', '_')} {value}" if is_misspelt else found[0]
    if _is_switch(name):
        return f"{name}={_is_on(flag, name)}" + (f" {in_keywords(value)}" if value else "")
    if not value:
        return name
    is_a_choice = any(repr(value) in str(field.annotation) for field in _fields()[name])
    if is_a_choice or "=" in value or "/" in value or _is_number(value):
        return f"{name}={_literal(value.strip(chr(39)))}"
    return f"{name} {in_keywords(value)}"


def _is_number(word: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", word) is not None


def _literal(word: str) -> str:
    return word if _is_number(word) else repr(word)


def _call(found: re.Match[str]) -> str:
    """Turn one of the commands that a question offers into the same call."""
    with suppress(ValueError):
        words = shlex.split(found[0])[1:]
        size = 1 if words[0] in COMMANDS else 2
        given: dict[str, list[str]] = {"": (values := [])}
        for word in words[size:]:
            if word.startswith("--") and (name := _name(word[2:])):
                values = given.setdefault(name, [])
                values += [str(_is_on(word[2:], name))] if _is_switch(name) else []
            else:
                values.append(_literal(word))
        spelt = {name: own[0] if len(own) == 1 else f"[{', '.join(own)}]" for name, own in given.items() if own}
        arguments = ", ".join(f"{name}={value}" if name else value for name, value in spelt.items())
        return f"  privray.{'.'.join(words[:size]).replace('-', '_')}({arguments})"
    return found[0]
