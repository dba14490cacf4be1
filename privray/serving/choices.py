"""One choice as it grows: from tokens to text, and whether it is over."""

from typing import Any

from tokenizers.decoders import DecodeStream

from privray.generation.engine import Sequence, Step, Token
from privray.serving.messages import Ask, Piece, Word

# JSON has no -inf. This is what OpenAI sends in its place.
_LEAST_LOGPROB = -9999.0


class Choice:
    def __init__(
        self, number: int, sequence: Sequence, ask: Ask, tokenizer: Any, ends: frozenset[int], stops: tuple[str, ...]
    ) -> None:
        self.number, self.sequence = number, sequence
        self.finish_reason: str | None = None
        self._ask, self._ends, self._stops, self._tokenizer = ask, ends, stops, tokenizer.backend_tokenizer
        prompt = ask.prompts[number // ask.n]
        self._is_chat = isinstance(prompt, tuple)
        # Whether a token starts with a space can depend on those before it.
        self._decoder = DecodeStream(ids=[] if self._is_chat else sequence.prompt[-8:], skip_special_tokens=True)
        self._ready = self._held = ""
        if ask.echo:
            self._ready = prompt if isinstance(prompt, str) else self._tokenizer.decode(sequence.prompt, False)
        self._words: list[Word] = []
        self._made = self._reported = 0

    def take(self, step: Step) -> None:
        self._words += map(self._word, step.prompt or [])
        if self._ask.max_tokens == 0:
            self.finish_reason = "length"
            return
        self._made += 1
        is_end = step.token.id in self._ends
        # lm-evaluation-harness drops a completion's last entry as the generated one, so an end token needs its own.
        if self._ask.sampling.logprobs is not None and not (is_end and self._is_chat):
            self._words.append(self._word(step.token))
        text = self._held + ("" if is_end else self._decoder.step(self._tokenizer, step.token.id) or "")
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            text, is_end = text[: min(places)], True
        self.finish_reason = "stop" if is_end else "length" if self._made == self.sequence.max_tokens else None
        cut = len(text) if self.finish_reason else self._where_a_stop_may_begin(text)
        self._ready, self._held = self._ready + text[:cut], text[cut:]

    def piece(self) -> Piece | None:
        if not (self._ready or self._words or self.finish_reason):
            return None
        piece = Piece(self.number, self._ready, self._words, self._made - self._reported, self.finish_reason)
        self._ready, self._words, self._reported = "", [], self._made
        return piece

    def _where_a_stop_may_begin(self, text: str) -> int:
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return next(starts, len(text))

    def _word(self, token: Token) -> Word:
        likeliest = [(self._spelt(other), max(logprob, _LEAST_LOGPROB)) for other, logprob in token.likeliest]
        return Word(self._spelt(token.id), token.logprob and max(token.logprob, _LEAST_LOGPROB), likeliest)

    def _spelt(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)
