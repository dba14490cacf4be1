"""Run the loop on Ray Train workers: NCCL on GPUs, gloo on CPUs."""

import logging
import signal
from dataclasses import dataclass
from pathlib import Path

from privray.runtime.cluster import connect
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.training.plan import TrainingPlan
from privray.training.progress import showing

# By default glibc gives each large tensor back to the kernel, and faults it in again at the next layer.
# Keeping the memory, in huge pages, avoids that; with the small-block caches off, it does not fragment.
_MALLOC = {
    "hugetlb": 1,
    "mmap_max": 0,
    "trim_threshold": 1 << 46,
    "arena_max": 1,
    "tcache_count": 0,
    "mxfast": 0,
}
CPU_ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


@dataclass(frozen=True)
class Workers:
    count: int
    cpus_each: float
    gpu_memory: int | None = None
    has_bf16: bool = False

    @property
    def use_gpu(self) -> bool:
        return self.gpu_memory is not None


def find_workers(requested: int | None) -> Workers:
    """By default one worker for each GPU, or else a single one. Together they get every core."""
    connect()
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    count = requested or gpus or 1
    if gpus:
        if count > gpus:
            raise InputError(f"--workers {count} needs as many GPUs, but Ray has {gpus}")
        cpus = min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))
        memory, has_bf16 = ray.get(ray.remote(num_gpus=1)(_describe_gpu).remote())
        if memory is None:
            raise InputError("Ray sees a GPU, but this torch has no CUDA; reinstall it, or set CUDA_VISIBLE_DEVICES=")
        return Workers(count, cpus, memory, has_bf16)
    cores = [node.get("CPU", 0) for node in nodes]
    shares: list[float] = [*range(int(max(cores)), 0, -1), *(0.5**halvings for halvings in range(1, 8))]
    fitting = [share for share in shares if sum(have // share for have in cores) >= count]
    if not fitting:
        raise InputError(f"--workers {count} is too many for Ray's {sum(cores):g} CPUs")
    return Workers(count, fitting[0])


def _describe_gpu() -> tuple[int | None, bool]:
    import torch

    if not torch.cuda.is_available():
        return None, False
    return torch.cuda.get_device_properties(0).total_memory, torch.cuda.is_bf16_supported(False)


def launch(plan: TrainingPlan, workers: Workers, scratch: Path) -> None:
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchConfig, TorchTrainer

    def work() -> None:
        import ray.train.torch
        import torch

        from privray.training.loop import train

        # Ray gives a worker one thread unless told otherwise.
        torch.set_num_threads(max(1, int(workers.cpus_each)))
        train(plan, ray.train.torch.get_device())

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    resources = {"CPU": workers.cpus_each} | ({"GPU": 1} if workers.use_gpu else {})
    environment = {} if workers.use_gpu else {"env_vars": CPU_ALLOCATOR}
    trainer = TorchTrainer(
        work,
        scaling_config=ScalingConfig(
            num_workers=workers.count, use_gpu=workers.use_gpu, resources_per_worker=resources
        ),
        torch_config=TorchConfig(backend="nccl" if workers.use_gpu else "gloo"),
        run_config=RunConfig(name="train", storage_path=str(scratch), worker_runtime_env=environment),
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with showing(plan.progress_file):
            trainer.fit()
    except TrainingFailedError as error:
        cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
        other_settings = f", or train on {plan.out} with other settings" if plan.flip_probability else ""
        raise PrivRayError(
            f"training stopped: {first_line(cause)}. At no new cost, add --resume to go on{other_settings}"
        ) from error
    except SystemExit:
        # Ray Train answers Ctrl-C by exiting with code 0, and leaves that handler in place.
        raise PrivRayError("training was interrupted; add --resume to go on") from None
    finally:
        if signal.getsignal(signal.SIGINT) is not on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)
