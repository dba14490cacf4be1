"""The `privray` command: parse, call one workflow, print, and map errors to exit codes."""

import argparse
import io
import json
import sys
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

import privray
from privray.api.commands import COMMANDS, GROUPS, SECTIONS
from privray.cli import printing
from privray.runtime.cluster import silence_telemetry
from privray.runtime.console import harmless
from privray.runtime.errors import ChoiceError, InputError, PrivRayError, first_line
from privray.runtime.process import restart_with_cpu_allocator
from privray.workflows.commands import Command
from privray.workflows.options import UnitOptions, flag, help_text, sentence

_OPTION_SECTIONS = ("required", "the usual options", "other options", "how the data is read")
_USUAL_OPTIONS = {"data", "epsilon", "method", "protect", "account", "lora", "resume", "extend", "prior", "rounds"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _overview() -> Iterator[str]:
    yield privray.__doc__.splitlines()[0]
    for title, names in SECTIONS.items():
        yield f"\n{title}:"
        yield from (f"  {name:<12}{GROUPS.get(name) or COMMANDS[name].purpose}" for name in names)


def _parser() -> _Parser:
    parser = _Parser(
        prog="privray",
        usage="privray COMMAND [options]",
        description="\n".join(_overview()),
        epilog="Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"privray {privray.__version__}")
    groups = {"": parser.add_subparsers(metavar="COMMAND", required=True, prog="privray", help=argparse.SUPPRESS)}
    for command in COMMANDS.values():
        group, _, name = command.name.rpartition(" ")
        if group not in groups:
            holder = groups[""].add_parser(group, help=GROUPS[group])
            groups[group] = holder.add_subparsers(metavar="ACTION", required=True)
        sub = groups[group].add_parser(
            name,
            help=command.purpose,
            description=sentence(command.purpose),
            usage=usage(command),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            add_help=False,
        )
        sub.set_defaults(command=command)
        needed, usual, other, reading = map(sub.add_argument_group, _OPTION_SECTIONS)
        for key, field in command.fields().items():
            section = usual if key in _USUAL_OPTIONS else reading if key in UnitOptions.model_fields else other
            _add_option(needed if field.is_required() else section, key, field, key == command.first)
        other.add_argument("-h", "--help", action="help", help="show this help")
        other.add_argument("--json", action="store_true", help="print the result as one JSON object (default: off)")
    return parser


def _add_option(parser: argparse._ActionsContainer, key: str, field: FieldInfo, positional: bool) -> None:
    """Values stay strings here: the options' own types check them, as they do for specs and Python."""
    settings: dict[str, Any] = {"help": flag_help(field, positional).replace("%", "%%")}
    if is_switch(field):
        settings["action"] = argparse.BooleanOptionalAction if field.default is None else "store_true"
    else:
        settings["metavar"] = placeholder(key, field)
    if is_list(field):
        settings |= {"nargs": "+" if field.is_required() else "*"} if positional else {"action": "append"}
    if positional:
        parser.add_argument(key, **settings)
    else:
        parser.add_argument(flag(key), dest=key, required=field.is_required(), **settings)


def main(argv: list[str] | None = None) -> int:
    if argv is None and sys.argv[1:2] and getattr(COMMANDS.get(sys.argv[1]), "trains", False):
        restart_with_cpu_allocator()
    argv = sys.argv[1:] if argv is None else argv
    silence_telemetry()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show "ε" must not turn finished, paid-for work into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        values = vars(_parser().parse_args([word for word in argv if word != "--json"]))
        command = values.pop("command")
        # A mistake in the flags need not wait for any import.
        command.options.parse(**values)
        result = command(values)
    except PrivRayError as error:
        return _fail(str(error), error.exit_code, argv, one_line=not isinstance(error, ChoiceError))
    except OSError as error:
        from privray.workflows.system_errors import one_line

        return _fail(one_line(error), 1, argv)
    except _store_errors() as error:
        return _fail(f"the object store failed: {first_line(error)}", 1, argv)
    except KeyboardInterrupt:
        return _fail("interrupted", 1, argv)
    shown = json.dumps(result) if "--json" in argv else printing.describe(result.get("command", command.name), result)
    print(shown, flush=True)
    if result.get("in_this_process"):
        from privray.serving.deploying import wait_until_stopped

        wait_until_stopped()
    return 0 if result.get("ok", True) else 1


def _store_errors() -> type[Exception]:
    from botocore.exceptions import BotoCoreError

    return BotoCoreError


def _fail(message: str, exit_code: int, argv: list[str], *, one_line: bool = True) -> int:
    print(f"privray: error: {harmless(message, one_line)}", file=sys.stderr)
    if "--json" in argv:
        print(json.dumps({"error": message, "exit_code": exit_code}))
    return exit_code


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
