"""Output folders that appear whole or not at all, and the digests that cover them.

On a file system, a folder appears by a rename. A store has none, so there it is written in place, beside a
marker that every reader heeds, and appears when the marker is deleted.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from privray.runtime.errors import InputError, first_line
from privray.runtime.locations import (
    FILES_AT_ONCE,
    copy_files,
    is_remote,
    listing,
    locate,
    read_parts,
    remove_folder,
    written_here,
)

OWN_FILES = ".privray-"
LOCK, _MARKER = f"{OWN_FILES}lock", f"{OWN_FILES}partial"


def output_path(out: str) -> Path:
    try:
        path = locate(out)
        path.exists()
    except InputError as error:
        raise InputError(f"--out {error}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise _not_a_folder(out, error) from None
    return path


def _not_a_folder(out: object, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or first_line(error)
    return InputError(f"--out {out} cannot be created: {cause}; name a folder elsewhere")


def is_partial(folder: Path) -> bool:
    """Say whether a folder is unfinished, or is a copy of one that was."""
    return (folder / _MARKER).exists()


def is_occupied(out: Path) -> bool:
    """What an interrupted `staged` left does not count."""
    if not is_remote(out):
        return out.exists() and (not out.is_dir() or any(out.iterdir()))
    names = listing(out)
    return _MARKER not in names and (any(not name.startswith(OWN_FILES) for name in names) or out.is_file())


def require_free(out: Path) -> None:
    """Refuse an output folder that `staged` could not publish."""
    if is_occupied(out):
        raise InputError(f"--out {out} already holds something; name a new or empty folder")
    if is_remote(out):
        return
    if out.is_mount() or out == Path.cwd():
        raise InputError(f"--out {out} cannot be replaced in one step; name a new folder inside it")
    # Only trying tells, as permissions say nothing of a read-only disk or a name that is too long.
    parent = next(folder for folder in out.parents if os.path.lexists(folder))
    try:
        with tempfile.TemporaryDirectory(prefix=OWN_FILES, dir=parent) as trial:
            (trial / partial_path(out).relative_to(parent)).mkdir(parents=True)
    except OSError as error:
        raise _not_a_folder(out, error) from None


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def staged(out: Path) -> AbstractContextManager[Path]:
    """Yields a folder that becomes `out`, in one step, if the block ends well."""
    return _marked(out) if is_remote(out) else _renamed(out)


def replaced(out: Path) -> AbstractContextManager[Path]:
    """Stage a folder, in place of whatever an earlier try left."""
    remove_folder(out)
    return staged(out)


@contextmanager
def _renamed(out: Path) -> Iterator[Path]:
    remove_folder(stage := partial_path(out))
    stage.mkdir(parents=True)
    try:
        yield stage
        publish(stage, out)
    finally:
        remove_folder(stage)


@contextmanager
def _marked(out: Path) -> Iterator[Path]:
    require_free(out)
    (out / _MARKER).write_bytes(b"PrivRay has not finished writing this folder. Use nothing in it.\n")
    remove_folder(out, keep=(LOCK, _MARKER))
    try:
        yield out
    # Not on an interrupt, which may mean that another process holds the folder now.
    except Exception:
        remove_folder(out, keep=(LOCK, _MARKER))
        raise
    (out / _MARKER).unlink()


def copy_folder(source: Path, target: Path) -> None:
    copy_files(source, target, files_under(source))


def publish(stage: Path, out: Path) -> None:
    """Rename a finished file or folder into place. Syncing first makes that hold through a power cut."""
    for path in (*stage.rglob("*"), stage):
        _sync(path)
    stage.replace(out)
    _sync(out.parent)


def write_atomically(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        # An object appears whole.
        path.write_bytes(content)
        return
    try:
        (stage := partial_path(path)).write_bytes(content)
        publish(stage, path)
    finally:
        stage.unlink(missing_ok=True)


@contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that only this user can read, and that appears whole if the block ends well."""
    with written_here(path.parent) as folder:
        stage = partial_path(folder / path.name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stage.unlink(missing_ok=True)
            stage.touch(0o600)
        except OSError as error:
            raise InputError(f"--out {path} cannot be written: {error.strerror}") from None
        try:
            with stage.open("wb") as file:
                yield file
            publish(stage, folder / path.name)
        finally:
            stage.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for part in read_parts(path):
        digest.update(part)
    return f"sha256:{digest.hexdigest()}"


def file_digests(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return dict(zip(names, pool.map(lambda name: file_digest(folder / name), names), strict=True))


def files_under(folder: Path) -> list[str]:
    """Relative paths of the files in a folder, less hidden ones such as `.DS_Store`."""
    if is_remote(folder):
        names = list(listing(folder))
    else:
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sorted(name for name in names if "/." not in f"/{name}")
