"""Give the operating system's errors a cause and a way on, in one line."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from privray.runtime.errors import ChoiceError, PrivRayError, first_line
from privray.runtime.home import home

# safetensors, torch, SQLite and Ray pass on the words, and not the number.
_FULL = {errno.ENOSPC: ("no space left on device", "disk is full"), errno.EDQUOT: ("disk quota exceeded",)}
_FREE_SPACE = "free some space and"
_WAYS_ON = {
    errno.EACCES: "check who may read and write there",
    errno.EPERM: "check who may read and write there",
    errno.EROFS: "name a place that can be written",
    errno.ENOENT: "check the path",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.ENOMEM: "free some memory",
}


class DiskFullError(PrivRayError, OSError):
    """A disk, or this user's quota on it, is full."""

    errno = errno.ENOSPC


@contextmanager
def explained(out: Any, *, needs_resume: bool) -> Iterator[None]:
    """A full disk is raised as such, whichever library met it. Any other OSError keeps its type, and gets a note."""
    again = "repeat the command with --resume" if needs_resume else "repeat the command"
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        if _FREE_SPACE in str(error):
            # A cluster's job has explained it already, and this machine's disks have no part in it.
            raise DiskFullError(str(error)) from None
        if found := _full_disk(error):
            code, file = found
            what = "the disk" if code == errno.ENOSPC else "your quota on the disk"
            cause = f"{what} that holds {file} is full" if file else f"{what} is full{_free_space(out)}"
            full = DiskFullError(f"{cause}; {_FREE_SPACE} {again}, which goes on at no new cost")
            full.errno = code
            raise full from error
        if isinstance(error, OSError) and not hasattr(error, "__notes__"):
            error.add_note(f"{_WAYS_ON.get(error.errno or 0, 'put that right')}, then {again}")
        raise


def one_line(error: Exception) -> str:
    """Word an error for the terminal, or a job's log. Only a question keeps its other lines."""
    cause = str(error) if isinstance(error, ChoiceError) else first_line(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        cause = f"{error.filename}: {error.strerror}"
    return "; ".join([cause, *getattr(error, "__notes__", [])])


def _full_disk(error: BaseException | None) -> tuple[int, Any] | None:
    """The error's number and, if any error behind this one names it, the file."""
    found, seen = None, set()
    while error and id(error) not in seen:
        seen.add(id(error))
        for code, phrases in _FULL.items():
            if getattr(error, "errno", None) == code or any(phrase in str(error).lower() for phrase in phrases):
                if file := getattr(error, "filename2", None) or getattr(error, "filename", None):
                    return code, file
                found = code, None
        error = error.__cause__ or error.__context__
    return found


def _free_space(out: Any) -> str:
    """A failed write seldom names its file, so this shows the places that a command writes to, the fullest first."""
    free = {}
    with suppress(OSError, PrivRayError):
        for label, place in (("--out", out), ("PRIVRAY_HOME", home()), ("TMPDIR", tempfile.gettempdir())):
            if isinstance(place, str | os.PathLike) and "://" not in str(place):
                path = Path(place).expanduser().absolute()
                free[f"{label} {path}"] = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    amounts = [f"{free[place] / 2**20:,.1f} MiB at {place}" for place in sorted(free, key=free.__getitem__)]
    return f" (free now: {', '.join(amounts)})" if amounts else ""
