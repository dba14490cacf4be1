"""The loop on Ray Train's workers, which Ray restarts from our checkpoints after a worker or a node is lost."""

import logging
import os
import secrets
import signal
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, UserCallback
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend

from privray.runtime.cluster import kept_logs
from privray.runtime.console import warn
from privray.runtime.errors import PrivRayError, first_line, root_cause
from privray.runtime.locations import is_remote
from privray.runtime.placement import Workers
from privray.runtime.process import CPU_ALLOCATOR, thread_variables
from privray.training.checkpoints import latest
from privray.training.plan import TrainingPlan
from privray.training.progress import following, showing

_RESTARTS_IN_A_ROW = 3
_NCCL_SAYS_WHY = {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")


class _PeerLostError(Exception):
    """A collective failed, as it does on the workers that are left when one is lost."""


class _FewerWorkersError(Exception):
    """The cluster has no room left for as many workers, and cannot get it."""


def train_on_ray(plan: TrainingPlan, workers: Workers, scratch: Path) -> None:
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    resources = {"CPU": workers.cpus_each} | ({"GPU": 1} if workers.use_gpu else {})
    variables = thread_variables(workers.cpus_each) | (_NCCL_SAYS_WHY if workers.use_gpu else CPU_ALLOCATOR)
    on_interrupt = signal.getsignal(signal.SIGINT)
    # Only Ray's own notes, word of each loss, and the file where the workers meet go here.
    with tempfile.TemporaryDirectory(dir=None if is_remote(scratch) else scratch) as notes:
        trainer = TorchTrainer(
            lambda: _work(plan),
            scaling_config=ScalingConfig(
                num_workers=workers.count, use_gpu=workers.use_gpu, resources_per_worker=resources
            ),
            torch_config=_torch_config("nccl" if workers.use_gpu else "gloo", notes),
            run_config=RunConfig(
                name="train",
                storage_path=notes,
                worker_runtime_env={"env_vars": variables},
                failure_config=FailureConfig(max_failures=-1),
                callbacks=[_OnlyAfterALoss(plan, workers, losses := Path(notes, "losses"))],
            ),
        )
        try:
            with following(losses, warn), showing(plan.progress_file if plan.shows_progress else None):
                trainer.fit()
            return
        except TrainingFailedError as error:
            cause = getattr(error, "controller_failure", error)
        except SystemExit:
            # Ray Train answers Ctrl-C by exiting with code 0, and leaves that handler in place.
            raise PrivRayError("it was interrupted") from None
        finally:
            if signal.getsignal(signal.SIGINT) is not on_interrupt:
                signal.signal(signal.SIGINT, on_interrupt)
    if not isinstance(cause, _FewerWorkersError):
        raise PrivRayError(first_line(cause) + kept_logs(str(cause).partition("\n")[2])) from cause
    train_on_ray(plan, replace(workers, count=cause.args[0]), scratch)


def _work(plan: TrainingPlan) -> None:
    from privray.training.loop import train

    try:
        train(plan, get_device())
    except RuntimeError as error:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if isinstance(error, dist.DistError) or (type(error) is RuntimeError and modules.intersection(_COLLECTIVES)):
            raise _PeerLostError(root_cause(error)) from error
        # Ray sends the error to its controller without its frames.
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
        raise


class _OnlyAfterALoss(UserCallback):
    """Ray would restart after any failure. Most would only happen again, and under DP-SGD spend a step each time.

    This runs in Ray Train's controller, where an error ends the run.
    """

    def __init__(self, plan: TrainingPlan, workers: Workers, losses: Path) -> None:
        self._plan, self._workers, self._losses = plan, workers, losses
        self._setbacks: Counter[tuple[int, ...]] = Counter()

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if not isinstance(error, _PeerLostError) and not type(error).__module__.startswith("ray."):
                raise PrivRayError(f"{first_line(error)}\n{''.join(getattr(error, '__notes__', []))}")
        plan, count = self._plan, self._workers.after_a_loss().count
        reached = (len(plan.stages_left()), *(latest(plan.checkpoints, stage.name) for stage in plan.stages))
        self._setbacks[reached] += 1
        if not count or self._setbacks[reached] > _RESTARTS_IN_A_ROW:
            raise PrivRayError(_why_lost(list(worker_exceptions.values())) if count else "no worker is left")
        with self._losses.open("a") as file:
            file.write(f"a worker was lost. Training goes on from its last checkpoint, on {count} worker(s).\n")
        if count < self._workers.count:
            raise _FewerWorkersError(count)


def _why_lost(errors: list[Exception]) -> str:
    if all(isinstance(error, _PeerLostError) for error in errors):
        return f"the workers cannot reach each other; check the ports and interfaces between their nodes: {errors[0]}"
    died = next(error for error in errors if not isinstance(error, _PeerLostError))
    return f"workers keep dying, perhaps for lack of memory\n{died}"


def _torch_config(backend: str, folder: str) -> TorchConfig:
    """Torch's usual store listens on every interface, and asks for no token.

    A Ray on loopback has one machine, so its workers meet in a file in the private `folder`, and need no port.
    """
    if ray.util.get_node_ip_address() == "127.0.0.1":
        return _FileConfig(backend, folder=folder)
    return TorchConfig(backend)


@dataclass
class _FileConfig(TorchConfig):
    backend: str = "gloo"
    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: _FileConfig) -> None:
        # Several nodes on one machine may each have a disk of their own.
        if not all(worker_group.execute(os.path.isdir, backend_config.folder)):
            super().on_start(worker_group, backend_config)
            return
        # Ray may start a group again, which must not find the last one's addresses.
        worker_group.execute(_join, backend_config, f"{backend_config.folder}/{secrets.token_hex(8)}.store")


def _join(config: _FileConfig, file: str) -> None:
    _set_torch_distributed_env_vars()
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store, timeout = dist.FileStore(file, count), timedelta(seconds=config.timeout_s)
    store.set_timeout(timeout)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=count, timeout=timeout)
