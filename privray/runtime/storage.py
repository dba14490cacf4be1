"""Output folders that appear whole or not at all, and the digests that cover them."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from privray.runtime.errors import InputError


def output_path(out: str) -> Path:
    if "://" in out:
        raise InputError(f"--out must be a folder on a mounted file system, not a URI: {out}")
    return Path(out).expanduser().resolve()


def is_occupied(out: Path) -> bool:
    return out.exists() and (not out.is_dir() or any(out.iterdir()))


def require_free(out: Path) -> None:
    """Refuse an output folder that `staged` could not publish."""
    if is_occupied(out):
        raise InputError(f"--out {out} already holds something; name a new or empty folder")
    if out.is_mount() or out == Path.cwd():
        raise InputError(f"--out {out} cannot be replaced in one step; name a new folder inside it")
    parent = next(folder for folder in out.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"--out {out} cannot be created: {parent} is not a writable folder")


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a hidden folder that becomes `out`, in one rename, if the block ends well."""
    stage = partial_path(out)
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        publish(stage, out)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def publish(stage: Path, out: Path) -> None:
    """Rename a finished file or folder into place. Syncing first makes that hold through a power cut."""
    for path in (*stage.rglob("*"), stage):
        _sync(path)
    stage.replace(out)
    _sync(out.parent)


def write_atomically(path: Path, text: str) -> None:
    stage = partial_path(path)
    stage.write_text(text, encoding="utf-8")
    publish(stage, path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path) -> list[str]:
    """Relative paths of the files in a folder, less hidden ones such as `.DS_Store`."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))
