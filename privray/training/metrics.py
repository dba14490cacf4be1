"""`metrics.jsonl`: one object for each step."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

from privray.runtime.storage import write_atomically


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def rewind(path: Path, step: int) -> None:
    """Forget the steps after a checkpoint, which are about to be taken again."""
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in read_metrics(path) if row["step"] <= step))


def peak_memory(on_gpu: bool) -> int:
    """The most that this worker has held, in bytes: on its GPU, or else in RAM."""
    if on_gpu:
        import torch

        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
