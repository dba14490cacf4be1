"""Whether a step's workers can be had, and whether its model fits them. No weights are downloaded."""

from collections.abc import Callable
from typing import Any

from privray.generation.protocols import choose_engine, require_divisible
from privray.jobs.steps import Step
from privray.models.lora import DEFAULT_RANK
from privray.models.sizing import ModelSize
from privray.runtime.capacity import Capacity, find_capacity, live_capacity
from privray.runtime.errors import InputError
from privray.runtime.locations import is_url
from privray.runtime.placement import Workers, describe_gpu, find_workers, size_pools
from privray.workflows.align.options import RUN_OPTIONS
from privray.workflows.model_config import read_config

# Where there is no cluster to ask, each GPU is taken to have this much.
ASSUMED_GPU_BYTES = 80 << 30
# The step that will write a location, if any will.
Maker = Callable[[str], Step | None]


def require_room(step: Step, maker: Maker, gpus: int | None = None) -> dict[str, Any]:
    """Give `workers` and `bytes_each`, where they apply. With `gpus`, so many are assumed, and Ray is not asked."""
    try:
        if step.command in RUN_OPTIONS:
            return _training(step.options, _config(step.options.model, step.options.revision, maker), gpus)
        if step.command in ("sweep", "audit instances"):
            alone = step.options.model_copy(update={"workers": step.options.workers or 1})
            return _training(alone, _config(alone.model, alone.revision, maker), gpus)
        if step.command == "synth" and not is_url(step.options.generator):
            return _generating(step.options, _config(step.options.generator, step.options.revision, maker), gpus)
    except InputError as error:
        raise InputError(f"step {step.name}: {error}") from None
    return {"workers": None, "bytes_each": None}


def _config(name: str, revision: str | None, maker: Maker) -> Any:
    def base_of(model: str) -> tuple[str, str | None] | None:
        step = maker(model)
        if step and step.takes("run") and step.options.run != model:
            return step.options.run, None
        is_trained = step and step.takes("model") and step.options.model != model
        return (step.options.model, step.options.revision) if step and is_trained else None

    return read_config(name, revision, base_of)


def _training(options: Any, config: Any, gpus: int | None) -> dict[str, Any]:
    workers = Workers(options.workers or gpus, 1, ASSUMED_GPU_BYTES, True) if gpus else find_workers(options.workers)
    if gpus and workers.count > gpus:
        raise InputError(f"--workers {workers.count} needs as many GPUs, but the spec is for {gpus}")
    is_bf16 = options.precision == "bf16" or (options.precision is None and workers.has_bf16)
    size, shape = ModelSize.of(config), options.pass_shape(workers.count, workers.row_tokens, is_bf16=is_bf16)
    rank, recompute = shape.lora_rank, size.fit(shape, workers.gpu_memory, options.activation_checkpointing)[0]

    def needed(count: int = workers.count, rank: int = rank, recompute: bool = recompute, nf4: bool = False) -> int:
        changed = shape._replace(workers=count, lora_rank=rank, quantized=nf4 or shape.quantized)
        return size.to_train(changed, recompute)

    room = workers.gpu_memory or _ram_for(workers.cpus_each)
    if needed() > room:
        most = gpus or int(find_capacity().total("GPU"))
        enough = next((count for count in range(workers.count, 513) if needed(count) <= room), None)
        cures = []
        if enough and workers.use_gpu:
            cures.append(f"--workers {enough}" + (f" (Ray can have {most} GPUs)" if enough > most else ""))
        if needed(recompute=True) <= room:
            cures.append("--activation-checkpointing")
        if needed(rank=rank or DEFAULT_RANK) <= room:
            cures.append("--lora")
        elif needed(rank=rank or DEFAULT_RANK, nf4=True) <= room:
            cures.append("--quantize nf4")
        raise InputError(
            f"{options.model} needs about {_gib(needed())} on each of {workers.count} worker(s), which have "
            f"{_gib(room)}; use {' or '.join(cures) or 'a smaller model, or larger nodes'}"
        )
    return {"workers": workers.count, "bytes_each": needed()}


def _generating(options: Any, config: Any, gpus: int | None) -> dict[str, Any]:
    engine, size = "vllm" if gpus else choose_engine(options.engine, options.tensor_parallel), ModelSize.of(config)
    require_divisible(config.get_text_config(), options.tensor_parallel)
    capacity = Capacity([({"GPU": gpus, "CPU": 8 * gpus}, 1)]) if gpus else find_capacity()
    pool = size_pools(capacity, engine, options.min_actors, options.max_actors, options.tensor_parallel)[0]
    room = ASSUMED_GPU_BYTES if gpus else describe_gpu()[0] if pool.gpus else _ram_for(pool.threads)
    value_bytes = 2 if pool.gpus else 4
    needed = size.to_generate(options.tensor_parallel, value_bytes)
    if needed > room:
        enough = pool.gpus and next((gpus for gpus in (2, 4, 8) if size.to_generate(gpus, 2) <= room), None)
        cure = f"--tensor-parallel {enough}" if enough else "a smaller generator, or a server's URL"
        raise InputError(f"{options.generator} needs about {_gib(needed)} where there is {_gib(room)}; use {cure}")
    return {"workers": pool.most, "bytes_each": needed}


def _ram_for(cpus: float) -> float:
    """A process's share of the roomiest live node, by its share of the cores."""
    nodes = [node for node, _ in live_capacity().nodes if node.get("CPU", 0) >= cpus]
    shares = ((node.get("memory", 0) + node.get("object_store_memory", 0)) * cpus / node["CPU"] for node in nodes)
    return max(shares, default=float("inf"))


def _gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
