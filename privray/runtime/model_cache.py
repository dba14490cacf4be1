"""This node's copies of the models that are on a store. Past a limit, those used longest ago make room."""

import fcntl
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from privray.runtime.errors import InputError

LIMIT = "PRIVRAY_MODEL_CACHE_GIB"
_DEFAULT_GIB = 100
# A library may open a copy's files at any time, so a process holds each one that it has asked for until it ends.
_held: dict[Path, IO[str]] = {}


def cached(name: str, size: int, download: Callable[[Path], None]) -> Path:
    """The copy of this name. If there is none, `download` fills a folder with its `size` bytes."""
    root = user_cache_path("privray") / "models"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy, limit = root / name, _limit()
    if copy not in _held:
        _held[copy] = copy.with_suffix(".used").open("a")
    fcntl.flock(_held[copy], fcntl.LOCK_SH)
    os.utime(_held[copy].fileno())
    with copy.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not copy.exists():
            _evict(root, limit - size)
            (stage := copy.with_suffix(".partial")).mkdir(exist_ok=True)
            download(stage)
            stage.rename(copy)
    return copy


def _limit() -> float:
    # A pod is ended for passing its own limit on disk, which the file system does not show.
    try:
        return float(os.environ.get(LIMIT) or _DEFAULT_GIB) * 2**30
    except ValueError:
        raise InputError(f"{LIMIT} should be a number") from None


def _evict(root: Path, room: float) -> None:
    """Delete copies until the rest fit in `room`, or are all in use."""
    sizes = {folder: _size(folder) for folder in root.iterdir() if folder.is_dir()}
    for folder in sorted(sizes, key=_last_use):
        if sum(sizes.values()) <= room:
            return
        with folder.with_suffix(".used").open("a") as used, suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(used, fcntl.LOCK_EX | fcntl.LOCK_NB)
            del sizes[folder]
            # Renamed first, so that a kill cannot leave half a model under its name.
            shutil.rmtree(folder.rename(folder.with_suffix(".partial")))


def _size(folder: Path) -> int:
    # Another process may be renaming or removing it.
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


def _last_use(folder: Path) -> float:
    return used.stat().st_mtime if (used := folder.with_suffix(".used")).exists() else 0
