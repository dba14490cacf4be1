"""Lay a conversation out as text, through the model's chat template.

Templates are written for inference, so the prompt is whatever they make of it. A reply is another matter: some cut its
reasoning, or move the system text once a turn follows. Each reply is therefore laid out after its own prompt.
"""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from privray.data.pairs import REPLY, TEXT
from privray.data.turns import CALLS, REASONING, TOOLS, Chat, as_json, tool_call
from privray.runtime.errors import InputError, first_line

# Some templates write the date. With one date for all training, a resume or a repeat has the very same tokens.
TRAINING_DATE = date(2025, 1, 1)
THINK, END_THINK = "<think>", "</think>"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ASKED: Chat = [{"role": "user", "content": "?"}]
_MOST_TURNS_TRIED = 64
_OTHER_TEMPLATE = "give a --chat-template that has them"


class _RefusedError(InputError):
    """The template's own `reason` may quote the text, so it is shown only where that was made up."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class ChatLayout:
    """`endings` are the tokens that end a reply, and `control` finds any token with a special meaning."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._marker = tokenizer, secrets.token_hex(16)
        controls = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        controls = (controls | set(tokenizer.all_special_tokens)) - {THINK, END_THINK}
        self.control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        exchange = self.render([*_ASKED, {"role": "assistant", "content": self._marker}])
        self._before_reply, reply, self._after_reply = exchange.partition(self._marker)
        if not reply:
            raise InputError("the chat template leaves out the assistant's reply")
        closers = self.control.findall(self._after_reply)
        self._added_ending = "" if closers else tokenizer.eos_token
        self.endings = (tokenizer.eos_token, *closers)
        self.before_question, self.after_question = self.around_question(_ASKED, None)

    def render(self, chat: Chat, tools: str | None = None, *, to_reply: bool = False, day: date = TRAINING_DATE) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                for_templates(chat),
                tools=(tools and json.loads(tools)) or None,
                tokenize=False,
                add_generation_prompt=to_reply,
                chat_template=_dated(self._tokenizer.get_chat_template(tools=tools), day),
            )
        except TemplateSyntaxError as error:
            raise InputError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except (TemplateError, TypeError, ValueError) as error:
            roles = [said["role"] for said in chat]
            if roles[:2] == ["system", "user"]:
                # Some templates have no system role; its text then leads the first user turn.
                merged = {"role": "user", "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}
                return self.render([merged, *chat[2:]], tools, to_reply=to_reply, day=day)
            what = f"the turns {', '.join(roles)}" + (", or their tools" if tools else "")
            raise _RefusedError(f"the model's chat template refuses {what}", first_line(error)) from None

    def around_question(self, prompt: Chat, tools: str | None) -> tuple[str, str]:
        """The prompt's text before its first turn that is not the system's, and after its last turn."""
        first = next((n for n, said in enumerate(prompt) if said["role"] != "system"), 0)
        marked = [{**said, "content": self._marker} if n >= first else said for n, said in enumerate(prompt)]
        pieces = self.render(marked, tools, to_reply=True).split(self._marker)
        return pieces[0], pieces[-1]

    def response(self, prompt: Chat, tools: str | None, opening: str, turns: Chat) -> list[str]:
        """What follows `opening`, the prompt's text: a reply, what is said to the model, its next reply, and so on."""
        pieces: list[str] = []
        replies = [n for n, said in enumerate(turns) if said["role"] == "assistant"]
        for previous, n in zip([None, *replies], replies, strict=False):
            before = [*prompt, *turns[:n]]
            if previous is not None:
                so_far, opening = opening + pieces[-1], self.render(before, tools, to_reply=True)
                if opening.startswith(so_far):
                    pieces.append(opening[len(so_far) :])
                else:
                    pieces[-1:] = self._followed(pieces[-1], before, len(prompt) + previous, tools)
            pieces.append(
                self._reply(before, tools, opening, turns[n]) + (self._added_ending if n == replies[-1] else "")
            )
        return pieces

    def _followed(self, text: str, chat: Chat, reply: int, tools: str | None) -> list[str]:
        """Give a reply's `text`, and what comes between it and the next reply."""
        marked = [*chat[:reply], {"role": "assistant", "content": self._marker}, *chat[reply + 1 :]]
        after = self.render(marked, tools, to_reply=True).rpartition(self._marker)[2]
        # Where only space follows a reply, it keeps the last one's ending, so that the model learns to stop.
        if after.startswith(self._after_reply) or after[:1].isspace():
            return [text, after.removeprefix(self._after_reply)]
        # Some templates close the last reply with one token, and an earlier one with another.
        return [text.removesuffix(self._after_reply), after]

    def _reply(self, before: Chat, tools: str | None, opening: str, said: dict[str, Any]) -> str:
        thought, answer = _thought_and_answer(said)
        inline = {**said, "content": f"{THINK}\n{thought}\n{END_THINK}\n\n{answer}", REASONING: None}
        is_thinking = opening.rstrip().endswith(THINK)
        if is_thinking and not thought and answer.startswith(THINK) and CALLS not in said:
            # The model was cut off inside the thought that its prompt opened.
            return answer.removeprefix(THINK).lstrip() + self._after_reply
        for context, start in ((before, opening), (_ASKED, None)):
            given = tools if start else None
            start = start or self.render(context, to_reply=True)
            for turn in (said, inline) if said.get(REASONING) else (said,):
                whole = self.render([*context, turn], given)
                reply = whole[len(start) :]
                has_all = thought in reply and answer in reply and not (is_thinking and reply.startswith(THINK))
                if whole.startswith(start) and has_all:
                    return reply
        whole = self.render([*_ASKED, {**said, "content": answer, REASONING: None}])
        reply = whole[len(commonprefix([whole, self._before_reply])) :]  # noqa: RUF071
        reply = reply if answer in reply else answer + (reply if CALLS in said else self._after_reply)
        if thought or is_thinking:
            return ("" if is_thinking else f"{THINK}\n") + f"{thought}\n{END_THINK}\n\n{reply}"
        return reply

    def require(self, layout: Sequence[str]) -> None:
        """Refuse a layout (see `Comparison.layouts`) that the template rejects, or of which it loses a part."""
        names = list(layout) if REPLY in layout else [*layout, REPLY, "assistant"]
        tools, expected = None, {}
        if names[0] == TOOLS:
            schema = {"name": "probe_tool", "description": "?", "parameters": {"type": "object", "properties": {}}}
            tools, names = as_json([{"type": "function", "function": schema}]), names[1:]
            expected["probe_tool"] = "the tools"
        cut, chat = names.index(REPLY), []
        # Each reply is laid out after all that comes before it, so a very long response is tried by its start.
        while len(names) > cut + _MOST_TURNS_TRIED or not names[-1].startswith("assistant"):
            names.pop()
        for n, (role, *parts) in enumerate(name.split("+") for name in names if name != REPLY):
            calls = {f"probe_{n}_{k}_": "tool calls" for k in range(parts.count(CALLS))}
            said: dict[str, Any] = {"role": role, "content": "" if calls and TEXT not in parts else f"probe_{n}_text"}
            said |= {REASONING: "?"} if REASONING in parts else {}
            said |= {CALLS: [tool_call(name, {}) for name in calls]} if calls else {}
            expected |= calls | ({said["content"]: "the tools' results"} if role == "tool" else {})
            chat.append(said)
        try:
            opening = self.render(chat[:cut], tools, to_reply=True)
            text = opening + "".join(self.response(chat[:cut], tools, opening, chat[cut:]))
        except _RefusedError as error:
            raise InputError(f"{error}: {error.reason}") from None
        if lost := next((what for probe, what in expected.items() if probe not in text), None):
            raise InputError(f"the model's chat template leaves out {lost} that the data has; {_OTHER_TEMPLATE}")


@lru_cache(maxsize=16)
def _dated(template: str, day: date) -> str:
    """transformers gives a template no callable from outside, so the date is written into its text."""
    return _NOW.sub(lambda found: found[1] + day.strftime(found[2]) + found[1], template)


def _thought_and_answer(said: dict[str, Any]) -> tuple[str, str]:
    if said.get(REASONING) or END_THINK not in said["content"]:
        return said.get(REASONING) or "", said["content"]
    thought, _, answer = said["content"].partition(END_THINK)
    return thought.removeprefix(THINK).strip(), answer.strip()


def for_templates(chat: Chat) -> Chat:
    """Arguments become objects, and calls and results get the ids and names that some templates ask for."""
    ready: Chat = []
    waiting: Chat = []
    for n, given in enumerate(chat):
        ready.append(said := {key: value for key, value in given.items() if value is not None})
        if REASONING in said:
            said["thinking"] = said[REASONING]
        if CALLS in said:
            functions = (call["function"] for call in said[CALLS])
            said[CALLS] = [
                {
                    "id": f"c{n:05d}{k:03d}",
                    "type": "function",
                    "function": f | {"arguments": json.loads(f["arguments"])},
                }
                for k, f in enumerate(functions)
            ]
            waiting = said[CALLS][::-1]
        elif said["role"] == "tool" and waiting:
            call = waiting.pop()
            said.update(tool_call_id=call["id"], name=call["function"]["name"])
    return ready
