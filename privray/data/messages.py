"""Read messages, however a data set spells them.

Only the role, the text, the reasoning and each call's name and arguments are kept. Any other key, such as a model's
name, a rating or a call's id, could tell which response won.
"""

import re
from typing import Any

from privray.data.cells import field, is_blank, items, normal_name, numpy_list, structured, text
from privray.data.pairs import BAD_CALL, NOT_TEXT, Reading, RowError, SkipRow
from privray.data.turns import CALLS, REASONING, Chat, Conversation, as_json, as_turns, tool_call, without_nulls

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "tool_response", "tool_result", "ipython"], "tool"),
    **dict.fromkeys(["tool_call", "function_call"], "call"),
}
_CONTENT, _REASONING = ("content", "value", "text"), (REASONING, "reasoning", "thinking")
_KNOWN = {"role", "from", *_CONTENT, *_REASONING, CALLS, "function_call", "tool_call_id"}
MEDIA = ("images", "image", "videos", "video", "audios", "audio", "rejected_images", "attachments")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_WEIGHTS = ("weight", "loss_weight", "loss", "train")
UNWEIGHTED = "a turn is marked to carry no loss, but is scored like any other if it is part of a response"
OTHER_KEYS = "keys inside messages, other than the role, the text, the reasoning and tool calls, were left out"


def messages(value: Any, column: str, reading: Reading | None = None) -> Conversation:
    value, reading = structured(value), reading or Reading()
    chat = [_message(turn, column, reading) for turn in (value if isinstance(value, list) else [value])]
    if all(len(said) == 2 for said in chat):
        return tuple((said["role"], said["content"]) for said in chat)
    return as_turns(_tidied(chat))


def _message(turn: Any, column: str, reading: Reading) -> dict[str, Any]:
    name = field(turn, "role") or field(turn, "from")
    if not isinstance(name, str):
        raise RowError(f"{column!r} should hold text, or messages with a role and a content")
    if (role := _ROLES.get(name.strip().casefold())) is None:
        raise RowError(f"{column!r} has a message whose role is not system, user, assistant or tool")
    content = _first(turn, _CONTENT)
    if role in ("tool", "call") and not reading.is_current():
        raise SkipRow(NOT_TEXT)
    if role == "call":
        return {"role": "assistant", "content": "", CALLS: _calls(content, reading), "joins": True}
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = as_json(content)
    said = _from_parts(content, column, reading) if isinstance(content, list) else {"content": text(content, column)}
    if len(turn) > 2 or content is None:
        said |= _extras(turn, role, column, reading)
    if content is None and len(said) == 1:
        raise SkipRow(NOT_TEXT)
    return said | {"role": role}


def _first(container: Any, names: tuple[str, ...]) -> Any:
    return next((value for name in names if (value := field(container, name)) is not None), None)


def _extras(turn: dict[str, Any], role: str, column: str, reading: Reading) -> dict[str, Any]:
    given = {normal_name(str(key)): value for key, value in turn.items() if is_given(value)}
    extras: dict[str, Any] = {}
    if any(name in given for name in MEDIA) and reading.is_current():
        raise SkipRow(NOT_TEXT)
    if calls := given.get(CALLS) or given.get("function_call"):
        if reading.is_current():
            extras[CALLS] = _calls(calls, reading)
        elif CALLS in given:
            raise SkipRow(NOT_TEXT)
    thought = _first(given, _REASONING)
    if isinstance(thought, str) and role == "assistant" and reading.is_current():
        extras[REASONING] = text(thought, column)
    if role == "tool" and "tool_call_id" in given:
        extras["answers"] = given["tool_call_id"]
    if role == "assistant" and any(field(turn, name) in (0, "0") for name in _WEIGHTS):
        reading.notices.add(UNWEIGHTED)
    if (thought and REASONING not in extras) or not _KNOWN.issuperset(given):
        reading.notices.add(OTHER_KEYS)
    return extras


def is_given(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]", False)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(field(part, "type") in ("text", "image", "image_url") for part in content)


def _from_parts(parts: list[Any], column: str, reading: Reading) -> dict[str, Any]:
    texts, thoughts, calls = list[str](), list[str](), list[dict[str, Any]]()
    for part in parts:
        said, kind = part if isinstance(part, str) else field(part, "text"), field(part, "type")
        is_text = kind in (None, "text", "input_text", "output_text")
        if isinstance(said, str) and (is_text or not reading.is_current()):
            texts.append(said)
        elif not reading.is_current():
            raise SkipRow(NOT_TEXT)
        elif kind in ("tool_use", "tool_call"):
            calls += _calls(field(part, "value") or part, reading)
        elif (is_text or kind in _REASONING) and isinstance(said := _first(part, _CONTENT + _REASONING), str):
            (texts if is_text else thoughts).append(said)
        else:
            raise SkipRow(NOT_TEXT)
    joined = _separated(texts) if len(texts) > 1 and reading.is_current() else "".join(texts)
    extras = {REASONING: text(_separated(thoughts), column), CALLS: calls}
    return {"content": text(joined, column)} | {key: value for key, value in extras.items() if value}


def _separated(texts: list[str]) -> str:
    """Join parts, with a line break wherever two have no space of their own between them."""
    texts = list(filter(None, texts))
    gaps = ("\n" if n and texts[n - 1][-1].strip() and said[0].strip() else "" for n, said in enumerate(texts))
    return "".join(gap + said for gap, said in zip(gaps, texts, strict=True))


def _calls(value: Any, reading: Reading) -> list[dict[str, Any]]:
    value, calls = structured(value), []
    for call in map(structured, value if isinstance(value, list) else [value]):
        function = field(call, "function") or call
        name, given = field(function, "name"), _first(function, ("arguments", "parameters", "input"))
        arguments = {} if is_blank(given) else structured(given)
        # Parquet gives each object the keys of all the others, the other response's among them. It pads no string.
        if reading.first_formats or not isinstance(given, str):
            arguments = without_nulls(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise SkipRow(BAD_CALL)
        calls.append(tool_call(name, arguments) | {"id": field(call, "id")})
    return calls


def _tidied(chat: Chat) -> Chat:
    """Calls join the turn that makes them. Results are put in their calls' order, so that no id is needed."""
    tidy: Chat = []
    for said in chat:
        if said.get("joins") and tidy and tidy[-1]["role"] == "assistant":
            tidy[-1][CALLS] = tidy[-1].get(CALLS, []) + said[CALLS]
        else:
            tidy.append(said)
    for start, said in enumerate(tidy):
        if ids := [call.pop("id") for call in said.get(CALLS, ())]:
            results = tidy[start + 1 : start + 1 + len(ids)]
            if all("answers" in result and result["answers"] in ids for result in results):
                tidy[start + 1 : start + 1 + len(ids)] = sorted(results, key=lambda one: ids.index(one["answers"]))
    return tidy


def tool_schemas(value: Any) -> str:
    """Give the tools as JSON, in the form that chat templates take."""
    tools = [without_nulls(structured(tool)) for tool in items(value, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("'tools' should be a list of JSON schemas")
    return as_json([{"type": "function", "function": tool} if "name" in tool else tool for tool in tools])


def _are_messages(value: Any) -> bool:
    return all(field(turn, "role") or field(turn, "from") for turn in (value if isinstance(value, list) else [value]))


def revive_messages(cell: str) -> Any:
    """A spreadsheet cell that holds a message list, as that list; any other cell as it is."""
    return value if _STARTS_AS_MESSAGES.match(cell) and _are_messages(value := structured(cell)) else cell


def is_printed_list(value: Any) -> bool:
    """Say whether this is text that starts as a list of messages does."""
    if not isinstance(value, str) or value[:1] != "[" or not _STARTS_AS_MESSAGES.match(value):
        return False
    return re.search(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""", value) is not None


def from_printed_list(value: Any) -> Any:
    if not is_printed_list(value):
        return value
    if isinstance(turns := numpy_list(value), list) and _are_messages(turns):
        return turns
    raise RowError(
        "a cell holds messages that Python printed, and they are cut short, too many or in arrays; save it as JSONL"
    )
