"""Let the Python API take a Ray or a Hugging Face data set, or a list of rows, in place of files."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import signature
from typing import Any

from privray.runtime.errors import InputError
from privray.runtime.home import scratch

SPOOLED = "data-set.jsonl"
_NAMES = ("data", "target", "held_out")


def taking_datasets(workflow: Callable[..., Any]) -> Callable[..., Any]:
    """The rows wait in the owner's scratch folder, and are read as any file is."""
    first = next(iter(signature(workflow).parameters), None)

    @wraps(workflow)
    def call(*arguments: Any, **options: Any) -> Any:
        with ExitStack() as held:

            def as_location(value: Any) -> Any:
                if (rows := _rows(value)) is None:
                    return value
                with (file := held.enter_context(scratch()) / SPOOLED).open("wb") as writing:
                    for row in rows:
                        writing.write(json.dumps(row, default=_plain).encode() + b"\n")
                return str(file)

            given = [as_location(value) if first in _NAMES else value for value in arguments]
            return workflow(*given, **{n: as_location(v) if n in _NAMES else v for n, v in options.items()})

    return call


def _rows(value: Any) -> Any:
    if type(value).__name__.endswith("DatasetDict"):
        raise InputError('give one split of the data set, such as dataset["train"]')
    if type(value).__module__.startswith("ray.data"):
        return value.iter_rows()
    if type(value).__module__.startswith("datasets."):
        return value.with_format(None)
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value) if hasattr(value, "keys") else str(value)
