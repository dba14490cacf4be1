"""TensorBoard, MLflow and Weights & Biases, and a Python caller's callbacks.

They are fed from the public `metrics.jsonl` alone.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from privray.runtime.cluster import environment, silence_telemetry
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.training.progress import read_metrics

Rows = list[dict[str, Any]]
Send = Callable[[Rows], None]
_POLL_SECONDS = 5


@contextmanager
def _tensorboard(place: str, name: str, settings: dict[str, Any]) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(rows: Rows) -> None:
        for row in rows:
            for key, value in _figures(row).items():
                writer.add_scalar(key, value, row["step"])
        writer.flush()

    with SummaryWriter(f"{place or 'tensorboard'}/{name}", purge_step=0) as writer:
        writer.add_text("settings", "".join(f"    {key}: {value}\n" for key, value in settings.items()))
        yield send


@contextmanager
def _mlflow(place: str, name: str, settings: dict[str, Any]) -> Iterator[Send]:
    # The client itself, as `start_run` would add the user, the script's path and the machine's figures.
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, title = MlflowClient(place or None), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "privray"
    experiment = client.get_experiment_by_name(title)
    run = client.create_run(experiment.experiment_id if experiment else client.create_experiment(title), run_name=name)
    client.log_batch(run.info.run_id, params=[Param(key, str(value)) for key, value in settings.items()])

    def send(rows: Rows) -> None:
        now = int(1000 * time.time())
        client.log_batch(
            run.info.run_id, [Metric(k, v, now, row["step"]) for row in rows for k, v in _figures(row).items()]
        )

    yield send
    client.set_terminated(run.info.run_id)


@contextmanager
def _wandb(place: str, name: str, settings: dict[str, Any]) -> Iterator[Send]:
    with environment({"WANDB_ERROR_REPORTING": "false"}):
        import wandb

        # By default it uploads the command line and the console, which name private files and counts.
        off = {"x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "disable_code", "silent"}
        quiet = wandb.Settings(console="off", x_save_requirements=False, program="privray", **dict.fromkeys(off, True))
        run = wandb.init(project=place or None, name=name, config=settings, settings=quiet, reinit="create_new")

    def send(rows: Rows) -> None:
        for row in rows:
            run.log(_figures(row), row["step"])

    yield send
    run.finish()


@contextmanager
def _trainer_callback(callback: Any, out: Path, settings: dict[str, Any], steps: int) -> Iterator[Send]:
    """transformers' events, with the run's settings for `args`. It is given no model: that lives on the workers."""
    from transformers import TrainerControl, TrainerState

    args, state = SimpleNamespace(output_dir=str(out), **settings), TrainerState(max_steps=steps)

    def fire(event: str, **values: Any) -> None:
        control = TrainerControl()
        control = getattr(callback, event)(args, state, control, **values) or control
        if control.should_training_stop and state.global_step < steps:
            warn(f"{type(callback).__name__} asked to stop, but a callback cannot steer a run; use max_steps.")

    def send(rows: Rows) -> None:
        for row in rows:
            logs = {
                re.sub("^validation_", "eval_", key.replace("gradient_norm", "grad_norm")): value
                for key, value in row.items()
                if key != "step" and isinstance(value, int | float)
            }
            state.global_step = row["step"]
            state.log_history.append(logs | {"step": row["step"]})
            fire("on_step_end")
            fire("on_log", logs=logs)
            if held_out := {key: value for key, value in logs.items() if key.startswith("eval_")}:
                fire("on_evaluate", metrics=held_out)

    fire("on_train_begin")
    yield send
    fire("on_train_end")


@contextmanager
def _function(callback: Callable[[dict[str, Any]], object]) -> Iterator[Send]:
    def send(rows: Rows) -> None:
        for row in rows:
            callback(row)

    yield send


_CALLBACKS: ContextVar[Sequence[Any]] = ContextVar("callbacks", default=())


@contextmanager
def listening(callbacks: Sequence[Any]) -> Iterator[None]:
    """Let these hear of each step of the block's runs. As in transformers, a class stands for one instance."""
    if not isinstance(callbacks, list | tuple) or not all(callable(c) or hasattr(c, "on_log") for c in callbacks):
        raise InputError("callbacks should be a list of TrainerCallbacks, or of functions that take a step's metrics")
    before = _CALLBACKS.set([callback() if isinstance(callback, type) else callback for callback in callbacks])
    try:
        yield
    finally:
        _CALLBACKS.reset(before)


_SINKS = {"tensorboard": _tensorboard, "mlflow": _mlflow, "wandb": _wandb}


def require_sinks(given: list[str]) -> list[tuple[str, str]]:
    found = [(name.strip().lower(), place) for name, _, place in (one.partition("=") for one in given)]
    for name, _ in found:
        if name not in _SINKS:
            raise InputError("--report-to takes tensorboard[=FOLDER], mlflow[=URI] or wandb[=PROJECT]")
        if find_spec(name) is None:
            raise InputError(f"--report-to {name} needs `pip install {name}`")
    return found


@contextmanager
def reporting(
    given: list[str], metrics: Path, settings: dict[str, Any], *, live: bool, steps: int = 0
) -> Iterator[None]:
    """A sink notes when each step arrives. Where timing is secret, it is not `live`, and gets them all at the end."""
    silence_telemetry()
    ended = threading.Event()
    out = metrics.parent
    sinks = [(f"--report-to {name}", _SINKS[name](place, out.name, settings)) for name, place in require_sinks(given)]
    for own in _CALLBACKS.get():
        sink = _trainer_callback(own, out, settings, steps) if hasattr(own, "on_log") else _function(own)
        sinks.append((f"callback {getattr(own, '__name__', type(own).__name__)}", sink))
    threads = [threading.Thread(target=_follow, args=(*sink, metrics, ended), daemon=True) for sink in sinks]
    for thread in threads if live else ():
        thread.start()
    try:
        yield
    finally:
        ended.set()
    for thread in () if live else threads:
        thread.start()
    for thread in threads:
        thread.join()


def _follow(name: str, sink: AbstractContextManager[Send], metrics: Path, ended: threading.Event) -> None:
    try:
        with sink as send:
            sent, is_last = 0, False
            while not is_last:
                is_last = ended.wait(_POLL_SECONDS)
                if rows := [row for row in read_metrics(metrics) if row["step"] > sent]:
                    sent = rows[-1]["step"]
                    send(rows)
    except Exception as error:
        # Training was paid for, and goes on. The message might hold the address's password.
        warn(f"{name} failed with {type(error).__name__}; the figures are in {metrics}.")


def _figures(row: dict[str, Any]) -> dict[str, float]:
    return {f"{row['stage']}/{k}": float(v) for k, v in row.items() if k != "step" and isinstance(v, int | float)}
