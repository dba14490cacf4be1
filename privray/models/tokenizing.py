"""Turn a comparison into tokens, through the model's chat template, treating both responses alike."""

import json
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from datetime import date
from os.path import commonprefix
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from privray.data.pairs import Comparison, Conversation
from privray.data.turns import Chat, as_chat, as_json, map_strings, map_text, response_chat, split_tools
from privray.models.chat import ChatLayout
from privray.models.packing import TokenPair
from privray.models.source import ModelSource
from privray.runtime.errors import InputError, first_line

_PLAIN_ENDING = "{{ '\\n\\nAssistant:' if add_generation_prompt }}"
# For base models. It is saved with the trained model, so that inference sees what training saw.
_PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ '\\n\\n' if not loop.first }}"
    "{{ {'user': 'Human'}.get(message.role, message.role | capitalize) }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' and loop.last }}{% endfor %}" + _PLAIN_ENDING
)


def load_tokenizer(source: ModelSource) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model {source.name!r} has no usable tokenizer: {first_line(error)}") from None
    if tokenizer.eos_token is None or not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model {source.name!r} has no tokenizer with a vocabulary and an end token")
    tokenizer.chat_template = source.chat_template or tokenizer.chat_template
    return with_template(tokenizer)


def with_template(tokenizer: Any) -> Any:
    if tokenizer.chat_template is None:
        adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        tokenizer.chat_template = ("{{ bos_token }}" if adds_start else "") + _PLAIN_TEMPLATE
    return tokenizer


class PairEncoder:
    """Counts, as it goes, the pairs that it cut short and those whose text spelt out a control token."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.truncated = self.with_control_text = 0
        self._layout, self._fence = ChatLayout(tokenizer), secrets.token_hex(16)

    def require_roles(self, role_orders: Iterable[Sequence[str]]) -> None:
        """Try the template on each layout of turns in the data, before anything is spent."""
        for layout in role_orders:
            self._layout.require(layout)

    @property
    def end_tokens(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(list(self._layout.endings))

    @property
    def next_turn(self) -> str | None:
        """What a base model writes when it is done, since it goes on to play the user."""
        return "\n\nHuman:" if str(self.tokenizer.chat_template).endswith(_PLAIN_ENDING) else None

    def prompt_tokens(self, prompt: Conversation) -> list[int]:
        """Tokenize a prompt for inference, and so with today's date."""
        text = self._layout.render(*self._prepared(prompt), to_reply=True, day=date.today())
        self.with_control_text += self._fence in text
        return self._tokenize(text)

    def encode(self, comparison: Comparison) -> TokenPair:
        """A thumb gives one response."""
        prompt, tools = self._prepared(comparison.prompt)
        opening = shown = self._layout.render(prompt, tools, to_reply=True)
        if is_formatted := self._is_formatted(comparison.prompt):
            shown = self._formatted(comparison.prompt[0][1])
        sides = [
            self._layout.response(prompt, tools, opening, self._turns(response)) for response in comparison.responses
        ]
        self.with_control_text += any(self._fence in text for pieces in ([shown], *sides) for text in pieces)
        asked, *whole = map(self._tokenize, [shown, *(shown + pieces[0] for pieces in sides)])
        # The prompt ends where the three first differ. If its last space joins the next word, that
        # token is the response's, and both responses still follow the very same prompt tokens.
        cut = min(len(commonprefix([asked, *whole])), *(len(tokens) - 1 for tokens in whole))  # noqa: RUF071
        if cut < 1:
            raise InputError("the model's chat template puts nothing before the response")
        runs = [[own[cut:], *map(self._tokenize, pieces[1:])] for own, pieces in zip(whole, sides, strict=True)]
        start, longest = asked[:cut], max(sum(map(len, own)) for own in runs)
        if cut + longest > self.max_length:
            # A long prompt is cut first, down to half of `max_length`. Then responses lose their ends.
            self.truncated += 1
            if cut > (room := max(self.max_length - longest, self.max_length // 2)):
                start = self._shortened(start, len(asked) - cut, None if is_formatted else prompt, tools, room)
        responses, scored = zip(*(_joined(own, self.max_length - len(start)) for own in runs), strict=True)
        return TokenPair(np.array(start, np.int32), responses, None if all(map(np.all, scored)) else scored)

    def alike_once_cut(self, sample: Sequence[Comparison], count: int) -> tuple[float, str]:
        """Give the share of a `sample` of `count` pairs whose responses are cut to the same tokens, and a warning."""
        # A cut response has half of `max_length` at least, and a character is at most four tokens.
        start = self.max_length // 10
        close = (one for one in sample if one.first[:start] == one.second[:start] and not one.is_thumb)
        share = sum(np.array_equal(a, b) for a, b in (self.encode(one).responses for one in close)) / len(sample)
        return share, (
            f"{'About ' if len(sample) < count else ''}{round(share * count):,} of {count:,} pairs have two equal "
            f"responses once they are cut to --max-length {self.max_length}, and teach nothing. Give a larger one."
        )

    def _turns(self, response: str) -> Chat:
        """A turn has a token at least, so later ones than these would be cut off."""
        return response_chat(map_text(response, self._as_text))[: self.max_length]

    def _prepared(self, prompt: Conversation) -> tuple[Chat, str | None]:
        tools, turns = split_tools(prompt)
        chat = as_chat(tuple((role, map_text(content, self._as_text)) for role, content in turns))
        return chat, tools and as_json(map_strings(json.loads(tools), self._as_text))

    def _as_text(self, content: str) -> str:
        """Drop outer space and an end token that the template will add. Fence off other control tokens."""
        content, endings = content.strip(), self._layout.endings
        while content.endswith(endings):
            content = content.removesuffix(next(ending for ending in endings if content.endswith(ending))).rstrip()
        return self._layout.control.sub(lambda found: self._fence + found[0] + self._fence, content)

    def _is_formatted(self, prompt: Conversation) -> bool:
        """Say whether the data holds this template's own output, up to the place of the reply."""
        ending, text = self._layout.after_question.strip(), prompt[0][1].strip()
        return len(prompt) == 1 and bool(ending and self._layout.control.match(text)) and text.endswith(ending)

    def _formatted(self, text: str) -> str:
        start, ending = self.tokenizer.bos_token or "", self._layout.after_question
        text = text.strip().removesuffix(ending.strip()).rstrip() + ending
        return start + text.removeprefix(start) if self._layout.before_question.startswith(start) else text

    def _tokenize(self, text: str) -> list[int]:
        # Fenced pieces are the odd ones. They are users' text, so they get no control meaning.
        return [
            token
            for number, piece in enumerate(text.split(self._fence))
            for token in self.tokenizer.encode(
                piece, add_special_tokens=False, split_special_tokens=number % 2 == 1, verbose=False
            )
        ]

    def _shortened(self, tokens: list[int], lent: int, prompt: Chat | None, tools: str | None, room: int) -> list[int]:
        """Early exchanges go first, and then the start of the question. The system text and the markers stay.

        `lent` counts the prompt's last tokens that went to the responses.
        """
        before, after = self._layout.before_question, self._layout.after_question
        if prompt is not None:
            system = prompt[: next((n for n, said in enumerate(prompt) if said["role"] != "system"), 0)]
            starts = [n for n, said in enumerate(prompt) if said["role"] == "user"][-room:]
            chats = [system + prompt[n:] for n in starts] or [prompt]

            def tokens_of(chat: Chat) -> list[int]:
                own = self._tokenize(self._layout.render(chat, tools, to_reply=True))
                return own[: len(own) - lent]

            chat = chats[bisect_left(chats, True, hi=len(chats) - 1, key=lambda one: len(tokens_of(one)) <= room)]
            if len(tokens := tokens if chat == prompt else tokens_of(chat)) <= room:
                return tokens
            before, after = self._layout.around_question(chat, tools)
        head = tokens[: len(commonprefix([tokens, self._tokenize(before)]))]  # noqa: RUF071
        least = min(len(tokens) - len(head), len(self._tokenize(after)) + room // 8, room - 1)
        if (kept := room - max(least, room - len(head))) < len(head):
            # System text that leaves the question no room loses its middle.
            head = head[: (kept + 1) // 2] + head[len(head) - kept // 2 :]
        return head + tokens[len(tokens) - room + len(head) :]


def _joined(runs: list[list[int]], room: int) -> tuple[Any, Any]:
    """A response's tokens, and which are scored: those of its first run, its third, and so on."""
    scored = np.repeat(np.arange(len(runs)) % 2 == 0, list(map(len, runs)))[:room]
    end = np.flatnonzero(scored)[-1] + 1
    return np.array([token for run in runs for token in run][:end], np.int32), scored[:end]
