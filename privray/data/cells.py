"""Read single values as people really write them: names in any case, numbers as text, JSON in a cell."""

import ast
import json
import math
import re
from functools import lru_cache
from typing import Any

from privray.data.pairs import RowError
from privray.data.turns import MARK

Row = dict[str, Any]
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|(?<=\})\s+(?=\{)""")

# What spreadsheets, R, pandas and databases write for a missing value. Case matters: Nan and Na are names.
PLACEHOLDERS = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!"}
    | {"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "None", "NULL", "null", "\\N"}
)
# Python's parser takes about a kilobyte for each item of a list that it reads back.
MAX_PRINTED_ITEMS = 100_000
_NO_RATING = {"", "unrated", "not rated", *map(str.casefold, PLACEHOLDERS)}


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """`Response A`, `response-a` and `response_a` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_unrated(value: Any) -> bool:
    """Say whether a cell is blank, or has one of the marks that people and spreadsheets put for no value."""
    return is_blank(value) or (isinstance(value, str) and value.strip(" \t-–—−?").casefold() in _NO_RATING)


def structured(value: Any) -> Any:
    """A list or an object, even one that a spreadsheet holds as JSON or as Python's repr."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval) if value.count(",") <= MAX_PRINTED_ITEMS else (json.loads,):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def numpy_list(value: Any) -> Any:
    """Parse a cell as `structured` does, or as a list with no commas, which `datasets` writes to CSV."""
    if isinstance(value := structured(value), str) and value.startswith("[{"):
        return structured(_STRING_OR_GAP.sub(lambda found: found[1] or ", ", value))
    return value


def field(container: Any, name: str) -> Any:
    """A nested object's field, in any letter case, or None."""
    if not isinstance(container, dict):
        return None
    if name in container:
        return container[name]
    return next((value for key, value in container.items() if normal_name(str(key)) == name), None)


def at_path(row: Row, path: str) -> Any:
    """The value at `answers.0.text`. A column whose own name has the dots wins."""
    if path in row:
        return row[path]
    root, *steps = path.split(".")
    if root not in row:
        raise RowError(f"there is no column {root!r}")
    value = row[root]
    for step in steps:
        value = structured(value)
        if isinstance(value, list) and re.fullmatch(r"-?\d+", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        elif isinstance(value, dict):
            value = field(value, step)
        elif not is_blank(value):
            raise RowError(f"the path {path!r} cannot be followed, because {step!r} is not inside a list or an object")
    return value


def text(value: Any, column: str) -> str:
    """A cell as text. A blank is empty, and a bare number is the text that it was typed as."""
    if isinstance(value, str):
        return value.replace(MARK, "\ufffd")
    if is_blank(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise RowError(f"{column!r} should be text, but holds a {type(value).__name__}")


def items(value: Any, column: str) -> list[Any]:
    value = numpy_list(value)
    if is_blank(value):
        return []
    if not isinstance(value, list):
        raise RowError(f"{column!r} should be a list")
    return value


def number(value: Any, column: str) -> float | None:
    """A score, or None for a blank one. `7,5` is 7.5; `1,234` could be two things, so it is refused."""
    if is_unrated(value):
        return None
    if isinstance(value, str):
        value = value.strip().replace("−", "-")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", value):
            raise RowError(f"{column!r} has a comma that may mark decimals or thousands; use a point")
        value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError):
        raise RowError(f"{column!r} should be a number") from None


def label(value: Any) -> str:
    """One spelling for a vote label or a person's id: 1, 1.0 and " 1 " are the same, as are A and a."""
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", str(value).strip().casefold())


def written_id(name: str) -> str:
    """A `label` for a file that will be read again, where a person called Nan must not pass for a missing value."""
    return name.capitalize() if name in PLACEHOLDERS else name
