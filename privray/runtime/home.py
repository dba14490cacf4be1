"""PRIVRAY_HOME, and inside it the owner's folder, where everything private that PrivRay writes goes."""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from platformdirs import user_data_path

from privray.runtime.errors import InputError


def home() -> Path:
    return Path(os.environ.get("PRIVRAY_HOME") or user_data_path("privray")).expanduser().resolve()


def owner_folder(*parts: str) -> Path:
    """A folder under the owner's folder, which only this user can enter."""
    root = home() / "owner"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    folder = root.joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises BlockingIOError if a live process holds the lock. The kernel frees it on any exit."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextmanager
def claim(out: Path) -> Iterator[Path]:
    """Hold `out` against other runs. Yields the private folder where a run for it keeps its state."""
    state = owner_folder("runs", hashlib.sha256(os.fsencode(out)).hexdigest()[:32])
    with ExitStack() as held:
        try:
            held.enter_context(_locked(state / "lock"))
        except BlockingIOError:
            raise InputError(f"--out {out} is being written by another privray process") from None
        yield state


@contextmanager
def scratch() -> Iterator[Path]:
    """A private folder that is removed afterwards, or by the next run if this one is killed."""
    root = owner_folder("scratch")
    for stale in [path for path in root.iterdir() if path.is_dir()]:
        with suppress(BlockingIOError), _locked(stale.with_suffix(".lock")):
            _remove(stale)
    folder = root / secrets.token_hex(8)
    with _locked(folder.with_suffix(".lock")):
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
