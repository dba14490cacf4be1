"""The thread that steps an engine, and hands each request its pieces."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from privray.generation.engine import Engine
from privray.serving.choices import Choice
from privray.serving.messages import Piece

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
