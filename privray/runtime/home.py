"""PRIVRAY_HOME, and inside it the owner's folder, where everything private that PrivRay writes goes."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from platformdirs import user_data_path

from privray.runtime.errors import InputError
from privray.runtime.locations import is_remote, locate, make_folder, remove_folder
from privray.runtime.locks import locked
from privray.runtime.storage import LOCK

# A live lease is renewed every few seconds.
_ABANDONED_SECONDS = 900


def home() -> Path:
    return locate(os.environ.get("PRIVRAY_HOME") or str(user_data_path("privray")))


def owner_folder(*parts: str) -> Path:
    """A folder under the owner's folder, which only this user can enter. A store's policy must see to that."""
    root = home() / "owner"
    if not is_remote(root):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
    make_folder(folder := root.joinpath(*parts))
    return folder


def charge_folder(charge_id: str) -> Path:
    """What the owner's folder keeps about one charge. It may not exist."""
    return home() / "owner" / "charges" / Path(charge_id).name


@contextmanager
def claim(out: Path) -> Iterator[Path]:
    """Hold `out` against other runs. Yields the private folder where a run for it keeps its state."""
    if str(home() / "owner").startswith(str(out).rstrip("/") + "/"):
        raise InputError(f"--out {out} would hold the owner's folder, which is private; name a folder apart from it")
    # On some stores, the lock inside it would turn the file into a folder.
    if is_remote(out) and (file := next(filter(lambda place: place.is_file(), (out, *out.parents)), None)):
        raise InputError(f"--out {out} cannot be a folder: {file} is a file")
    state = owner_folder("runs", hashlib.sha256(os.fsencode(str(out))).hexdigest()[:32])
    with ExitStack() as held:
        try:
            held.enter_context(locked(out / LOCK if is_remote(out) else state / "lock"))
        except BlockingIOError:
            raise InputError(f"--out {out} is being written by another privray process") from None
        yield state


@contextmanager
def scratch() -> Iterator[Path]:
    """A private folder that is removed afterwards, or by a later run if this one is killed."""
    folder = owner_folder("scratch") / secrets.token_hex(8)
    with locked(lock := folder.with_suffix(".lock")):
        _remove_abandoned(lock)
        make_folder(folder)
        try:
            yield folder
        finally:
            _remove(folder)


def _remove_abandoned(own_lock: Path) -> None:
    for path in list(own_lock.parent.iterdir()):
        with suppress(BlockingIOError, FileNotFoundError):
            if is_remote(path):
                if path.suffix == ".lock" and own_lock.stat().st_mtime - path.stat().st_mtime > _ABANDONED_SECONDS:
                    _remove(path.with_suffix(""))
                    path.unlink()
            elif path.is_dir():
                with locked(path.with_suffix(".lock")):
                    _remove(path)


def _remove(folder: Path) -> None:
    remove_folder(folder)
    if not is_remote(folder):
        folder.with_suffix(".lock").unlink(missing_ok=True)


def new_owner_file(folder: str, ending: str) -> Path:
    """Name a file in one of the owner's folders by the time, so that they sort as they were written."""
    return owner_folder(folder) / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}{ending}"
