"""Build each command's Python function, with its signature and its docstring, from the command's options."""

import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, reduce
from inspect import Parameter, Signature
from operator import or_
from types import ModuleType, UnionType
from typing import Annotated, Any, Protocol, Union, get_args, get_origin, is_typeddict

from pydantic.fields import FieldInfo

from privray.api.commands import COMMANDS, GROUPS
from privray.api.keywords import naming_keywords
from privray.runtime.errors import InputError
from privray.workflows.commands import DATA_OPTIONS, Command
from privray.workflows.options import AlsoTakes, SpendingOptions, help_text, sentence

# By its name: a keyword's type, and its description.
KEYWORDS: dict[str, tuple[Any, str]] = {
    "processing_class": (
        Any,
        "the tokenizer of a `model` that is in memory (default: the one that is stored where the model came from)",
    ),
    "callbacks": (
        Sequence[Any] | None,
        "transformers' TrainerCallbacks, or functions of one step's metrics. They hear only what the method may "
        "publish, under dp-sgd only once training has ended, and cannot steer the run (default: none)",
    ),
}


@contextmanager
def translated(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The same call in the command's own options. The callbacks listen until the block ends."""
    from privray.training.sinks import listening

    values = dict(values)
    tokenizer, callbacks = values.pop("processing_class", None), values.pop("callbacks", None)
    with listening(callbacks or ()):
        if hasattr(values.get("model"), "state_dict"):
            from privray.api.loaded_models import as_options

            values |= as_options(values["model"], tokenizer, values)
        elif tokenizer is not None:
            raise InputError("processing_class goes with a model in memory; to change a template, give chat_template")
        yield values


class LoadedModel(Protocol):
    def state_dict(self) -> Any: ...


class RayDataset(Protocol):
    def iter_rows(self) -> Any: ...


class HuggingFaceDataset(Protocol):
    def with_format(self, type: None, /) -> Any: ...


class Table(Protocol):
    """A table of pandas, Polars or pyarrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Dataset = RayDataset | HuggingFaceDataset | Table


_Place = str | os.PathLike[str]


@cache
def public(name: str) -> Any:
    """A command's function, or for a group a module of its commands' functions."""
    if name in COMMANDS:
        return _function(COMMANDS[name])
    members = {command.split()[1]: public(command) for command in COMMANDS if command.startswith(f"{name} ")}
    group = ModuleType(f"privray.{name}", sentence(GROUPS[name]))
    vars(group).update(members, __all__=sorted(members))
    return group


def _function(command: Command) -> Callable[..., Any]:
    parameters = [_parameter(name, field, name == command.first) for name, field in command.fields().items()]
    if command.trains:
        parameters = [_or_loaded(p) if p.name == "model" else p for p in parameters] + [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, (kind, _) in KEYWORDS.items()
        ]
    # Python checks only the positional argument. The options class checks the rest, so a mistake is an InputError.
    leading = [p for p in parameters if p.name == command.first]
    loose = Signature([*leading, Parameter("options", Parameter.VAR_KEYWORD)])

    def function(*arguments: Any, **options: Any) -> Any:
        given = loose.bind(*arguments, **options).arguments
        with (
            naming_keywords(),
            (translated if command.trains else nullcontext)(given.pop("options", {}) | given) as values,
        ):
            return command(values)

    words = command.name.replace("-", "_").split()
    function.__module__, function.__qualname__ = "privray", ".".join(words)
    function.__name__, function.__doc__ = words[-1], _docstring(command)
    function.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": command.result}
    vars(function)["__signature__"] = Signature(parameters, return_annotation=command.result)
    return function


def _or_loaded(parameter: Parameter) -> Parameter:
    return parameter.replace(annotation=parameter.annotation | LoadedModel)


def _parameter(name: str, field: FieldInfo, is_first: bool) -> Parameter:
    kinds = _accepted(field.annotation, field.metadata)
    if name in DATA_OPTIONS and Sequence[_Place] in kinds:
        # One sequence for both, since mypy cannot type a list against two.
        kinds = [_Place, Sequence[_Place | dict[str, Any]], Dataset]
    # None stands for the default.
    annotation = reduce(or_, kinds if field.is_required() else [*kinds, None])
    kind = Parameter.POSITIONAL_OR_KEYWORD if is_first else Parameter.KEYWORD_ONLY
    default = Parameter.empty if field.is_required() else field.get_default()
    return Parameter(name, kind, default=default, annotation=annotation)


def _accepted(kind: Any, metadata: Sequence[Any] = ()) -> list[Any]:
    """The types that a caller may give for a value that is kept as `kind`."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        own = _accepted(parts[0], parts[1:])
    elif origin in (Union, UnionType):
        own = [one for part in parts if part is not type(None) for one in _accepted(part)]
    elif origin is list:
        items = _accepted(parts[0])
        own = [*items, Sequence[reduce(or_, items)]]  # type: ignore[misc]
    elif origin is dict:
        own = [dict[str, Any]]
    else:
        own = [kind]
    return own + [note.kind for note in metadata if isinstance(note, AlsoTakes)]


def _docstring(command: Command) -> str:
    def entry(text: str) -> str:
        return textwrap.fill(text, 108, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)

    options = [entry(f"{name}: {help_text(field)}") for name, field in command.fields().items()]
    options += [entry(f"{name}: {text}") for name, (_, text) in KEYWORDS.items() if command.trains]
    result = f"What `privray {command.name} --json` prints, as a dictionary"
    if is_typeddict(command.result):
        optional = command.result.__optional_keys__
        result += f": {', '.join(key for key in command.result.__annotations__ if key not in optional)}"
        if optional:
            result += f". Where they apply, also: {', '.join(sorted(optional))}"
    errors = ["InputError: an option or a file cannot be used as given."]
    if issubclass(command.options, SpendingOptions):
        errors.append("BudgetError: the ledger refused the charge.")
    errors += ["PrivRayError: anything else went wrong.", "OSError: the system refused, as when a disk is full."]
    parts = [
        sentence(command.purpose),
        textwrap.fill(command.notes, 108),
        "\n".join(["Args:", *options]),
        f"Returns:\n{entry(result + '.')}",
        "\n".join(["Raises:", *map(entry, errors)]),
    ]
    return "\n\n".join(filter(None, parts))
