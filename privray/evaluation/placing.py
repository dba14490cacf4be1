"""Run a measurement where its model fits: on a cluster, each task gets as many GPUs as the weights need."""

import json
from collections.abc import Callable, Sequence
from typing import TypeVar

from privray.models.source import ModelSource
from privray.runtime.capacity import find_capacity
from privray.runtime.placement import gpus_for, is_on_cluster
from privray.runtime.tasks import placed

Result = TypeVar("Result")

_VALUE_BYTES = {"bf16": 2, "fp32": 4}


def placed_for(
    source: ModelSource | None, calls: Sequence[Callable[[], Result]], precision: str | None = None
) -> list[Result]:
    """With no `precision`, the weights are held as they are stored. On one machine, a call sees all its GPUs."""
    if source is None or not is_on_cluster() or not find_capacity().largest("GPU"):
        return placed(calls)
    return placed(calls, gpus_for(source.name, weight_bytes(source, precision)))


def weight_bytes(source: ModelSource, precision: str | None) -> float:
    folder = source.weights.folder
    stored = max(sum(file.stat().st_size for file in folder.glob(kind)) for kind in ("*.safetensors", "*.bin"))
    if precision is None:
        return stored
    config = json.loads((folder / "config.json").read_bytes())
    is_fp32 = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return stored * _VALUE_BYTES[precision] / (4 if is_fp32 else 2)
