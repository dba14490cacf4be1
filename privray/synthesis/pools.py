"""Stream shards of prompts through two pools of Ray actors: generators, then scorers.

Ray Data grows each pool with its backlog, asks the autoscaler for the nodes, and gives a lost actor's
shards to another.
"""

import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from privray.data.pairs import Conversation
from privray.models.rewards import Scorer
from privray.runtime.capacity import Capacity
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.runtime.shards import ray_data
from privray.runtime.threads import thread_variables
from privray.synthesis.generators import Engine, Generated, Generator
from privray.synthesis.pairing import Pair, make_pairs

# An actor that keeps dying, of too little memory say, must end the job in the end.
# A lost node refuses calls for up to a minute before Ray calls it dead, and each of those uses a retry.
_FAULTS = {"max_restarts": 10, "max_task_retries": 30}
# vLLM and servers batch across shards, so they take several, and stay full while one's last responses finish.
_SHARDS_AT_ONCE = {"transformers": 1, "url": 2, "vllm": 4}


@dataclass(frozen=True)
class Pool:
    least: int
    most: int
    cpus: float
    gpus: int = 0
    threads: int = 1
    shards_at_once: int = 1


@dataclass(frozen=True)
class Work:
    """A shard on its way. `began` and `ended` are the generator's clock."""

    number: int
    prompts: Sequence[Conversation]
    seed: int
    generated: Generated | None = None
    began: float = 0
    ended: float = 0
    outcomes: Sequence[Pair | str] = ()


def size_pools(
    capacity: Capacity, engine: str, least: int, most: int | None, tensor_parallel: int
) -> tuple[Pool, Pool]:
    """Generators, and scorers. By default the generators may take all that the cluster has now, and no more."""
    on_gpus = engine != "url" and (capacity.total("GPU") > 0 or tensor_parallel > 1)
    each = ("GPU", tensor_parallel) if on_gpus else ("CPU", capacity.largest("CPU") or 1)
    capacity = capacity.grown_for(1 if engine == "url" else most or least, *each)
    cpus, gpus, at_once = capacity.total("CPU"), int(capacity.total("GPU")), _SHARDS_AT_ONCE[engine]
    if on_gpus:
        room = capacity.room_for("GPU", tensor_parallel)
        if least > room:
            raise InputError(
                f"--min-actors {least} with --tensor-parallel {tensor_parallel} needs {least * tensor_parallel} GPUs, "
                f"{tensor_parallel} to a node, but Ray has {gpus}, {capacity.largest('GPU'):g} to a node"
            )
        most = min(most or room, room)
        generators = Pool(least, most, min(1, cpus / most / 2), tensor_parallel, 1, at_once)
        if spare := gpus - most * tensor_parallel:
            return generators, Pool(1, spare, min(1, cpus / spare / 4), 1)
        return generators, Pool(1, max(1, int(cpus - most)), min(1, cpus / 4))
    if not cpus:
        raise InputError("Ray has no CPUs for the generators, and no autoscaler that could add any")
    largest = capacity.largest("CPU")
    most = most or max(least, 4 if engine == "url" else int(cpus // largest))
    # Generators ask for less than the cores that they use, which leaves room for scorers beside them.
    share = min(largest, cpus / most)
    if engine == "url":
        return Pool(least, most, min(1, share) / 4, 0, 1, at_once), Pool(1, max(1, int(cpus)), 0.5)
    return Pool(least, most, 0.7 * share, 0, max(1, int(share)), at_once), Pool(1, most, 0.2 * share)


class _Stage:
    """Work and errors both travel as opaque bytes, so that an error reaches the user in one line."""

    def __init__(self, start: Callable[[], Any], step: Callable[[Any, Work], Work]) -> None:
        self._step, self._failure = step, None
        try:
            self._worker = start()
        except Exception as error:
            self._failure = self._described(error)

    def _described(self, error: Exception) -> PrivRayError:
        return PrivRayError(f"a {type(self).__name__.lower().removesuffix('actor')} stopped: {first_line(error)}")

    def __call__(self, batch: pa.Table) -> pa.Table:
        results = []
        for work in map(pickle.loads, batch["item"].to_pylist()):
            try:
                results.append(self._failure or (self._step(self._worker, work) if isinstance(work, Work) else work))
            except Exception as error:
                results.append(self._described(error))
        return pa.table({"item": pa.array(map(pickle.dumps, results), pa.large_binary())})


# Ray's dashboard and `ps` show these names.
class GeneratorActor(_Stage):
    pass


class ScorerActor(_Stage):
    pass


def _generate(engine: Engine, work: Work) -> Work:
    began = time.time()
    return replace(work, generated=engine.generate(work.prompts, work.seed), began=began, ended=time.time())


def _score(drop_cut_off: bool, model: Scorer, work: Work) -> Work:
    assert work.generated
    return replace(work, outcomes=make_pairs(model, work.prompts, work.generated.candidates, drop_cut_off))


def stream(
    shards: Sequence[Work],
    generator: Generator,
    scorer: Callable[[], Scorer],
    pools: tuple[Pool, Pool],
    drop_cut_off: bool,
) -> Iterator[Work]:
    """Each shard with its outcomes, as soon as it is done."""
    if not shards:
        return
    data = ray_data()
    from ray.exceptions import RayError

    # Ray Data has no named parameters yet for `_FAULTS`.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    dataset = data.from_items([pickle.dumps(shard) for shard in shards], override_num_blocks=len(shards))
    stages = [(GeneratorActor, generator.start, _generate), (ScorerActor, scorer, partial(_score, drop_cut_off))]
    for (stage, start, step), pool in zip(stages, pools, strict=True):
        strategy = data.ActorPoolStrategy(
            min_size=min(pool.least, len(shards)),
            max_size=min(pool.most, len(shards)),
            max_concurrent_calls_per_actor=pool.shards_at_once,
            enable_true_multi_threading=pool.shards_at_once > 1,
        )
        dataset = dataset.map_batches(
            stage,
            fn_constructor_args=(start, step),
            batch_size=None,
            batch_format="pyarrow",
            compute=strategy,
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            runtime_env={"env_vars": thread_variables(pool.threads)},
            **_FAULTS,
        )
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for work in map(pickle.loads, batch["item"].to_pylist()):
                if isinstance(work, Exception):
                    raise work
                yield work
    except RayError as error:
        raise PrivRayError(f"an actor kept dying, perhaps for lack of memory: {first_line(error)}") from error
