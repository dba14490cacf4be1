"""`--columns`: a shape that the user spells out."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from privray.data.cells import Row, at_path, normal_name, number, text
from privray.data.conversations import from_values
from privray.data.pairs import NO_VOTE, Outcome, Vote, vote_by_score
from privray.data.shapes import Shape
from privray.data.votes import VoteValues, read_vote
from privray.runtime.errors import InputError

_ROLES = ("prompt", "system", "chosen", "rejected", "a", "b", "vote", "score_a", "score_b")
_USUAL_NAMES = {"a": "response_a", "b": "response_b", "vote": "winner"}

Paths = dict[str, list[str]]


def normal_path(path: str) -> str:
    return ".".join(step.strip() if step.strip("- ").isdigit() else normal_name(step) for step in path.split("."))


def parse_columns(option: str) -> Paths:
    """`prompt=instruction+input,a=answers.0,b=answers.1,vote=label`, as the paths for each role."""
    paths: Paths = {}
    for entry in option.split(","):
        role, _, path = entry.partition("=")
        role = normal_name(role)
        if role not in _ROLES or role in paths or not path.strip():
            raise InputError(f"--columns takes ROLE=COLUMN, once each for {', '.join(_ROLES)}; not {entry!r}")
        paths[role] = [normal_path(part) for part in (path.split("+") if role == "prompt" else [path])]
    scored = {"score_a", "score_b"} & set(paths)
    if {"chosen", "rejected"} & set(paths) and {"a", "b", "vote", *scored} & set(paths):
        raise InputError("--columns takes chosen and rejected, or else a and b with a vote or scores")
    if len(scored) == 1 or (scored and "vote" in paths):
        raise InputError("--columns takes either vote, or both score_a and score_b")
    return paths


def mapped_shape(given: Paths, columns: Collection[str]) -> Shape:
    """The shape that `--columns` describes. A role left out keeps its usual column name."""
    side_by_side = {"a", "b", "vote", "score_a"} & set(given) or (
        not {"chosen", "rejected"} & {*given, *columns} and "response_a" in columns
    )
    roles = ["a", "b", *([] if "score_a" in given else ["vote"])] if side_by_side else ["chosen", "rejected"]
    roles += [role for role in ("prompt", "system") if role in columns]
    paths = {role: [_USUAL_NAMES.get(role, role)] for role in roles} | given
    sides = [paths[role] for role in (("a", "b") if side_by_side else ("chosen", "rejected"))]
    if sides[0] == sides[1]:
        raise InputError("--columns names the same column for both responses")
    needs = tuple((path.split(".")[0], path) for parts in paths.values() for path in parts)
    return Shape("columns", needs, partial(_read, paths))


def _read(paths: Paths, row: Row, values: VoteValues) -> Iterable[Outcome]:
    cells: dict[str, Any] = {role: at_path(row, parts[0]) for role, parts in paths.items()}
    prompt = cells.get("prompt")
    if "prompt" in paths and (prompt is None or len(paths["prompt"]) > 1):
        parts = [text(at_path(row, path), path) for path in paths["prompt"]]
        prompt = "\n\n".join(part for part in parts if part.strip())
    if "chosen" in paths:
        return [from_values(prompt, cells["chosen"], cells["rejected"], Vote.FIRST, cells.get("system"))]
    if "vote" in paths:
        vote = read_vote(cells["vote"], paths["vote"][0], values)
    else:
        score_a, score_b = (number(cells[role], paths[role][0]) for role in ("score_a", "score_b"))
        if score_a is None or score_b is None:
            return [NO_VOTE]
        vote = vote_by_score(score_a, score_b)
    return [from_values(prompt, cells["a"], cells["b"], vote, cells.get("system"))]
