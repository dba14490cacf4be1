"""Run plain functions over shards, in this process or on Ray."""

import logging
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from privray.runtime.cluster import connect
from privray.runtime.errors import PrivRayError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Results that may wait in Ray's object store, which would spill more of them to disk.
_IN_FLIGHT = 64


def ray_data() -> Any:
    """The `ray.data` module, connected and quiet."""
    connect()
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    return ray.data


def map_shards(
    function: Callable[[Item], Result], shards: Sequence[Item], *, on_ray: bool, actor: dict[str, Any] | None = None
) -> list[Result]:
    """Apply a function to each shard, here or through Ray Data. Results keep the shards' order.

    With `actor`, the resources of one, a pool of actors runs it. Each keeps its copy of `function`
    from shard to shard, and all that it holds goes when the pool does.
    """
    if not on_ray:
        return [function(shard) for shard in shards]
    data = ray_data()
    import pyarrow as pa

    def run(batch: pa.Table) -> pa.Table:
        # Ray logs the cells of a column whose type surprises it, and every exception that it sees,
        # so results and expected errors both travel as opaque bytes.
        outcomes = []
        for index, shard in map(pickle.loads, batch["item"].to_pylist()):
            try:
                outcomes.append(pickle.dumps((index, function(shard))))
            except (PrivRayError, OSError) as error:
                outcomes.append(pickle.dumps((index, error)))
        return pa.table({"outcome": pa.array(outcomes, pa.large_binary())})

    class Run:
        def __call__(self, batch: pa.Table) -> pa.Table:
            return run(batch)

    items = [pickle.dumps(item) for item in enumerate(shards)]
    pool = {} if actor is None else {"compute": data.ActorPoolStrategy(min_size=1, max_size=len(items)), **actor}
    dataset = data.from_items(items, override_num_blocks=len(items))
    results: dict[int, Any] = {}
    for row in dataset.map_batches(Run if pool else run, batch_size=None, batch_format="pyarrow", **pool).iter_rows():
        index, outcome = pickle.loads(row["outcome"])
        if isinstance(outcome, Exception):
            raise outcome
        results[index] = outcome
    return [results[index] for index in range(len(shards))]


def add_up(calls: Sequence[Callable[[], Any]], *, on_ray: bool) -> Any:
    """The sum of the calls' results, in their order. On Ray they are plain tasks, which start in milliseconds."""
    if not on_ray:
        return sum(call() for call in calls)
    connect()
    import ray

    task, total = ray.remote(_call), 0
    waiting: deque[Any] = deque()
    for call in calls:
        waiting.append(task.remote(call))
        if len(waiting) >= _IN_FLIGHT:
            total = total + ray.get(waiting.popleft())
    return sum(ray.get(list(waiting)), total)


def _call(call: Callable[[], Any]) -> Any:
    return call()
