"""Run plain functions over shards: in this process if there is little to do, and otherwise on Ray Data."""

import logging
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from privray.runtime.cluster import connect
from privray.runtime.errors import PrivRayError, first_line
from privray.runtime.placement import Pool
from privray.runtime.process import thread_variables

Item = TypeVar("Item")
Result = TypeVar("Result")
# An actor that keeps dying, of too little memory say, must end the job in the end.
# A lost node refuses calls for up to a minute before Ray calls it dead, and each of those uses a retry.
_FAULTS = {"max_restarts": 10, "max_task_retries": 30}


@dataclass(frozen=True)
class Stage:
    """`start` gives the function that is applied to each shard.

    With a `pool`, each actor calls it once, and what it holds goes when the pool does. Ray Data grows the pool with
    its backlog, asks the autoscaler for nodes, and gives a lost actor's shards to another. Without one, tasks do.
    """

    start: Callable[[], Callable[[Any], Any]]
    pool: Pool | None = None
    # Ray's dashboard and `ps` show it.
    name: str = "Shard"


def map_shards(
    function: Callable[[Item], Result], shards: Sequence[Item], *, on_ray: bool, pool: Pool | None = None
) -> Iterator[Result]:
    """Yield the function's result for each shard, in the shards' order."""
    return stream(shards, Stage(lambda: function, pool), in_order=True) if on_ray else map(function, shards)


def stream(shards: Sequence[Any], *stages: Stage, in_order: bool = False) -> Iterator[Any]:
    """Pass each shard through the stages on Ray Data, and yield what comes out as soon as it does."""
    if not shards:
        return
    connect()
    import ray.data

    dataset = ray.data.from_items(list(map(pickle.dumps, shards)), override_num_blocks=len(shards))
    make_quiet(dataset, in_order=in_order)
    for stage in stages:
        dataset = _mapped(dataset, stage, len(shards))
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in (pickle.loads(cell.as_buffer()) for cell in batch["item"]):
                if isinstance(outcome, _Failure):
                    raise outcome.error
                yield outcome
    except ray.exceptions.RayError as error:
        raise PrivRayError(f"a worker kept dying, perhaps for lack of memory: {first_line(error)}") from error


def make_quiet(dataset: Any, *, in_order: bool) -> None:
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = in_order
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _mapped(dataset: Any, stage: Stage, shards: int) -> Any:
    from ray.data import ActorPoolStrategy

    batches = {"batch_size": None, "batch_format": "pyarrow"}
    if (pool := stage.pool) is None:

        def run_shard(batch: pa.Table) -> pa.Table:
            return _Worker(stage)(batch)

        return dataset.map_batches(run_shard, **batches)
    # The first actors must not take all the shards, and leave the others idle.
    at_once = max(1, min(pool.shards_at_once, shards // pool.most)) if pool.gpus else pool.shards_at_once
    strategy = ActorPoolStrategy(
        min_size=min(pool.least, shards),
        max_size=min(pool.most, shards),
        # An engine takes minutes to start, so on GPUs all start together.
        initial_size=min(pool.most if pool.gpus else pool.least, shards),
        max_concurrent_calls_per_actor=at_once,
        enable_true_multi_threading=at_once > 1,
    )
    # Ray Data has no named parameters yet for `_FAULTS`.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    resources = {
        "num_cpus": pool.cpus,
        "num_gpus": pool.gpus,
        "runtime_env": {"env_vars": thread_variables(pool.threads)},
    }
    actor = type(f"{stage.name}Actor", (_Worker,), {})
    return dataset.map_batches(actor, fn_constructor_args=(stage,), compute=strategy, **batches, **resources, **_FAULTS)


@dataclass(frozen=True)
class _Failure:
    error: Exception


class _Worker:
    """Ray logs every exception that it sees, and odd cells too. So shards, results and errors all travel as bytes."""

    def __init__(self, stage: Stage) -> None:
        self._function = _attempt(lambda _: stage.start(), None)

    def __call__(self, batch: pa.Table) -> pa.Table:
        outcomes = (_attempt(self._function, pickle.loads(cell.as_buffer())) for cell in batch["item"])
        return pa.table({"item": pa.array(map(pickle.dumps, outcomes), pa.large_binary())})


def _attempt(function: Any, shard: Any) -> Any:
    """Give the result, or else the failure: of this call, of the function's start, or of an earlier stage."""
    for earlier in (shard, function):
        if isinstance(earlier, _Failure):
            return earlier
    try:
        return function(shard)
    except (PrivRayError, OSError) as error:
        return _Failure(error)
    except Exception as error:
        # Its message may quote private text.
        place = traceback.extract_tb(error.__traceback__)[-1]
        return _Failure(PrivRayError(f"a worker failed with {type(error).__name__}, in {place.name}"))
