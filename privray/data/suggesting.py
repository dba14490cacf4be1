"""Guess the `--columns` for a file of no known shape. It shows the file's own names, so it is for the owner alone."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from privray.data.cells import Row, is_unrated, label, normal_name, structured
from privray.data.files.places import is_like_a_name, listing
from privray.data.files.rows import read_rows
from privray.data.files.sources import Shard
from privray.data.reader import holds_prose
from privray.runtime.errors import InputError

_ROWS = 200
# What tells two columns apart when the first holds the winner, and when a vote must say which one does.
_DECIDED = "chosen/rejected accepted/rejected good/bad best/worst better/worse winner/loser positive/negative pos/neg"
_DECIDED += " preferred/dispreferred preferred/rejected win/lose"
_UNDECIDED = "0/1 1/2 a/b left/right first/second"
_ASKS = re.compile("prompt|question|instruction|query|input|context|task|post|article")
_VOTES = re.compile("vote|winner|label|choice|prefer|better|best|select|rating|thumb|star|score|annotat|judg|like")
Columns = dict[str, list[Any]]


def about_columns(file: Shard) -> str | None:
    """List the columns, with the flags to try if there is a guess. Give None where the names may be data."""
    rows: list[Row] = []
    with suppress(InputError):
        rows += (row for _, row in islice(read_rows(file, _may_be_a_header), _ROWS))
    # Keys that no second row repeats, or a header with no prose under it, may be people or prompts.
    if len(rows) < 2 or not rows[0].keys() & rows[1].keys() or not any(map(holds_prose, rows)):
        return None
    flags = suggested_flags(rows)
    return f"its columns are {listing(rows[0])}; " + (f"try {flags}" if flags else "map them with --columns")


def _may_be_a_header(names: list[str]) -> bool:
    return len(given := list(filter(None, names))) > 1 and all(map(is_like_a_name, given))


def suggested_flags(rows: list[Row]) -> str | None:
    columns: Columns = {}
    for path, value in (leaf for row in rows for leaf in _leaves(row, "") if is_like_a_name(leaf[0])):
        columns.setdefault(path, []).extend([] if is_unrated(value) else [value])
    texts = [path for path, own in columns.items() if 2 * sum(map(holds_prose, own)) > len(own)]
    if decided := _two(texts, _DECIDED):
        roles = dict(zip(("chosen", "rejected"), decided, strict=True))
    elif sides := _two(texts, _UNDECIDED):
        roles = dict(zip("ab", sides, strict=True))
    elif len(texts) > 1:
        roles = {"completion": next((path for path in reversed(texts) if not _ASKS.search(path)), texts[-1])}
    else:
        return None
    rest = [path for path in texts if path not in roles.values()]
    if asked := [path for path in rest if _ASKS.search(path)] or rest[:1]:
        roles = {"prompt": "+".join(asked)} | roles
    others = {path: own for path, own in columns.items() if path not in texts and own}
    votes, more = ({}, "") if decided else _votes(others, "label" if "completion" in roles else "vote")
    if "a" in roles and not votes:
        return None
    return "--columns " + shlex.quote(",".join(f"{role}={path}" for role, path in (roles | votes).items())) + more


def _votes(columns: Columns, role: str) -> tuple[dict[str, str], str]:
    """Find the vote's column, and say what only the owner can know of its values."""
    if role == "vote" and (scores := _two([path for path in columns if re.search("score|rating", path)], _UNDECIDED)):
        return {"score_a": scores[0], "score_b": scores[1]}, ""
    values = {path: sorted(set(map(label, own))) for path, own in columns.items()}
    few = [path for path in columns if len(values[path]) <= (3 if role == "vote" else 11)]
    named = [path for path in few if _VOTES.search(path)] or [path for path in few if len(values[path]) > 1]
    if not named:
        return {}, ""
    found = values[named[0]]
    if not all(re.fullmatch(r"-?\d+", value) for value in found):
        return {role: named[0]}, ""
    if role == "vote":
        return {role: named[0]}, f" --vote-values a=?,b=?,tie=?, with what each of {', '.join(found)} means"
    return {role: named[0]}, " --good-from N, with the lowest good rating" if len(found) > 2 else ""


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    value, start = structured(value), path and f"{path}."
    if path.count(".") < 2 and isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, start + normal_name(str(name)))
    elif path.count(".") < 2 and isinstance(value, list) and len(value) == 2 and not _are_messages(value):
        for number, item in enumerate(value):
            yield from _leaves(item, f"{start}{number}")
    elif not isinstance(value, dict | list) or _are_messages(value):
        yield path, value


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and {"role", "from"} & set(turn) for turn in value)


def _two(paths: list[str], opposites: str) -> tuple[str, str] | None:
    """Find two names that differ in one word, as answer_1 and answer_2 do."""
    for left, right in (words.split("/") for words in opposites.split()):
        edge = r"\d" if left.isdigit() else "[a-z]"
        for path in paths:
            if (other := re.sub(rf"(?<!{edge}){left}(?!{edge})", right, path, count=1)) != path and other in paths:
                return path, other
    return None
