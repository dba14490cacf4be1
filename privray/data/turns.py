"""The turns of a conversation, and how one that is more than text is held.

Text is a plain string. Reasoning, tool calls or several turns are a `Rich` string, which spells out all that is kept.
So whatever orders, hashes or stores text covers those too, and cannot show a vote by overlooking them.
"""

import json
from collections.abc import Callable
from typing import Any

Message = tuple[str, str]  # (role, content)
Conversation = tuple[Message, ...]
# Messages as chat templates take them, but with each call's arguments as JSON text.
Chat = list[dict[str, Any]]

# Unicode sets this code point aside for a program's own use. Readers replace it in users' text.
MARK = "\ufdd0"
RICH_START = MARK + "["
# The role of a prompt's first turn, where that holds the tools' schemas as JSON.
TOOLS = "tools"
REASONING, CALLS = "reasoning_content", "tool_calls"


class Rich(str):
    __slots__ = ()

    @property
    def chat(self) -> Chat:
        return json.loads(self[1:])


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def pack_chat(chat: Chat) -> str:
    """Pack a message, or a response's several, into one string. Keys other than these four are left out."""
    kept = [
        {"role": said["role"], "content": said["content"]}
        | {key: said[key] for key in (REASONING, CALLS) if said.get(key)}
        for said in chat
    ]
    return kept[0]["content"] if len(kept) == 1 and len(kept[0]) == 2 else Rich(MARK + as_json(kept))


def restored(stored: str) -> str:
    """Arrow gives every string back plain."""
    return Rich(stored) if stored.startswith(RICH_START) else stored


def as_chat(turns: Conversation) -> Chat:
    return [
        said
        for role, content in turns
        for said in (content.chat if isinstance(content, Rich) else [{"role": role, "content": content}])
    ]


def as_turns(chat: Chat) -> Conversation:
    return tuple((said["role"], pack_chat([said])) for said in chat)


def response_chat(response: str) -> Chat:
    return as_chat((("assistant", response),))


def split_tools(prompt: Conversation) -> tuple[str | None, Conversation]:
    return (prompt[0][1], prompt[1:]) if prompt and prompt[0][0] == TOOLS else (None, prompt)


def tool_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": as_json(arguments)}}


def spoken(content: str) -> str:
    """What a later prompt would quote of this: its first turn, with no reasoning."""
    if not isinstance(content, Rich):
        return content
    said = content.chat[0]
    return said["content"] + (as_json(said[CALLS]) if CALLS in said else "")


def as_text(content: str) -> str:
    """Spell out every turn, thought and call, for a model that has no chat template."""
    if not isinstance(content, Rich):
        return content
    parts = (
        part
        for said in content.chat
        for part in (
            said.get(REASONING),
            said["content"],
            *(f"{call['function']['name']}({call['function']['arguments']})" for call in said.get(CALLS, ())),
        )
    )
    return "\n".join(filter(None, parts))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each string changed, but for its keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def without_null_arguments(content: str) -> str:
    if not isinstance(content, Rich) or "null" not in content:
        return content
    chat = content.chat
    for function in (call["function"] for said in chat for call in said.get(CALLS, ())):
        function["arguments"] = as_json(without_nulls(json.loads(function["arguments"])))
    return pack_chat(chat)


def map_text(content: str, change: Callable[[str], str]) -> str:
    """Change the text, the reasoning and the calls' arguments."""
    if not isinstance(content, Rich):
        return change(content)
    chat = content.chat
    for said in chat:
        said.update({key: change(said[key]) for key in ("content", REASONING) if key in said})
        for function in (call["function"] for call in said.get(CALLS, ())):
            function["arguments"] = as_json(map_strings(json.loads(function["arguments"]), change))
    return pack_chat(chat)
