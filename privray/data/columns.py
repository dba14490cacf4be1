"""`--columns`: a shape that the user spells out."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from privray.data.cells import Row, at_path, normal_name, number, text
from privray.data.conversations import CONTEXT, from_completion, from_values
from privray.data.pairs import NO_VOTE, Outcome, Reading, Vote, vote_by_score
from privray.data.shapes import Shape
from privray.data.votes import read_thumb, read_vote
from privray.runtime.errors import InputError

_PAIR_ROLES = ("chosen", "rejected", "a", "b", "vote", "score_a", "score_b")
_THUMB_ROLES = ("completion", "label")
_ROLES = ("prompt", "system", "history", "tools", *_PAIR_ROLES, *_THUMB_ROLES)
# `prompt=none` says that the responses hold the prompt.
NO_PROMPT = ["none"]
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
    if set(_THUMB_ROLES) & set(paths) and set(_PAIR_ROLES) & set(paths):
        raise InputError("--columns takes completion and label for thumbs, or else the roles of a pair")
    if len(scored) == 1 or (scored and "vote" in paths):
        raise InputError("--columns takes either vote, or both score_a and score_b")
    return paths


def mapped_shape(given: Paths, columns: Collection[str], *, has_late_prompts: bool = False) -> Shape:
    """The shape that `--columns` describes. A role left out keeps its usual column name.

    With `has_late_prompts`, there is a column `prompt`, though the first row lacks it.
    """
    roles = _roles(given, columns)
    roles += [role for role in ("prompt", "system") if role in columns]
    paths = {role: [_USUAL_NAMES.get(role, role)] for role in roles} | given
    if paths.get("prompt") == NO_PROMPT:
        del paths["prompt"]
    if "completion" in paths and "label" not in given and "label" not in columns:
        del paths["label"]
    elif paths[roles[0]] == paths[roles[1]]:
        raise InputError(f"--columns names the same column for both {'roles' if 'label' in paths else 'responses'}")
    needs = tuple((path.split(".")[0], path) for parts in paths.values() for path in parts)
    taken = {name for names in needs for name in names}
    context = tuple(name for name in CONTEXT if name not in {*taken, *paths, "system"})
    read = partial(_read, paths, context, has_late_prompts)
    votes = tuple(paths[role][0].split(".")[0] for role in ("label", "vote", "score_a", "score_b") if role in paths)
    optional, is_thumbs = (*context, *taken, *(["prompt"] if has_late_prompts else [])), "completion" in paths
    return Shape(
        "columns", needs, read, optional, is_thumbs, has_votes=bool(votes) or not is_thumbs, vote_columns=votes
    )


def _roles(given: Paths, columns: Collection[str]) -> list[str]:
    is_unpaired = "completion" in columns and not {*_PAIR_ROLES, "response_a"} & {*given, *columns}
    if is_unpaired or set(_THUMB_ROLES) & set(given):
        return list(_THUMB_ROLES)
    if {"a", "b", "vote", "score_a"} & set(given) or (
        not {"chosen", "rejected"} & {*given, *columns} and "response_a" in columns
    ):
        return ["a", "b", *([] if "score_a" in given else ["vote"])]
    return ["chosen", "rejected"]


def _read(
    paths: Paths, context: tuple[str, ...], has_late_prompts: bool, row: Row, reading: Reading
) -> Iterable[Outcome]:
    cells: dict[str, Any] = {role: at_path(row, parts[0]) for role, parts in paths.items()}
    cells.update((name, row[name]) for name in context if name in row)
    prompt = cells.get("prompt")
    if "prompt" in paths and (prompt is None or len(paths["prompt"]) > 1):
        parts = [text(at_path(row, path), path) for path in paths["prompt"]]
        prompt = "\n\n".join(part for part in parts if part.strip())
    elif has_late_prompts and reading.is_current():
        prompt = "" if row.get("prompt") is None else row["prompt"]
    if "completion" in paths:
        vote = read_thumb(cells["label"], paths["label"][0], reading) if "label" in paths else Vote.UP
        return [from_completion(prompt, cells["completion"], vote, cells, reading)]
    if "chosen" in paths:
        return [from_values(prompt, cells["chosen"], cells["rejected"], Vote.FIRST, cells, reading)]
    if "vote" in paths:
        vote = read_vote(cells["vote"], paths["vote"][0], reading.vote_values)
    else:
        score_a, score_b = (number(cells[role], paths[role][0]) for role in ("score_a", "score_b"))
        if score_a is None or score_b is None:
            return [NO_VOTE]
        vote = vote_by_score(score_a, score_b)
    return [from_values(prompt, cells["a"], cells["b"], vote, cells, reading)]
