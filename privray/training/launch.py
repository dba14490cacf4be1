"""Run the loop in this process, or on Ray Train workers: NCCL on GPUs, gloo on CPUs."""

import logging
import re
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from privray.runtime.allocator import CPU_ALLOCATOR
from privray.runtime.cluster import environment
from privray.runtime.console import warn
from privray.runtime.errors import PrivRayError, first_line
from privray.runtime.locations import is_remote
from privray.runtime.threads import thread_variables
from privray.training.data import ReleasedVotes
from privray.training.plan import TrainingPlan
from privray.training.progress import showing
from privray.training.workers import Workers

_RESTARTS_IN_A_ROW = 3
# What gloo and NCCL say on the workers that are left.
_PEER_LOST = re.compile("closed by peer|reset by peer|remote process exited|Broken pipe|connectFullMesh|Read error")


class _LostError(Exception):
    pass


def launch(plan: TrainingPlan, workers: Workers, scratch: Path) -> None:
    """After a worker or a node is lost, the run goes on from its checkpoint, on as many workers as can be had.

    Any other failure would only happen again, and under DP-SGD would spend a step each time.
    """
    if workers.in_this_process:
        try:
            train_here(plan)
        except (PrivRayError, RuntimeError) as error:
            raise _stopped(plan, error) from error
        return
    setbacks: Counter[tuple[int, ...]] = Counter()
    while plan.stages_left():
        try:
            # Only Ray's own notes, and the file where the workers meet, go here.
            with tempfile.TemporaryDirectory(dir=None if is_remote(scratch) else scratch) as notes:
                _attempt(plan, workers, notes)
        except _LostError as error:
            from privray.training.checkpoints import latest

            reached = (len(plan.stages_left()), *(latest(plan.checkpoints, stage.name) for stage in plan.stages))
            setbacks[reached] += 1
            workers = workers.after_a_loss()
            if not workers.count or setbacks[reached] > _RESTARTS_IN_A_ROW:
                cause = "workers keep dying, perhaps for lack of memory" if workers.count else "no worker is left"
                raise PrivRayError(f"training stopped: {cause}. At no new cost, add --resume to go on") from error
            warn(f"a worker was lost. Training goes on from its last checkpoint, on {workers.count} worker(s).")


def train_here(plan: TrainingPlan, kind: Callable[..., Any] | None = None) -> None:
    """As one worker, in this process. The caller's random state is left as it was."""
    import torch
    import torch.distributed as dist

    from privray.training.loop import train

    device, is_first = torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), not dist.is_initialized()
    if is_first:
        with environment({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}):
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with _progress(plan), torch.random.fork_rng(devices=[]):
            train(plan, device, kind)
    finally:
        if is_first:
            dist.destroy_process_group()


def _progress(plan: TrainingPlan) -> AbstractContextManager[None]:
    return showing(plan.progress_file) if plan.shows_progress else nullcontext()


def _stopped(plan: TrainingPlan, cause: BaseException) -> PrivRayError:
    other_settings = f", or train on {plan.out} with other settings" * isinstance(plan.data, ReleasedVotes)
    return PrivRayError(f"training stopped: {first_line(cause)}. At no new cost, add --resume to go on{other_settings}")


def _is_a_loss(error: BaseException) -> bool:
    from ray.exceptions import RayError

    is_from_ray = isinstance(error, RayError) or type(error).__module__.startswith("ray.train")
    return is_from_ray or (not isinstance(error, PrivRayError) and bool(_PEER_LOST.search(str(error))))


def _attempt(plan: TrainingPlan, workers: Workers, notes: str) -> None:
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    from privray.runtime.rendezvous import torch_config

    def work() -> None:
        import ray.train.torch

        from privray.training.loop import train

        train(plan, ray.train.torch.get_device())

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    resources = {"CPU": workers.cpus_each} | ({"GPU": 1} if workers.use_gpu else {})
    variables = thread_variables(workers.cpus_each) | ({} if workers.use_gpu else CPU_ALLOCATOR)
    trainer = TorchTrainer(
        work,
        scaling_config=ScalingConfig(
            num_workers=workers.count, use_gpu=workers.use_gpu, resources_per_worker=resources
        ),
        torch_config=torch_config("nccl" if workers.use_gpu else "gloo", notes),
        run_config=RunConfig(name="train", storage_path=notes, worker_runtime_env={"env_vars": variables}),
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with _progress(plan):
            trainer.fit()
    except TrainingFailedError as error:
        causes = list(getattr(error, "worker_failures", {}).values()) or [getattr(error, "controller_failure", error)]
        cause = next((cause for cause in causes if not _is_a_loss(cause)), None)
        if cause is None:
            raise _LostError from error
        raise _stopped(plan, cause) from error
    except SystemExit:
        # Ray Train answers Ctrl-C by exiting with code 0, and leaves that handler in place.
        raise PrivRayError("training was interrupted; add --resume to go on") from None
    finally:
        if signal.getsignal(signal.SIGINT) is not on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)
