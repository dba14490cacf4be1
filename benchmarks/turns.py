"""Trainers in processes of their own, taking turns a step at a time, so that a busy machine slows them alike.

A GPU has no other users, and no room for them all, so there each runs to its end before the next starts.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from privray.runtime.process import release_gpu_memory
from privray.training.progress import peak_memory


def now() -> float:
    """On a CPU it reads the process's CPU time, which with one thread leaves out what others take."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Clock:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._on_gpu = pipe, torch.cuda.is_available()
        self._imports = 0 if self._on_gpu else psutil.Process().memory_info().rss
        self.figures = {"reference": 0.0, "steps": 0.0, "peak_memory_bytes": 0}

    @contextmanager
    def turn(self, what: str) -> Iterator[None]:
        if not self._on_gpu:
            self._pipe.send(None)
            self._pipe.recv()
        started = now()
        yield
        self.figures[what] += now() - started
        self.figures["peak_memory_bytes"] = peak_memory(self._on_gpu) - self._imports


def _work(job: Callable[[Clock], Any], pipe: Connection) -> None:
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
    pipe.recv()
    result = job(Clock(pipe))
    release_gpu_memory()
    pipe.send(result)


def by_turns(jobs: dict[str, Callable[[Clock], Any]]) -> dict[str, Any]:
    """Each job's result, which is not `None`. Forking saves importing again, but CUDA does not outlive it."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    pipes, processes, results = {}, [], {}
    try:
        for name, job in jobs.items():
            pipes[name], theirs = multiprocessing.Pipe()
            processes.append(context.Process(target=_work, args=(job, theirs)))
            processes[-1].start()
            theirs.close()
        while waiting := [name for name in jobs if results.get(name) is None]:
            for name in waiting:
                pipes[name].send(None)
                results[name] = pipes[name].recv()
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
