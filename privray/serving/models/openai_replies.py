"""From a replica's pieces to OpenAI's replies, whole or in chunks."""

import secrets
import time
from collections import Counter
from typing import Any

from privray.serving.catalogue import Piece, Word

Json = dict[str, Any]


class Reply:
    def __init__(self, model: str, prompt_tokens: int, *, is_chat: bool, has_logprobs: bool) -> None:
        self._is_chat, self._has_logprobs = is_chat, has_logprobs
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self.prompt_tokens, self.completion_tokens = prompt_tokens, 0
        self._offsets: Counter[int] = Counter()

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(piece, "message") for piece in pieces]
        return self._body("chat.completion", choices) | {"usage": self._usage()}

    def chunk(self, piece: Piece) -> Json:
        return self._body("chat.completion.chunk", [self._choice(piece, "delta")])

    def usage_chunk(self) -> Json:
        return self._body("chat.completion.chunk", []) | {"usage": self._usage()}

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind if self._is_chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def _choice(self, piece: Piece, holder: str) -> Json:
        self.completion_tokens += piece.tokens
        # Clients join a stream's deltas field by field, so the role is said once.
        role = {} if piece.choice in self._offsets else {"role": "assistant"}
        said: Json
        offsets = []
        self._offsets[piece.choice] += 0
        for word in piece.words:
            offsets.append(self._offsets[piece.choice])
            self._offsets[piece.choice] += len(word.text)
        if self._is_chat:
            said, logprobs = {holder: {**role, "content": piece.text}}, _chat_logprobs(piece.words)
        else:
            said, logprobs = {"text": piece.text}, _completion_logprobs(piece.words) | {"text_offset": offsets}
        shown = logprobs if self._has_logprobs else None
        return {"index": piece.choice, **said, "logprobs": shown, "finish_reason": piece.finish_reason}


def _chat_logprobs(words: list[Word]) -> Json:
    def entry(text: str, logprob: float | None) -> Json:
        # A token that is part of a character has no text to take bytes from.
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    return {"content": [entry(*word[:2]) | {"top_logprobs": [entry(*top) for top in word.likeliest]} for word in words]}


def _completion_logprobs(words: list[Word]) -> Json:
    def likeliest(word: Word) -> Json | None:
        # The token itself is always among them. Where two are spelt alike, the likelier stands.
        return None if word.logprob is None else dict([(word.text, word.logprob), *reversed(word.likeliest)])

    return {
        "tokens": [word.text for word in words],
        "token_logprobs": [word.logprob for word in words],
        "top_logprobs": list(map(likeliest, words)),
    }
