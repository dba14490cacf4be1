"""Run a function on several workers, without Ray."""

import multiprocessing
import os
import runpy
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist


def on_workers(count, function, folder, backend="gloo"):
    """`function(folder)` asserts for itself, on every worker."""
    # Workers on CPUs are forks of one process that has imported the loop. CUDA does not outlive a fork.
    context = multiprocessing.get_context("forkserver" if backend == "gloo" else "spawn")
    context.set_forkserver_preload(["pytest", "privray.training.loop", "transformers.models.llama.modeling_llama"])
    given = (function.__code__.co_filename, function.__name__, folder, backend, count, dict(os.environ))
    workers = [context.Process(target=_work, args=(rank, *given), daemon=True) for rank in range(count)]
    for worker in workers:
        worker.start()
    try:
        for worker in workers:
            worker.join(timeout=400)
        assert [worker.exitcode for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()


def _work(rank, file, name, folder, backend, count, variables):
    os.environ.update(variables)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    meeting = {"init_method": f"file://{folder}/rendezvous", "timeout": timedelta(seconds=120)}
    dist.init_process_group(backend, rank=rank, world_size=count, **meeting)
    runpy.run_path(file)[name](folder)
    dist.barrier()
    dist.destroy_process_group()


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
