"""Sharded checkpoints of the trainable weights and the optimizer. One counts once its folder has its name.

This is a stored format: `checkpoints/STAGE-STEP/`, as torch.distributed.checkpoint writes it.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from privray.runtime.errors import PrivRayError
from privray.runtime.storage import partial_path, publish
from privray.training.sharding import ShardedModel

FORMAT_VERSION = 1


def _state(model: ShardedModel, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "weights": {name: weight.detach() for name, weight in model.trainable.items()},
        "optimizer": {name: optimizer.state[weight] for name, weight in model.trainable.items()},
    }


def save(folder: Path, stage: str, step: int, model: ShardedModel, optimizer: torch.optim.Optimizer) -> None:
    target = folder / f"{stage}-{step}"
    dcp.save(_state(model, optimizer), checkpoint_id=partial_path(target))
    if model.rank == 0:
        publish(partial_path(target), target)
        for older in set(folder.iterdir()) - {target}:
            shutil.rmtree(older, ignore_errors=True)
    dist.barrier()


def restore(folder: Path, stage: str, model: ShardedModel, optimizer: torch.optim.Optimizer) -> int:
    """Load the stage's latest checkpoint, from any number of workers. Gives its step, or 0 if there is none."""
    step = max((int(path.name.rpartition("-")[2]) for path in folder.glob(f"{stage}-*")), default=0)
    if step:
        # The loader fills tensors in place, and AdamW makes its own only at its first step.
        for weight in model.trainable.values():
            optimizer.state[weight] = {
                "step": torch.zeros((), device=model.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        state = _state(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"{stage}-{step}")
        if state["format_version"] > FORMAT_VERSION:
            raise PrivRayError(f"the checkpoint in {folder} is from a newer PrivRay; upgrade to resume it")
    return step
