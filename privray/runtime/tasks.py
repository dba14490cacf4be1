"""Whole jobs, such as training or scoring one model, as Ray tasks that share out the cluster."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from privray.runtime.cluster import environment
from privray.runtime.errors import PrivRayError, first_line
from privray.runtime.home import home
from privray.runtime.placement import Slots, find_slots, is_on_cluster
from privray.runtime.process import release_gpu_memory, thread_variables

Result = TypeVar("Result")


def as_they_finish(
    calls: Sequence[Callable[[], Result]], slots: Slots | None, variables: dict[str, str] | None = None
) -> Iterator[tuple[int, Result | PrivRayError]]:
    """Each call's number, and its result or expected error. With no slots, they run here, in turn."""
    if slots is None:
        yield from ((number, _outcome(call)) for number, call in enumerate(calls))
        return
    import ray

    # A job goes on as its caller would have. One that holds resources never waits for tasks of its own, which might
    # need them. One that holds none places all its work on the cluster.
    passed = {name: os.environ.get(name, "") for name in ("PRIVRAY_LEDGER", "PRIVRAY_TOKEN")}
    passed |= {"PRIVRAY_HOME": str(home()), "RAY_ADDRESS": "" if slots.cpus else ray.get_runtime_context().gcs_address}
    threads = thread_variables(slots.cpus)
    task = ray.remote(num_cpus=slots.cpus, num_gpus=slots.gpus, runtime_env={"env_vars": (variables or {}) | threads})(
        _as_task
    )
    waiting = list(enumerate(calls))[::-1]
    running: dict[Any, int] = {}
    try:
        while waiting or running:
            while waiting and len(running) < slots.count:
                number, call = waiting.pop()
                running[task.remote(call, passed, Path.cwd())] = number
            [done], _ = ray.wait(list(running))
            number = running.pop(done)
            try:
                outcome = ray.get(done)
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
                outcome = PrivRayError("its worker kept dying, perhaps for lack of memory")
            yield number, outcome
    finally:
        for left in running:
            ray.cancel(left, force=True)


def in_order(
    calls: Sequence[Callable[[], Result]], slots: Slots | None, variables: dict[str, str] | None = None
) -> list[Result]:
    results = {}
    for number, outcome in as_they_finish(calls, slots, variables):
        if isinstance(outcome, PrivRayError):
            raise outcome
        results[number] = outcome
    return [results[number] for number in range(len(calls))]


def placed(calls: Sequence[Callable[[], Result]], gpus_each: int = 1) -> list[Result]:
    """Run the calls on a cluster's workers. One machine does them here, sooner than it could start Ray."""
    try:
        return in_order(calls, find_slots(len(calls), 4 << 30, gpus_each) if is_on_cluster() else None)
    finally:
        # Training workers may want these GPUs next.
        release_gpu_memory()


def _as_task(call: Callable[[], Any], variables: dict[str, str], folder: Path) -> Any:
    if folder.is_dir():
        os.chdir(folder)
    with environment(variables):
        return _outcome(call)


def _outcome(call: Callable[[], Result]) -> Result | PrivRayError:
    # As a value, since Ray logs every exception that it sees.
    try:
        return call()
    except PrivRayError as error:
        return type(error)(str(error))
    except OSError as error:
        return PrivRayError(first_line(error))
