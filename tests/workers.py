"""Run a function on several workers, without Ray."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

_WORKER = """
import datetime, runpy, sys, torch, torch.distributed as dist
file, name, folder, backend, rank, count = sys.argv[1:]
torch.set_num_threads(1)
if backend == "nccl":
    torch.cuda.set_device(int(rank))
dist.init_process_group(
    backend, init_method=f"file://{folder}/rendezvous", rank=int(rank), world_size=int(count),
    timeout=datetime.timedelta(seconds=120),
)
runpy.run_path(file)[name](__import__("pathlib").Path(folder))
dist.barrier()
dist.destroy_process_group()
"""


def on_workers(count, function, folder, backend="gloo"):
    """`function(folder)` asserts for itself, on every worker."""
    words = [sys.executable, "-c", _WORKER, function.__code__.co_filename, function.__name__, str(folder), backend]
    workers = [
        subprocess.Popen([*words, str(rank), str(count)], cwd=Path(__file__).parents[1]) for rank in range(count)
    ]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()


@contextmanager
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def train_here(monkeypatch):
    """Runs the loop in this process even in a job. Starting a Ray worker takes longer than these runs do."""
    from privray.runtime.placement import this_process

    monkeypatch.setattr("privray.workflows.align.workflow.choose_workers", lambda _: this_process())
