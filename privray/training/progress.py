"""What the first worker tells of a run, through files: `metrics.jsonl`, and progress for the terminal."""

import json
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from privray.runtime.locations import Journal, is_remote
from privray.runtime.storage import write_atomically


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def rewind(path: Path, step: int) -> list[dict[str, Any]]:
    """Forget the steps after a checkpoint, which are about to be taken again. Gives those that are left."""
    kept = [row for row in read_metrics(path) if row["step"] <= step]
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in kept))
    return kept


def peak_memory(on_gpu: bool) -> int:
    """The most that this worker has held, in bytes: on its GPU, or else in RAM."""
    if on_gpu:
        import torch

        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


# The stage that trains on preferences is stored as "dpo", whatever its objective.
_IN_WORDS = {
    "reference": "Scoring with the reference",
    "reference, held out": "Scoring the held-out rows",
    "reference, mismatched": "Scoring KTO's mismatched rows",
    "sft": "Fine-tuning on the responses",
    "dpo": "Training",
}


class Progress:
    """The worker's end. With no path it reports nothing."""

    def __init__(self, path: Path | None) -> None:
        self._journal = Journal(path) if path else None

    def report(self, phase: str, done: int, total: int, note: str = "") -> None:
        if self._journal and total:
            self._journal.add(json.dumps([_IN_WORDS.get(phase, phase), done, total, note]))
            if done == total:
                self._journal.flush_later()

    def close(self) -> None:
        if self._journal:
            self._journal.flush()


@contextmanager
def showing(path: Path | None) -> Iterator[None]:
    """Show a bar for each phase that the first worker reports to `path`, with the time left."""
    bars: list[tqdm] = []

    def show(line: str) -> None:
        phase, done, total, note = json.loads(line)
        if bars and bars[-1].desc != phase:
            bars.pop().close()
        if not bars:
            # A log file gets an update now and then, not a flood.
            interval = 0.2 if sys.stderr.isatty() else 15
            bars.append(tqdm(desc=phase, total=total, initial=done, mininterval=interval, miniters=0, smoothing=0.05))
        bars[-1].set_postfix_str(note, refresh=False)
        bars[-1].update(done - bars[-1].n)

    try:
        with following(path, show) if path else nullcontext():
            yield
    finally:
        for bar in bars:
            bar.close()


@contextmanager
def following(path: Path, take: Callable[[str], None]) -> Iterator[None]:
    """Pass on each line that another process adds to `path`, until the block ends."""

    def follow() -> None:
        position, is_last_look = 0, False
        while not is_last_look:
            is_last_look, whole_lines = finished.wait(3 if is_remote(path) else 0.2), b""
            # An object may be replaced while it is read. The next look catches up.
            with suppress(OSError), path.open("rb") as file:
                file.seek(position)
                whole_lines = file.read().rpartition(b"\n")[0]
            position += len(whole_lines) + bool(whole_lines)
            for line in whole_lines.splitlines():
                take(line.decode())

    path.write_text("")
    finished, thread = threading.Event(), threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
