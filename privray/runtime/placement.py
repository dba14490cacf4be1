"""The one place that sizes workers: for training, generating, measuring and serving."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache

from privray.runtime.capacity import Capacity, find_capacity, live_capacity, on_each_node
from privray.runtime.cluster import has_callers_cluster
from privray.runtime.errors import InputError

# These are the weights' share of a GPU. The rest is for activations and the attention cache.
_USUAL_SHARE, _LARGEST_SHARE = 0.75, 0.9
LARGE_SCORER, _SCORERS_A_GENERATOR = 500 << 20, 8
# vLLM and servers batch across shards, so they take several, and stay full while one's last responses finish.
_SHARDS_AT_ONCE = {"transformers": 1, "url": 2, "vllm": 4}


@dataclass(frozen=True)
class Workers:
    count: int
    cpus_each: float
    gpu_memory: int | None = None
    has_bf16: bool = False
    in_this_process: bool = False

    @property
    def use_gpu(self) -> bool:
        return self.gpu_memory is not None

    @property
    def row_tokens(self) -> int:
        return 8192 if self.use_gpu else 1024

    def after_a_loss(self) -> "Workers":
        """Give as many workers as before, if the cluster has them or can get them. There may be none."""
        on_each_node(lambda: None)
        each = ("GPU", 1) if self.use_gpu else ("CPU", self.cpus_each)
        return replace(self, count=min(self.count, find_capacity().grown_for(self.count, *each).room_for(*each)))


_INSISTS_ON_RAY = ContextVar("insists_on_ray", default=False)


@contextmanager
def on_ray_train() -> Iterator[None]:
    """Make even one local worker Ray's, so that a job spec runs here as it would on a cluster."""
    before = _INSISTS_ON_RAY.set(True)
    try:
        yield
    finally:
        _INSISTS_ON_RAY.reset(before)


def local_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def choose_workers(requested: int | None) -> Workers:
    """One local worker needs no Ray, which takes longer to start than a short run does."""
    needs_ray = requested or _INSISTS_ON_RAY.get() or has_callers_cluster() or local_gpus() > 1
    return find_workers(requested) if needs_ray else this_process()


def find_workers(requested: int | None) -> Workers:
    """Size the workers, who share all cores: by default one for each live GPU, or a new node's, or else one."""
    capacity = find_capacity()
    if gpus := int(capacity.total("GPU")):
        count = requested or int(live_capacity().total("GPU") or capacity.largest("GPU"))
        if count > gpus and not capacity.can_grow:
            raise InputError(f"--workers {count} needs as many GPUs, but Ray can have {gpus}")
        cpus = min(node.get("CPU", 0) // node["GPU"] for node, _ in capacity.nodes if node.get("GPU"))
        return Workers(count, cpus, *describe_gpu())
    count = requested or 1
    capacity = capacity.grown_for(count, "CPU", 1)
    shares: list[float] = [*range(int(capacity.largest("CPU")), 0, -1), *(0.5**halvings for halvings in range(1, 8))]
    fitting = [share for share in shares if capacity.room_for("CPU", share) >= count]
    if not fitting:
        raise InputError(f"--workers {count} is too many for Ray's {capacity.total('CPU'):g} CPUs")
    return Workers(count, fitting[0])


def this_process() -> Workers:
    return Workers(1, 1, *_describe_gpu(), in_this_process=True)


def describe_gpu() -> tuple[int, bool]:
    """Give a GPU's bytes, and whether it has bf16. This waits for a free one."""
    import ray

    memory, has_bf16 = ray.get(ray.remote(num_gpus=1, num_cpus=0)(_describe_gpu).remote())
    if memory is None:
        raise InputError("Ray sees a GPU, but this torch has no CUDA; reinstall it, or set CUDA_VISIBLE_DEVICES=")
    return memory, has_bf16


def _describe_gpu() -> tuple[int | None, bool]:
    import torch

    if not torch.cuda.is_available():
        return None, False
    return torch.cuda.get_device_properties(0).total_memory, torch.cuda.is_bf16_supported(False)


@dataclass(frozen=True)
class Pool:
    """The bounds of a pool of Ray Data's actors, and what each one holds."""

    least: int
    most: int
    cpus: float
    gpus: int = 0
    threads: int = 1
    shards_at_once: int = 1


def size_pools(
    capacity: Capacity, engine: str, least: int, most: int | None, tensor_parallel: int, scorer_bytes: int = 0
) -> tuple[Pool, Pool]:
    """Size the generators and the scorers. By default they take all that the cluster has now, and no more.

    A scorer whose weights take `scorer_bytes` gets a GPU if it is large. Where there is none to give, only one runs.
    """
    is_large = scorer_bytes > LARGE_SCORER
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
        # One pass over an answer is far quicker than writing it, so a scorer's GPU keeps up with many generators.
        room = min(room, max(least, (gpus - 1) // tensor_parallel)) if is_large else room
        most = min(most or room, room)
        generators = Pool(least, most, min(1, cpus / most / 2), tensor_parallel, 1, at_once)
        if spare := gpus - most * tensor_parallel:
            return generators, Pool(1, spare, min(1, cpus / spare / 4), 1)
        if is_large:
            return generators, Pool(1, 1, min(1, cpus / 4), 0, max(1, int(capacity.largest("CPU") // 2)))
        return generators, Pool(1, max(1, min(int(cpus - most), _SCORERS_A_GENERATOR * most)), min(1, cpus / 4))
    if not cpus:
        raise InputError("Ray has no CPUs for the generators, and no autoscaler that could add any")
    largest = capacity.largest("CPU")
    most = most or max(least, 4 if engine == "url" else int(cpus // largest))
    # Generators ask for less than the cores that they use, which leaves room for scorers beside them.
    share = min(largest, cpus / most)
    if engine == "url":
        scorers = Pool(1, 1, 0.5, min(gpus, 1), max(1, int(largest))) if is_large else Pool(1, max(1, int(cpus)), 0.5)
        return Pool(least, most, min(1, share) / 4, 0, 1, at_once), scorers
    return Pool(least, most, 0.7 * share, 0, max(1, int(share)), at_once), Pool(1, most, 0.2 * share)


@dataclass(frozen=True)
class Slots:
    """How many jobs run at once, and what each holds. With no `cpus`, a job finds its own workers."""

    count: int
    cpus: int = 0
    gpus: int = 0


def is_on_cluster() -> bool:
    return bool(os.environ.get("RAY_ADDRESS"))


def find_slots(most: int, bytes_each: float = 1, gpus_each: int = 1) -> Slots:
    """GPUs for each job, or else an even share of the cores among as many as fit in memory."""
    capacity = find_capacity()
    if room_on_gpus := capacity.room_for("GPU", gpus_each):
        return Slots(min(most, room_on_gpus), 1, gpus_each)
    capacity = capacity.grown_for(1, "CPU", 1)
    room = sum(min(node.get("CPU", 0), node.get("memory", 1e18) // bytes_each) * n for node, n in capacity.nodes)
    count = max(1, min(most, int(room)))
    cpus = next(
        n for n in range(math.ceil(capacity.largest("CPU")), 0, -1) if n == 1 or capacity.room_for("CPU", n) >= count
    )
    return Slots(count, cpus)


def gpus_for(name: str, weight_bytes: float) -> int:
    """Count the GPUs of one node that a task needs to run a model of this size."""
    on_a_node, each = int(find_capacity().largest("GPU")), _gpu_bytes()
    if weight_bytes > _LARGEST_SHARE * each * on_a_node:
        raise InputError(
            f"{name} has {weight_bytes / 2**30:,.0f} GiB of weights, too much for the {on_a_node} GPU(s) of "
            f"{each / 2**30:,.0f} GiB on Ray's largest node"
        )
    return min(on_a_node, math.ceil(weight_bytes / (_USUAL_SHARE * each)))


@cache
def _gpu_bytes() -> int:
    return describe_gpu()[0]


def slots_for_runs(most: int, workers: int, parallel: int | None, bytes_each: Callable[[], float]) -> Slots | None:
    """Decide how many of `most` training runs go at once. None runs them in turn, in this process."""
    most = min(most, parallel or most)
    if workers > 1:
        at_once = min(most, int(find_capacity().total("GPU")) // workers or parallel or 1)
        return Slots(at_once) if at_once > 1 else None
    return None if most == 1 and not is_on_cluster() else find_slots(most, bytes_each())


def size_replicas(
    capacity: Capacity, least: int, most: int | None, gpus: float | None, threads: int | None, *, on_cluster: bool
) -> tuple[int, float, int]:
    """Fill in what was not given of a served engine's most replicas, and of the GPUs and threads of each."""
    gpus = gpus or (1 if capacity.total("GPU") else 0)
    most = most or max(1, least, capacity.room_for("GPU", gpus) if gpus else 0)
    return most, gpus, threads or (1 if on_cluster or gpus else max(1, int(capacity.total("CPU")) // most))
