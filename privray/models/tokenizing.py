"""Turn a comparison into tokens, through the model's chat template, treating both responses alike."""

import re
import secrets
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoTokenizer

from privray.data.pairs import Comparison, Conversation
from privray.models.packing import TokenPair
from privray.models.source import ModelSource
from privray.runtime.errors import InputError, first_line

# For base models. It is saved with the trained model, so that inference sees what training saw.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '\\n\\n' if not loop.first }}"
    "{{ {'user': 'Human'}.get(message.role, message.role | capitalize) }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and loop.last }}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt }}"
)


def load_tokenizer(source: ModelSource) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model {source.name!r} has no usable tokenizer: {first_line(error)}") from None
    if tokenizer.eos_token is None or not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model {source.name!r} has no tokenizer with a vocabulary and an end token")
    tokenizer.chat_template = source.chat_template or tokenizer.chat_template
    if tokenizer.chat_template is None:
        adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        tokenizer.chat_template = ("{{ bos_token }}" if adds_start else "") + _PLAIN_TEMPLATE
    return tokenizer


class PairEncoder:
    """Counts, as it goes, the pairs that it cut short and those whose text spelt out a control token."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.truncated = self.with_control_text = 0
        controls = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        controls |= set(tokenizer.all_special_tokens)
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self._fence = secrets.token_hex(16)
        _, reply, after_reply = self._render((("user", "?"), ("assistant", self._fence))).partition(self._fence)
        if not reply:
            raise InputError("the chat template leaves out the assistant's reply")
        closers = self._control.findall(after_reply)
        self._added_ending = "" if closers else tokenizer.eos_token
        self._endings = (tokenizer.eos_token, *closers)

    def require_roles(self, role_orders: Iterable[Sequence[str]]) -> None:
        """Try the template on each order of speakers in the data, before anything is spent."""
        for roles in role_orders:
            self._render((*((role, "?") for role in roles), ("assistant", "?")))

    @property
    def end_tokens(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(list(self._endings))

    @property
    def next_turn(self) -> str | None:
        """What a base model writes when it is done, since it goes on to play the user."""
        return "\n\nHuman:" if str(self.tokenizer.chat_template).endswith(_PLAIN_TEMPLATE) else None

    def prompt_tokens(self, prompt: Conversation) -> list[int]:
        turns = tuple((role, self._as_text(content)) for role, content in prompt)
        return self._tokenize([self._render(turns, add_generation_prompt=True)])[0]

    def encode(self, comparison: Comparison) -> TokenPair:
        prompt = tuple((role, self._as_text(content)) for role, content in comparison.prompt)
        texts = [self._render(prompt, add_generation_prompt=True)]
        for response in (comparison.first, comparison.second):
            texts.append(self._render((*prompt, ("assistant", self._as_text(response)))) + self._added_ending)
        opening, *whole = self._tokenize(texts)
        # The prompt ends where the three first differ. If its last space joins the next word, that
        # token is the response's, and both responses still follow the very same prompt tokens.
        cut = min(len(commonprefix([opening, *whole])), *(len(tokens) - 1 for tokens in whole))  # noqa: RUF071
        if cut < 1:
            raise InputError("the model's chat template puts nothing before the response")
        return self._fit(whole[0][:cut], [tokens[cut:] for tokens in whole])

    def _as_text(self, content: str) -> str:
        """Drop outer space and an end token that the template will add. Fence off other control tokens."""
        content = content.strip()
        while content.endswith(self._endings):
            ending = next(ending for ending in self._endings if content.endswith(ending))
            content = content.removesuffix(ending).rstrip()
        return self._control.sub(lambda found: self._fence + found[0] + self._fence, content)

    def _render(self, turns: Conversation, add_generation_prompt: bool = False) -> str:
        chat = [{"role": role, "content": content} for role, content in turns]
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=add_generation_prompt)
        except TemplateSyntaxError as error:
            raise InputError(f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except TemplateError:
            roles = [role for role, _ in turns]
            if roles[:2] == ["system", "user"]:
                # Some templates have no system role; its text then leads the first user turn.
                merged = ("user", f"{turns[0][1]}\n\n{turns[1][1]}")
                return self._render((merged, *turns[2:]), add_generation_prompt)
            raise InputError(f"the model's chat template refuses the turns {', '.join(roles)}") from None

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        self.with_control_text += any(self._fence in text for text in texts)
        # Fenced pieces are the odd ones. They are users' text, so they get no control meaning.
        return [
            [
                token
                for number, piece in enumerate(text.split(self._fence))
                for token in self.tokenizer.encode(
                    piece, add_special_tokens=False, split_special_tokens=number % 2 == 1, verbose=False
                )
            ]
            for text in texts
        ]

    def _fit(self, prompt: list[int], responses: list[list[int]]) -> TokenPair:
        """A long prompt loses its start, down to half of `max_length`. Then responses lose their ends."""
        longest = max(map(len, responses))
        if len(prompt) + longest > self.max_length:
            self.truncated += 1
            room = min(len(prompt), max(self.max_length - longest, self.max_length // 2))
            start = prompt[:1] if prompt[0] == self.tokenizer.bos_token_id and room > 1 else []
            prompt = start + prompt[len(prompt) - room + len(start) :]
            responses = [response[: self.max_length - room] for response in responses]
        return TokenPair(np.array(prompt, np.int32), tuple(np.array(r, np.int32) for r in responses))
