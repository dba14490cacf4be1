"""Labelling and chat apps' exports. Each turns a record into a flat row for each vote, which a shape then reads."""

import html
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from privray.data.cells import Row, field, is_blank, items, label, normal_name, number, structured
from privray.data.pairs import RowError
from privray.data.turns import CALLS, REASONING

_PROMPTS = ("prompt", "question", "instruction", "query", "input", "messages", "chat", "conversation")
_SIDES = (("1", "2"), ("0", "1"), ("a", "b"), ("left", "right"), ("first", "second"), ("chosen", "rejected"))
_OF_A_RESPONSE = r"(?:answer|response|completion|output|text|option|reply|summary|generation|candidate)?"


def named(value: Any) -> Row:
    value = structured(value)
    return {normal_name(str(key)): item for key, item in value.items()} if isinstance(value, dict) else {}


def two_sides(fields: Row) -> tuple[str, str] | None:
    """Such as `answer1` and `answer2`, if there is one such pair. Of three answers, any two may have been shown."""
    found = [
        (name, other)
        for left, right in _SIDES
        for name in fields
        if (parts := re.fullmatch(rf"({_OF_A_RESPONSE}_?){left}(_?{_OF_A_RESPONSE})", name))
        and (other := parts[1] + right + parts[2]) in fields
        and not any(parts[1] + third + parts[2] in fields for third in "3c")
    ]
    return found[0] if len(found) == 1 else None


def with_usual_names(fields: Row, sides: tuple[str, str] | None) -> Row:
    """The fields keep their own names too, for `--columns`. Those of a pair that is decided already do not."""
    flat = {name: value for name, value in fields.items() if name not in ("chosen", "rejected")}
    if asked := next((name for name in _PROMPTS if name in fields), None):
        flat["prompt"] = fields[asked]
    return flat | ({"response_a": fields[sides[0]], "response_b": fields[sides[1]]} if sides else {})


_LABEL_STUDIO_VOTER = "completed_by"


def _is_label_studio(columns: Collection[str]) -> bool:
    """Recognise Label Studio's JSON export of a project with a `Pairwise` tag."""
    return "data" in columns and "annotations" in columns


def _label_studio_votes(task: Row) -> list[Row]:
    """Each person's last word on the task. A model's predictions and people's drafts are not votes."""
    fields, by_person = named(task["data"]), {}
    shown = task | with_usual_names(fields, two_sides(fields)) | {"id": task.get("id")}
    for place, annotation in enumerate(items(task["annotations"], "annotations")):
        person = field(annotation, _LABEL_STUDIO_VOTER)
        person = field(person, "id") if isinstance(person, dict) else person
        if not field(annotation, "was_cancelled"):
            by_person[place if person is None else str(person)] = {
                _LABEL_STUDIO_VOTER: person,
                "winner": _selected(annotation),
            }
    return [shown | vote for vote in by_person.values()]


def _is_label_studio_min(columns: Collection[str]) -> bool:
    """Recognize its JSON-MIN export, which has a flat row for each annotation."""
    return "annotation_id" in columns and "annotator" in columns and two_sides(dict.fromkeys(columns)) is not None


def _label_studio_min_votes(row: Row) -> list[Row]:
    results = (one for value in row.values() if isinstance(found := structured(value), list) for one in found)
    winner = _selected({"result": [{"value": one} for one in results]})
    plain = [value for value in row.values() if isinstance(value, str) and value in ("left", "right")]
    return [with_usual_names(row, two_sides(row)) | {"winner": plain[0] if len(plain) == 1 else winner}]


def _selected(annotation: Any) -> Any:
    # Only the `Pairwise` tag's result has this field.
    values = (field(field(one, "value"), "selected") for one in items(field(annotation, "result"), "result"))
    selected = [value for value in values if value is not None]
    if len(selected) > 1:
        raise RowError("an annotation has several pairwise results; export one question at a time")
    return selected[0] if selected and label(selected[0]) != "none" else None


_ARGILLA_VOTER = "user_id"
_FLAT = ".responses"
_ASKS_FOR_A_VOTE = re.compile("prefer|rank|best|better|winner|choice|chosen|rating|label|thumb|quality|helpful")
_ASKS_FOR_TEXT = re.compile("comment|note|correct|expla|reason|rationale|improve")
_RESPONSES = ("completion", "response", "answer", "output", "generation")


def _is_argilla(columns: Collection[str]) -> bool:
    """Recognise Argilla's records: nested, as `to_json` writes them, or flat, as `to_datasets` and `to_hub` do."""
    return ("fields" in columns and "responses" in columns) or any(name.endswith(_FLAT) for name in columns)


def _argilla_votes(record: Row) -> list[Row]:
    """Give a row for each person who submitted answers. A model's suggestions are not votes."""
    fields = named(record["fields"]) if "fields" in record else record
    by_person: dict[Any, Row] = defaultdict(dict)
    for question, value, person, status in _answers(record):
        if _is_submitted(status):
            by_person[None if person is None else str(person)][question] = value
    # The question is picked by its name alone, never by its answers.
    questions = list(named(record.get("responses"))) or [n.removesuffix(_FLAT) for n in record if n.endswith(_FLAT)]
    possible = [name for name in questions if not _ASKS_FOR_TEXT.search(name)]
    possible = [name for name in possible if _ASKS_FOR_A_VOTE.search(name)] or possible
    sides = two_sides(fields)
    shown = with_usual_names(fields, sides) | {"id": record.get("id"), "metadata": record.get("metadata")}
    if not sides and (said := next((name for name in _RESPONSES if name in fields), None)):
        shown["completion"] = fields[said]
    rows = []
    for person, answers in by_person.items():
        own = {name: _side(answers.get(name), sides) if sides else answers.get(name) for name in questions}
        if len(possible) > 1:
            # Under their own names, two of these could pass for the usual columns.
            own = {f"{name}_answer" if name in ("label", "rating", "winner") else name: v for name, v in own.items()}
        else:
            own["winner" if sides else "label"] = own[possible[0]] if possible else None
        rows.append(
            own | shown | {name: own[name] for name in ("winner", "label") if name in own} | {_ARGILLA_VOTER: person}
        )
    return rows


def _is_submitted(status: Any) -> bool:
    word = "submitted" if is_blank(status) else label(status)
    if word not in ("submitted", "draft", "discarded"):
        raise RowError("a response's status is not submitted, draft or discarded")
    return word == "submitted"


def _answers(record: Row) -> Iterator[tuple[str, Any, Any, Any]]:
    for question, given in named(record.get("responses")).items():
        for one in items(given, "responses"):
            yield question, field(one, "value"), field(one, _ARGILLA_VOTER), field(one, "status")
    for column in (name for name in record if name.endswith(_FLAT)):
        values, people, states = (items(record.get(column + end), "responses") for end in ("", ".users", ".status"))
        if len(people) != len(values) or len(states) not in (0, len(values)):
            raise RowError("a question has not as many users as responses")
        for value, person, status in zip(values, people, states or [None] * len(values), strict=True):
            yield column.removesuffix(_FLAT), value, person, status


def _side(answer: Any, sides: tuple[str, str]) -> Any:
    """A label or a ranking that names the fields, as a, b or tie. Anything else is left for `--vote-values`."""
    if isinstance(answer, list) and len(answer) == 2:
        if all(isinstance(one, dict) for one in answer):
            first, second = (number(field(one, "rank"), "rank") for one in answer)
            if first is None or second is None:
                return None
            return "tie" if first == second else _side(field(answer[second < first], "value"), sides)
        answer = answer[0]
    names = [normal_name(label(name)).replace("_", "") for name in (answer, *sides)]
    return "ab"[names.index(names[0], 1) - 1] if names[0] in names[1:] else answer


_OPEN_WEBUI_VOTER = "user_id"
_CALL = '<details type="tool_calls"'
_THOUGHT = re.compile(
    r'\s*<details type="reasoning"[^>]*>\s*(?:<summary>[^<]*</summary>)?(.*?)</details>\s*', re.DOTALL
)


def _is_open_webui(columns: Collection[str]) -> bool:
    """Recognise Open WebUI's feedback export: a thumb, with a snapshot of the chat as a tree of messages."""
    return "data" in columns and "meta" in columns and ("snapshot" in columns or {"type", "user_id"} <= set(columns))


def _open_webui_votes(feedback: Row) -> list[Row]:
    """The rated message and those that led to it. Later ones, and other branches, would show the thumb."""
    if "snapshot" not in feedback:
        raise RowError("this Open WebUI export holds ratings but no text; export the feedback with its chat snapshots")
    saved = field(structured(feedback["snapshot"]), "chat")
    chat = field(saved, "chat") or saved
    tree, turns = field(field(chat, "history"), "messages"), list[list[Row]]()
    at = field(structured(feedback["meta"]), "message_id")
    while isinstance(tree, dict) and isinstance(at, str):
        if not isinstance(node := tree.get(at), dict):
            turns = []
            break
        if len(turns) >= len(tree):
            raise RowError("the chat has no first message, because its messages' parent links form a circle")
        turns.append(_messages(node))
        at = node.get("parentId")
    rating = field(structured(feedback["data"]), "rating")
    system = field(field(chat, "params"), "system") or field(chat, "system")
    said = {"messages": [one for turn in reversed(turns) for one in turn], "system": system}
    return [feedback | said | {"label": "neutral" if rating in (0, "0") else rating}]


def _messages(node: Row) -> list[Row]:
    """Newer versions leave `content` empty, and list the steps in `output`. Older ones put calls in it, as HTML."""
    said = {"role": node.get("role"), "content": (content := node.get("content")), "images": node.get("files")}
    if is_blank(content) and (steps := items(node.get("output"), "output")):
        return _steps(steps)
    if isinstance(content, str) and _CALL in content:
        # That markup holds a tool's result, which is no part of the model's answer, so the row is skipped.
        return [said | {"content": [{"type": "markup"}]}]
    if isinstance(content, str) and (found := _THOUGHT.match(content)):
        thought = re.sub(r"(?m)^> ?", "", html.unescape(found[1]).strip())
        return [said | {"content": content[found.end() :], REASONING: thought}]
    return [said]


def _steps(steps: list[Any]) -> list[Row]:
    turns: list[Row] = []
    for step in steps:
        kind, parts = field(step, "type"), field(step, "content")
        if kind == "function_call_output":
            result = field(step, "output")
            result = _joined(result) if isinstance(result, list) else result
            turns.append({"role": "tool", "content": result or "", "tool_call_id": field(step, "call_id")})
            continue
        if not turns or turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": [], CALLS: []})
        if kind == "function_call":
            turns[-1][CALLS].append({"id": field(step, "call_id"), "function": step})
        elif kind == "reasoning":
            turns[-1]["content"].append({"type": kind, "text": _joined(parts or field(step, "summary"))})
        else:
            # A step of an unknown kind stands as a part that is not text, so its row is skipped.
            turns[-1]["content"] += items(parts, "output") if kind == "message" else [{"type": "unknown"}]
    return turns


def _joined(parts: Any) -> str:
    return "\n".join(str(field(part, "text") or "") for part in items(parts, "output"))


@dataclass(frozen=True)
class Export:
    """`voter` is the column of a flat row that says who voted."""

    name: str
    fits: Callable[[Collection[str]], bool]
    votes: Callable[[Row], list[Row]]
    voter: str


EXPORTS = (
    Export("label-studio", _is_label_studio, _label_studio_votes, _LABEL_STUDIO_VOTER),
    Export("label-studio-min", _is_label_studio_min, _label_studio_min_votes, "annotator"),
    Export("argilla", _is_argilla, _argilla_votes, _ARGILLA_VOTER),
    Export("open-webui", _is_open_webui, _open_webui_votes, _OPEN_WEBUI_VOTER),
)


def export_of(columns: Collection[str]) -> Export | None:
    return next((export for export in EXPORTS if export.fits(columns)), None)
