"""Sharded checkpoints of the trainable weights and the optimizer. This is a stored format.

`checkpoints/STAGE-STEP/` has two files from each of N workers. `R-of-N.bin` holds that worker's rows of each tensor, as
float32, and `R-of-N.json` gives each piece's start, size and checksum. A checkpoint counts once all N indexes are
there. Version 1 was written by torch.distributed.checkpoint, and counts once it has its `.metadata`.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_hexdigest

from privray.models.sharding import ShardedModel, local
from privray.runtime.errors import PrivRayError
from privray.runtime.locations import copy_file, is_remote, read_parts, remove_folder
from privray.runtime.storage import files_under, partial_path, publish

FORMAT_VERSION = 2
# The weights that a run would keep if it ended now. They have no optimizer state.
BEST = "best"
_INDEX = re.compile(r"\d+-of-(\d+)\.json")
_TENSORS_AT_ONCE = 8


class Uploads:
    """Sends checkpoints to a store while training goes on, one at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def start(self, send: Callable[[], None]) -> None:
        self._last = self._thread.submit(send)

    def wait(self) -> None:
        if last := self._last:
            self._last = None
            last.result()


def _state(model: ShardedModel, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    # AdamW makes a weight's state at its first gradient, which some never get. The loader fills tensors in place.
    for weight in model.trainable.values():
        if optimizer and not optimizer.state[weight]:
            optimizer.state[weight] = {
                "step": torch.zeros((), device=model.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
    return {
        "weights": {name: weight.detach() for name, weight in model.trainable.items()},
        "optimizer": {name: optimizer.state[weight] for name, weight in model.trainable.items()} if optimizer else {},
    }


def _tensors(state: dict[str, Any], start: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in state.items():
        yield from _tensors(value, f"{start}{name}/") if isinstance(value, dict) else [(start + name, value)]


def save(
    folder: Path,
    stage: str,
    step: int,
    model: ShardedModel,
    optimizer: torch.optim.Optimizer | None,
    uploads: Uploads,
    wait_for_metrics: Callable[[], None] = lambda: None,
) -> None:
    """Training waits only for a disk. Weights that count must find their steps' metrics there, so those go first."""
    target, name = folder / f"{stage}-{step}", f"{model.rank}-of-{model.workers}"
    written = target if is_remote(target) else partial_path(target)
    uploads.wait()
    # An earlier attempt's pieces must not complete this one.
    if model.rank == 0:
        remove_folder(written)
    dist.barrier()
    if not is_remote(target):
        written.mkdir(parents=True, exist_ok=True)
        _write(written, name, _state(model, optimizer), is_first=model.rank == 0)
        dist.barrier()
        if model.rank == 0:
            wait_for_metrics()
            # A resumed run may save its best weights for the same step again.
            remove_folder(target)
            publish(written, target)
            _remove_older(target)
        dist.barrier()
        return
    waiting = tempfile.TemporaryDirectory()
    _write(Path(waiting.name), name, _state(model, optimizer), is_first=model.rank == 0)

    def send() -> None:
        with waiting:
            copy_file(Path(waiting.name, f"{name}.bin"), target / f"{name}.bin")
            wait_for_metrics()
            copy_file(Path(waiting.name, f"{name}.json"), target / f"{name}.json")
        # Whichever worker ends last finds it whole.
        if _is_whole(files_under(target)):
            _remove_older(target)

    uploads.start(send)


def _write(folder: Path, name: str, state: dict[str, Any], *, is_first: bool) -> None:
    """Only one tensor is in host memory at a time."""
    pieces = {}
    with (folder / f"{name}.bin").open("wb") as file:
        for key, tensor in _tensors(state):
            # Every worker has all of a tensor that is not sharded.
            if is_first or isinstance(tensor, DTensor):
                values = local(tensor).to("cpu", torch.float32).reshape(-1).numpy()
                pieces[key] = (file.tell(), values.nbytes, xxh3_64_hexdigest(values.data))
                file.write(values.data)
    (folder / f"{name}.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "pieces": pieces}))


def _remove_older(target: Path) -> None:
    for other in set(target.parent.iterdir()) - {target}:
        if other.name.startswith(BEST) == target.name.startswith(BEST):
            remove_folder(other)


def _is_whole(names: list[str]) -> bool:
    counts = [int(found[1]) for name in names if (found := _INDEX.fullmatch(name))]
    return bool(counts) and len(counts) == counts[0]


def latest(folder: Path, stage: str) -> int:
    found = (path for path in folder.iterdir() if path.name.startswith(f"{stage}-")) if folder.is_dir() else ()
    whole = (path for path in found if _is_whole(files_under(path)) or (path / ".metadata").exists())
    return max((int(path.name.rpartition("-")[2]) for path in whole), default=0)


def restore(folder: Path, stage: str, model: ShardedModel, optimizer: torch.optim.Optimizer | None) -> int:
    """Load the stage's latest checkpoint, from any number of workers. Gives its step, or 0 if there is none."""
    if step := latest(folder, stage):
        place, state = folder / f"{stage}-{step}", _state(model, optimizer)
        if (place / ".metadata").exists():
            _read_first_format(place, state)
        else:
            with _unless_damaged(place, ValueError, KeyError, TypeError, FileNotFoundError):
                _read(place, state, model)
    return step


@contextmanager
def _unless_damaged(place: Path, *signs: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except signs:
        raise PrivRayError(f"the checkpoint {place} is damaged; put back a copy, or delete it to go without") from None


def _read(place: Path, state: dict[str, Any], model: ShardedModel) -> None:
    count = sum(bool(_INDEX.fullmatch(name)) for name in files_under(place))
    with ThreadPoolExecutor(_TENSORS_AT_ONCE) as pool:
        indexes = list(
            pool.map(lambda rank: json.loads((place / f"{rank}-of-{count}.json").read_bytes()), range(count))
        )
        if any(index["format_version"] > FORMAT_VERSION for index in indexes):
            raise PrivRayError(f"the checkpoint {place} is from a newer PrivRay; upgrade to resume it")

        def fetch(key: str, start: int, size: int) -> bytearray:
            """Give these bytes of the whole tensor, whose pieces lie end to end in the order of their workers."""
            found, before = bytearray(), 0
            for rank, index in enumerate(indexes):
                at, length, checksum = index["pieces"].get(key, (0, 0, None))
                if length and before < start + size and start < before + length:
                    piece = b"".join(read_parts(place / f"{rank}-of-{count}.bin", at, length))
                    if xxh3_64_hexdigest(piece) != checksum:
                        raise ValueError
                    found += memoryview(piece)[max(0, start - before) : start + size - before]
                before += length
            return found

        tensors = [(key, tensor) for key, tensor in _tensors(state) if local(tensor).numel()]
        for first in range(0, len(tensors), _TENSORS_AT_ONCE):
            some = tensors[first : first + _TENSORS_AT_ONCE]
            fetched = [pool.submit(fetch, key, *_own_bytes(tensor, model)) for key, tensor in some]
            for (_, tensor), values in zip(some, fetched, strict=True):
                own = local(tensor)
                own.copy_(torch.from_numpy(np.frombuffer(values.result(), np.float32).reshape(own.shape)))


def _own_bytes(tensor: Tensor, model: ShardedModel) -> tuple[int, int]:
    """Give where this worker's part starts in the whole tensor, and its size. FSDP shards by rows, as `chunk` does."""
    if not isinstance(tensor, DTensor):
        return 0, 4 * tensor.numel()
    rows_each = -(-len(tensor) // model.workers)
    return 4 * model.rank * rows_each * (tensor.numel() // len(tensor)), 4 * local(tensor).numel()


def _read_first_format(place: Path, state: dict[str, Any]) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    if not any("language_model." in name for name in FsspecReader(str(place)).read_metadata().state_dict_metadata):
        # Earlier releases loaded Qwen3.5 and Llama 4 without their vision towers, under shorter names.
        state = {
            part: {name.replace("language_model.", ""): own for name, own in state[part].items()} for part in state
        }
    with _unless_damaged(place, dcp.CheckpointException):
        dcp.load(state, checkpoint_id=str(place))
