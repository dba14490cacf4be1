"""Find the prompt and the responses, whichever way a data set lays out a conversation.

Each function here gives the same prompt when its two responses change places. Otherwise the text
of a release would show the vote.
"""

from os.path import commonprefix
from typing import Any

from privray.data.cells import Row, numpy_list, text
from privray.data.messages import MEDIA, from_printed_list, is_given, is_printed_list, messages, tool_schemas
from privray.data.pairs import (
    DIFFERENT_HISTORIES,
    EMPTY_PROMPT,
    EQUAL_RESPONSES,
    MISSING_RESPONSE,
    NOT_A_REPLY,
    NOT_TEXT,
    ONE_SIDED_CALL,
    Outcome,
    Reading,
    SkipRow,
    Vote,
    compare,
    thumb,
)
from privray.data.turns import CALLS, MARK, TOOLS, Conversation, Rich, as_chat, pack_chat, spoken

_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
# Columns that go with the prompt, whatever the shape.
CONTEXT = ("system", "history", "tools", *MEDIA)
_has_no_context = frozenset(CONTEXT).isdisjoint
ONE_SIDED = "reasoning was left out, as the layout lets only one of the two responses carry it"
UNUSED_SYSTEM = "the column 'system' was not used, as the conversation has another system message"
UNUSED_HISTORY = "the column 'history' was not used, as it is no list of turns, or the prompt has earlier turns itself"


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and _ASSISTANT in value and value.lstrip().startswith("Human:")


def _is_plain_text(prompt: Any, a: Any, b: Any) -> bool:
    """A quick test for the commonest row, which needs none of the others: no list, transcript or mark."""
    if not type(prompt) is type(a) is type(b) is str or prompt[:1] == "[" or a[:1] == "[":
        return False
    return MARK not in (whole := prompt + a + b) and _ASSISTANT not in whole


def from_values(prompt: Any, a: Any, b: Any, vote: Vote, row: Row, reading: Reading) -> Outcome:
    """A comparison from a prompt and two responses, each a string or messages. `prompt` may be None.

    The `CONTEXT` columns of `row` are read too.
    """
    if a is None or b is None:
        return MISSING_RESPONSE
    if _is_plain_text(prompt, a, b) and _has_no_context(row):
        return compare((("user", prompt),), a, b, vote, plain=True)
    if is_printed_list(prompt) and reading.is_current():
        prompt = from_printed_list(prompt)
    are_lists = (isinstance(a, list) or is_printed_list(a)) and (isinstance(b, list) or is_printed_list(b))
    if are_lists and str in (type(a), type(b)) and reading.is_current():
        a, b = from_printed_list(a), from_printed_list(b)
    if isinstance(a, list | dict) or isinstance(b, list | dict):
        history, a, b = _from_messages(prompt, a, b, reading)
    else:
        a, b = text(a, "response"), text(b, "response")
        if is_transcript(a) and is_transcript(b):
            history, a, b = _from_transcripts(a, b, reading)
        elif is_transcript(prompt) and prompt.rstrip().endswith(_ASSISTANT):
            history, a, b = prompt_turns(prompt, "prompt"), _said(a), _said(b)
        elif isinstance(prompt, list | dict):
            history = messages(prompt, "prompt", reading)
        else:
            if prompt is None:
                reading.is_prompt_implicit = True
                prompt, a, b = _from_shared_start(a, b)
            history = (("user", text(prompt, "prompt")),)
            whole = history if _has_no_context(row) else in_context(history, (a, b), row, reading)
            return compare(whole, a, b, vote, plain=len(whole) == 1 and not row.get("system"))
    return compare(in_context(_without_response(history, (a, b)), (a, b), row, reading), a, b, vote)


def from_completion(prompt: Any, completion: Any, vote: Vote, row: Row, reading: Reading) -> Outcome:
    """A thumb. Of a whole conversation, what follows the user's last turn is rated."""
    if completion is None:
        return MISSING_RESPONSE
    is_text = isinstance(prompt, str) and isinstance(completion, str) and prompt[:1] != "[" != completion[:1]
    if is_text and _has_no_context(row) and not is_transcript(prompt):
        return thumb((("user", text(prompt, "prompt")),), text(completion, "completion"), vote, plain=True)
    prompt, completion = from_printed_list(prompt), from_printed_list(completion)
    turns = _response_turns(completion, reading)
    if not turns:
        return MISSING_RESPONSE
    asked = [] if turns[0][0] == "assistant" else [n + 1 for n, (role, _) in enumerate(turns) if role == "user"]
    cut = max(asked, default=0)
    if turns[-1][0] != "assistant" or turns[cut][0] != "assistant":
        return NOT_A_REPLY
    response = pack_chat(as_chat(turns[cut:]))
    if is_transcript(prompt) and not cut:
        history = prompt_turns(prompt, "prompt")
    else:
        history = _history(prompt, turns[:cut], (turns,), reading)
    history = in_context(_without_response(history, (response,)), (response,), row, reading)
    is_plain = len(history) == 1 and not isinstance(prompt, list | dict) and not isinstance(completion, list | dict)
    return thumb(history, response, vote, plain=is_plain)


def from_conversation(turns: Conversation, row: Row, reading: Reading) -> Outcome:
    """Read a conversation with no vote. Every assistant turn after the first question is there to be learnt."""
    roles = [role for role, _ in turns]
    asked = roles.index("user") if "user" in roles else len(roles)
    replies = [number for number in range(asked, len(roles)) if roles[number] == "assistant"]
    if not replies:
        return MISSING_RESPONSE
    response = pack_chat(as_chat(turns[replies[0] : replies[-1] + 1]))
    return thumb(in_context(turns[: replies[0]], (response,), row, reading), response, Vote.UP)


def prompt_turns(value: Any, column: str) -> Conversation:
    """A prompt that stands alone: messages, an HH transcript or plain text."""
    if isinstance(value, list | dict):
        return messages(value, column)
    if is_transcript(value):
        return _turns(_marked(text(value, column)).rstrip().removesuffix(_ASSISTANT))
    return (("user", text(value, column)),)


def with_system(history: Conversation, system: Any) -> Conversation:
    """A `system` column starts the conversation, unless that has a system message already."""
    content = text(system, "system")
    if not content.strip() or (history and history[0][0] == "system"):
        return history
    return (("system", content), *history)


def in_context(prompt: Conversation, responses: tuple[str, ...], row: Row, reading: Reading) -> Conversation:
    """The prompt, after the row's tools, system text and history."""
    if _has_no_context(row):
        return prompt
    if any(is_given(row.get(column)) for column in MEDIA) and reading.is_current():
        raise SkipRow(NOT_TEXT)
    if is_given(row.get("history")) and reading.is_current():
        prompt = _after_history(prompt, responses, numpy_list(row["history"]), reading)
    prompt = with_system(prompt, row.get("system"))
    if (system := text(row.get("system"), "system").strip()) and prompt[0][1].strip() != system:
        reading.notices.add(UNUSED_SYSTEM)
    if is_given(row.get("tools")) and reading.is_current():
        prompt = ((TOOLS, tool_schemas(row["tools"])), *prompt)
    return prompt


def _after_history(prompt: Conversation, responses: tuple[str, ...], history: Any, reading: Reading) -> Conversation:
    earlier: Conversation = ()
    if isinstance(history, list) and all(isinstance(one, list) and len(one) == 2 for one in history):
        earlier = tuple(
            (role, text(said, "history"))
            for one in history
            for role, said in zip(("user", "assistant"), one, strict=True)
        )
    elif isinstance(history, list) and all(isinstance(one, dict) and {"role", "from"} & set(one) for one in history):
        earlier = messages(history, "history", reading)
    if not earlier or [role for role, _ in prompt] not in (["user"], ["system", "user"]):
        reading.notices.add(UNUSED_HISTORY)
        return prompt
    # A log may have the rated exchange in its history as well.
    if (before := _without_response(earlier, responses))[-1:] == prompt[-1:]:
        earlier = before[:-1]
    return (*prompt[:-1], *earlier, prompt[-1])


def _without_response(history: Conversation, responses: tuple[str, ...]) -> Conversation:
    """Take either response off the end of the prompt, where some layouts keep the winner."""
    if not history or history[-1][0] != "assistant":
        return history
    said = [spoken(content).strip() for _, content in history]
    endings = ([spoken(pack_chat([one])).strip() for one in as_chat((("assistant", r),))] for r in responses)
    return history[: len(history) - max(len(end) if said[-len(end) :] == end else 0 for end in endings)]


def _response_turns(side: Any, reading: Reading) -> Conversation:
    if isinstance(side, list | dict):
        return messages(side, "response", reading)
    return (("assistant", text(side, "response")),)


def _from_messages(prompt: Any, a: Any, b: Any, reading: Reading) -> tuple[Conversation, str, str]:
    sides = _response_turns(a, reading), _response_turns(b, reading)
    shared, *responses = diverging(*sides, reading)
    if isinstance(a, list | dict) != isinstance(b, list | dict):
        responses = [_as_text_alone(response, reading) for response in responses]
    return _history(prompt, shared, sides, reading), responses[0], responses[1]


def _as_text_alone(response: str, reading: Reading) -> str:
    """Beside a bare string, anything more than text would mark which column a response came from."""
    if not isinstance(response, Rich):
        return response
    said, *more = response.chat
    if more or CALLS in said:
        raise SkipRow(ONE_SIDED_CALL)
    reading.notices.add(ONE_SIDED)
    return said["content"]


def diverging(a: Conversation, b: Conversation, reading: Reading) -> tuple[Conversation, str, str]:
    """The turns that two conversations start with, and the rest of each, which begins with the assistant."""
    if not a or not b:
        raise SkipRow(MISSING_RESPONSE)
    if a[-1][0] != "assistant" or b[-1][0] != "assistant":
        raise SkipRow(NOT_A_REPLY)
    if a[:-1] == b[:-1]:
        return a[:-1], a[-1][1], b[-1][1]
    shared = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)) - 1)
    cut = next((n for n in range(shared, -1, -1) if a[n][0] == b[n][0] == "assistant"), None)
    if not reading.is_current() or cut is None:
        raise SkipRow(DIFFERENT_HISTORIES)
    return a[:cut], pack_chat(as_chat(a[cut:])), pack_chat(as_chat(b[cut:]))


def _history(prompt: Any, shared: Conversation, sides: tuple[Conversation, ...], reading: Reading) -> Conversation:
    if not isinstance(prompt, list | dict):
        return shared or (("user", text(prompt, "prompt")),)
    given = messages(prompt, "prompt", reading)
    # Whole conversations repeat the prompt, at times without its system message.
    asked = tuple(turn for turn in given if turn[0] != "system")
    if shared and (given in sides or asked in sides) and reading.is_current():
        return given[: len(given) - len(given if given in sides else asked)] + shared
    if shared[: len(asked)] == asked:
        shared = shared[len(asked) :]
    return shared if shared[: len(given)] == given else given + shared


def _from_transcripts(a: str, b: str, reading: Reading) -> tuple[Conversation, str, str]:
    """Cut at the reply to the last human turn that both share.

    A later marker is a response's own text, unless both go on to another exchange.
    """
    a, b = _marked(a), _marked(b)
    shared = commonprefix([a, b])  # noqa: RUF071
    last_reply = shared.rfind(_ASSISTANT)
    if last_reply < 0:
        raise SkipRow(DIFFERENT_HISTORIES)
    cut = shared.find(_ASSISTANT, shared.rfind(_HUMAN, 0, last_reply))
    rests = a[cut + len(_ASSISTANT) :], b[cut + len(_ASSISTANT) :]
    if all(_ASSISTANT in rest.partition(_HUMAN)[2] for rest in rests):
        if not reading.is_current():
            raise SkipRow(DIFFERENT_HISTORIES)
        return diverging(_turns(a), _turns(b), reading)
    return _turns(shared[:cut]), _said(rests[0]), _said(rests[1])


def _marked(transcript: str) -> str:
    return "\n\n" + transcript.lstrip()


def _said(turn: str) -> str:
    return turn.removeprefix(" ")


def _turns(transcript: str) -> Conversation:
    """Speakers alternate, so a marker out of turn is part of what the speaker said."""
    turns = []
    start, (role, ending), waiting = len(_HUMAN), ("user", _ASSISTANT), ("assistant", _HUMAN)
    while (end := transcript.find(ending, start)) >= 0:
        turns.append((role, _said(transcript[start:end])))
        start = end + len(ending)
        (role, ending), waiting = waiting, (role, ending)
    return (*turns, (role, _said(transcript[start:])))


def _from_shared_start(a: str, b: str) -> tuple[str, str, str]:
    """TRL's implicit prompt: the whole words that both strings start with."""
    if a.strip() == b.strip():
        raise SkipRow(EQUAL_RESPONSES)
    shared = commonprefix([a, b])  # noqa: RUF071
    if a[len(shared) :][:1].strip() or b[len(shared) :][:1].strip():
        shared = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
    if not shared.strip():
        raise SkipRow(EMPTY_PROMPT)
    return shared, a[len(shared) :], b[len(shared) :]
