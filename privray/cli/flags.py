"""How an option is written on the command line, for `--help` and the manual alike."""

from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from privray.workflows.commands import Command
from privray.workflows.options import flag, help_text


def _kinds(field: FieldInfo) -> tuple[Any, ...]:
    return (field.annotation, *get_args(field.annotation))


def is_switch(field: FieldInfo) -> bool:
    return bool in _kinds(field)


def is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list


def placeholder(key: str, field: FieldInfo) -> str:
    """Give an option's choices, or else a word for its value."""
    kinds = [get_args(kind)[0] if hasattr(kind, "__metadata__") else kind for kind in _kinds(field)]
    if choices := next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None):
        return "|".join(choices)
    return "N" if int in kinds else "X" if float in kinds else key.strip("_").upper()


def spelling(key: str, field: FieldInfo, positional: bool) -> str:
    if positional:
        word = key.upper() + ("..." if is_list(field) else "")
        return word if field.is_required() else f"[{word}]"
    if is_switch(field):
        return f"{flag(key)}, {flag(f'no_{key}')}" if field.default is None else flag(key)
    return f"{flag(key)} {placeholder(key, field)}"


def flag_help(field: FieldInfo, positional: bool) -> str:
    return help_text(field) + ("; may be repeated" if is_list(field) and not positional else "")


def usage(command: Command) -> str:
    """Spell a command with only the options that must be given."""
    shown = {key: field for key, field in command.fields().items() if key == command.first or field.is_required()}
    words = (spelling(key, field, key == command.first) for key, field in shown.items())
    return " ".join(["privray", command.name, *words, "[options]"])
