"""Run the loop in this process, or on Ray Train workers: NCCL on GPUs, gloo on CPUs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from privray.runtime.cluster import environment
from privray.runtime.errors import PrivRayError, first_line
from privray.runtime.placement import Workers
from privray.training.plan import ReleasedVotes, TrainingPlan
from privray.training.progress import showing


def launch(plan: TrainingPlan, workers: Workers, scratch: Path, run: Path) -> None:
    """`run` is the folder to name if it stops."""
    try:
        if workers.in_this_process:
            train_here(plan)
        else:
            from privray.training.on_ray import train_on_ray

            train_on_ray(plan, workers, scratch)
    except (PrivRayError, RuntimeError) as error:
        other = f", or train on {run} with other settings" if isinstance(plan.data, ReleasedVotes) else ""
        raise PrivRayError(
            f"training stopped: {first_line(error)}. At no new cost, add --resume to go on{other}"
        ) from error


def train_here(plan: TrainingPlan, kind: Callable[..., Any] | None = None) -> None:
    """Train as one worker, in this process. The caller's random state is left as it was."""
    import torch
    import torch.distributed as dist

    from privray.training.loop import train

    device, is_first = torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), not dist.is_initialized()
    if is_first:
        with environment({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}):
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with showing(plan.progress_file if plan.shows_progress else None), torch.random.fork_rng(devices=[]):
            train(plan, device, kind)
    finally:
        if is_first:
            dist.destroy_process_group()
