"""Start a private, silent Ray on this machine, or join the cluster that RAY_ADDRESS names."""

import atexit
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from privray.runtime.console import say
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.runtime.home import new_owner_file
from privray.runtime.storage import write_atomically

NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "VLLM_NO_USAGE_STATS": "1",
}
ONE_MACHINE = {
    # Despite its name, this makes Ray use 127.0.0.1 and not aim a socket at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    # It watches for nodes being drained, and costs seconds to start. One machine has none.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Ray would run workers below every other program, where busy cores starve them.
    "RAY_worker_niceness": "0",
    # On busy cores Serve would give up on its proxy.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}
# A private Ray has no dashboard to report to, and on CPUs each wake-up stalls all of a model's threads.
_FEWER_TIMERS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Nobody reads what the log monitor finds, and it would list the log folder ten times a second.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "3600",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}
# Where a library keeps a variable that it read on import, and what it would have kept for our value.
# The other variables are read at each use, or matter only in the processes that Ray starts.
_KEPT_AT_IMPORT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
    "HF_HUB_DISABLE_TELEMETRY": ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
    "MLFLOW_DISABLE_TELEMETRY": ("mlflow.telemetry.client", "_MLFLOW_TELEMETRY_CLIENT", None),
}


# The folders of the private Rays that this process has started.
_own_roots: list[Path] = []
_TRIES_TO_START, _LOG_END = 3, 20_000


def _impose(variables: dict[str, str]) -> None:
    """On this process and its children, and on libraries that the caller has imported already."""
    os.environ.update(variables)
    for variable, (module, name, value) in _KEPT_AT_IMPORT.items():
        if variable in variables and module in sys.modules:
            setattr(sys.modules[module], name, value)


def silence_telemetry() -> None:
    _impose(NO_TELEMETRY)


def connect(address: str | None = None) -> None:
    """Make sure that this process has a Ray. One that it starts lasts until the process ends."""
    silence_telemetry()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS")
    if (address or "").lower().startswith("http"):
        raise InputError("RAY_ADDRESS names Ray's Jobs API; run this through `privray submit`, or unset it")
    if not address:
        _impose(ONE_MACHINE)
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address:
        try:
            ray.init(address=address, **quiet)
        except ConnectionError as error:
            raise PrivRayError(f"no Ray cluster answers at {address}") from error
        return

    for tries_left in reversed(range(_TRIES_TO_START)):
        try:
            _start_here(quiet)
            return
        # Ray's own timeout is a bare Exception. Its 30 s cannot be changed, but a later try finds its files cached.
        except Exception as error:
            if not (tries_left and "timed out" in str(error)):
                raise PrivRayError(
                    f"Ray did not start: {first_line(error).partition('. ')[0].rstrip('.')}. "
                    "Try again when this machine is less busy, or name a running cluster in RAY_ADDRESS"
                ) from error
            say("Ray is slow to start on this machine. Trying again.")


def _start_here(options: dict[str, Any]) -> None:
    import ray

    # Ray opens its own folder to all users, so that goes inside a 0700 one. Sockets need a short path.
    root = Path(tempfile.mkdtemp(prefix="privray-", dir="/tmp"))
    atexit.register(_stop, root)
    _own_roots.append(root)
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray would keep to the token of one that the caller has started and stopped, while its processes took ours.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    try:
        with environment(_FEWER_TIMERS | private_home(root)):
            _on_a_lasting_thread(
                partial(ray.init, address="local", include_dashboard=False, _temp_dir=str(root / "ray"), **options)
            )
    except Exception:
        _stop(root)
        raise


def kept_logs(details: str = "") -> str:
    """Save `details` and the ends of the workers' logs, which a private Ray deletes. Gives words that say where."""
    logs = (file for root in _own_roots for file in root.glob("ray/session_latest/logs/worker-*"))
    ends = (f"== {file.name}\n{file.read_text(errors='replace')[-_LOG_END:]}" for file in logs if file.stat().st_size)
    try:
        write_atomically(file := new_owner_file("failures", ".log"), "\n".join([details, *ends]))
    except (OSError, PrivRayError):
        return ""
    return f" (more is in {file})"


def has_callers_cluster() -> bool:
    """Say whether the caller has named a Ray, or has started one."""
    ray = sys.modules.get("ray")
    return bool(os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized() and not _own_roots))


def private_home(root: Path) -> dict[str, str]:
    """Make `root` a home for Ray's processes. Gives their variables."""
    # Ray asks the clouds' metadata addresses who hosts it, unless this file is in its home.
    (root / "ray_bootstrap_config.yaml").write_text("{}")
    # They must still find user-installed packages and cloud credentials.
    for name in (".aws", ".cache", ".config"):
        (root / name).symlink_to(Path.home() / name)
    return {"HOME": str(root), "PYTHONUSERBASE": site.getuserbase()}


def _on_a_lasting_thread(start: Callable[[], object]) -> None:
    """Linux ends Ray's processes when the thread that started them ends, not the process."""
    if threading.current_thread() is threading.main_thread():
        start()
        return
    started: Future[object] = Future()

    def start_and_stay() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=start_and_stay, daemon=True).start()
    started.result()


def _stop(root: Path) -> None:
    import ray  # isort: skip
    import psutil  # Ray brings its own.

    ray.shutdown()
    # Ray forgets the processes of a start that failed. Each names our folder on its command line.
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(str(root) in word for word in process.cmdline()):
                process.kill()
    shutil.rmtree(root, ignore_errors=True)


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
