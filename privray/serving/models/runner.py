"""The thread that steps an engine, and hands each request its pieces."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers.decoders import DecodeStream

from privray.generation.protocols import Engine, Sequence, Step, Token
from privray.serving.catalogue import Ask, Piece, Word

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


# A message costs a few milliseconds on its way out, so the more streams there are, the more tokens share one.
_PAUSE_FOR_EACH_STREAM, _LONGEST_PAUSE = 0.02, 0.3


@dataclass(eq=False)
class Job:
    """`deliver` gets lists of pieces, then None; or an error."""

    choices: list[Choice]
    stream: bool
    deliver: Callable[[list[Piece] | Exception | None], object]
    delivered_at: float = -math.inf


class Runner:
    """After an error in a step the engine's state is unknown, so `failure` stays set until Serve replaces it."""

    def __init__(self, start: Callable[[], Engine]) -> None:
        self.failure: Exception | None = None
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._jobs: set[Job] = set()
        self._choices: dict[str, Choice] = {}
        started: Future[None] = Future()
        threading.Thread(target=self._run, args=(start, started), daemon=True).start()
        started.result()

    def submit(self, job: Job) -> None:
        self._orders.put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._drop, job))

    @property
    def sequences(self) -> int:
        return len(self._choices)

    def _run(self, start: Callable[[], Engine], started: Future[None]) -> None:
        try:
            self._engine = start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while True:
            try:
                while not self._jobs or not self._orders.empty():
                    self._orders.get()()
                self._step()
            except Exception as error:
                self.failure = error
                self._choices.clear()
                while self._jobs:
                    self._jobs.pop().deliver(error)

    def _add(self, job: Job) -> None:
        self._jobs.add(job)
        try:
            if self.failure:
                raise self.failure
            for choice in job.choices:
                self._engine.add(choice.sequence)
                self._choices[choice.sequence.id] = choice
        except Exception as error:
            self._drop(job)
            job.deliver(error)

    def _drop(self, job: Job) -> None:
        self._jobs.discard(job)
        self._remove([choice.sequence.id for choice in job.choices])

    def _remove(self, ids: list[str]) -> None:
        if running := [name for name in ids if self._choices.pop(name, None)]:
            self._engine.remove(running)

    def _step(self) -> None:
        for step in self._engine.step():
            if (choice := self._choices.get(step.sequence)) and not choice.finish_reason:
                choice.take(step)
        self._remove([name for name, choice in self._choices.items() if choice.finish_reason])
        now = time.monotonic()
        pause = min(_LONGEST_PAUSE, _PAUSE_FOR_EACH_STREAM * sum(job.stream for job in self._jobs))
        for job in list(self._jobs):
            is_over = all(choice.finish_reason for choice in job.choices)
            is_due = is_over or (job.stream and now - job.delivered_at >= pause)
            if is_due and (pieces := [piece for choice in job.choices if (piece := choice.piece())]):
                job.choices, job.delivered_at = [choice for choice in job.choices if not choice.finish_reason], now
                job.deliver(pieces)
            if is_over:
                self._jobs.remove(job)
                job.deliver(None)
