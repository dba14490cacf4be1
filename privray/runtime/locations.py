"""Places for files: a mounted file system, or an S3-compatible store. Either is handled as a `Path`.

A store has no folders, appends or memory maps, so those go through the functions here.
"""

import hashlib
import mmap
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, cast

from privray.runtime.errors import InputError, first_line
from privray.runtime.model_cache import cached

_APPEND_SECONDS = 5
# One connection to a store carries far less than a node's link, so a file moves in parts, and several files at once.
_PART_BYTES, _PARTS_AT_ONCE, FILES_AT_ONCE = 8 << 20, 16, 4
_MOST_PARTS = 9000


def is_s3(location: str) -> bool:
    return location.lower().startswith("s3://")


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def locate(location: str) -> Path:
    scheme, is_uri, rest = location.partition("://")
    if not is_uri or scheme.lower() == "file":
        return Path(rest if is_uri else location).expanduser().resolve()
    if not is_s3(location):
        raise InputError(f"{location} should be a folder or an s3:// URI")
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise InputError(f"{location} should read s3://BUCKET/PATH")
    return _on_s3("/".join(parts))


def as_place(location: str) -> Path | None:
    """Locate a path or an s3:// URI. Any other URI can only be data, and never a folder that PrivRay wrote."""
    return locate(location) if "://" not in location or is_s3(location) else None


@cache
def _on_s3(path: str) -> Path:
    from botocore.exceptions import BotoCoreError
    from upath import UPath

    # Other processes write here too, so a remembered listing would be wrong.
    place: Any = UPath(
        f"s3://{path}",
        use_listings_cache=False,
        max_concurrency=_PARTS_AT_ONCE,
        config_kwargs={"max_pool_connections": _PARTS_AT_ONCE * FILES_AT_ONCE},
    )
    bucket, _, key = path.partition("/")
    try:
        place.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
    except (OSError, ValueError, BotoCoreError) as error:
        raise InputError(
            f"s3://{path} cannot be reached (check the bucket, the AWS credentials and AWS_ENDPOINT_URL): "
            f"{first_line(error)}"
        ) from None
    return cast(Path, place)


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def listing(folder: Any) -> dict[str, dict[str, Any]]:
    """A store's objects under a folder, by relative path."""
    start = folder.path.rstrip("/") + "/"
    found = folder.fs.find(start, detail=True)
    return {
        name.removeprefix(start): info for name, info in found.items() if name.startswith(start) and name[-1] != "/"
    }


def make_folder(folder: Path) -> None:
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def remove_folder(folder: Any, keep: tuple[str, ...] = ()) -> None:
    """`keep` is for a store."""
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    # One at a time, as `rm` would read a name as a glob.
    for name in listing(folder).keys() - keep:
        folder.fs.rm_file((folder / name).path)


def copy_file(source: Any, target: Any) -> None:
    make_folder(target.parent)
    if is_remote(source) and is_remote(target):
        source.fs.cp_file(source.path, target.path)
    elif is_remote(source):
        source.fs.get_file(source.path, str(target), chunksize=_PART_BYTES)
    elif is_remote(target):
        part = max(_PART_BYTES, source.stat().st_size // _MOST_PARTS)
        target.fs.put_file(str(source), target.path, chunksize=part)
    else:
        shutil.copyfile(source, target)


def copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(lambda name: copy_file(source / name, target / name), names))


def read_parts(path: Any, start: int = 0, size: int | None = None) -> Iterator[bytes]:
    """Yield `size` bytes from `start`, or all to the end, in order and with few held at once."""
    end = path.stat().st_size if size is None else start + size
    if not is_remote(path):
        with path.open("rb") as file:
            file.seek(start)
            yield from (file.read(min(_PART_BYTES, end - at)) for at in range(start, end, _PART_BYTES))
        return
    for first in range(start, end, _PARTS_AT_ONCE * _PART_BYTES):
        starts = list(range(first, end, _PART_BYTES)[:_PARTS_AT_ONCE])
        ends = [min(end, at + _PART_BYTES) for at in starts]
        for part in path.fs.cat_ranges([path.path] * len(starts), starts, ends, on_error="return"):
            if isinstance(part, Exception):
                raise part
            yield part


def open_in_parts(path: Any) -> IO[bytes]:
    """Open a file for small reads all over it. From a store, each would otherwise fetch megabytes ahead."""
    return path.open("rb", cache_type="none") if is_remote(path) else path.open("rb")


def mapped(path: Path) -> mmap.mmap:
    """A store's object is first copied to a file with no name, so nothing is left of it after any exit."""
    with tempfile.TemporaryFile() if is_remote(path) else path.open("rb") as file:
        if is_remote(path):
            file.writelines(read_parts(path))
            file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def on_this_node(folder: Path, *, without: tuple[str, ...] = ()) -> Path:
    """Give a mounted folder for libraries that need one. A store's is downloaded once a node and version.

    Files whose names end as one of `without` may be left out.
    """
    if not is_remote(folder):
        return folder
    files = {
        name: info
        for name, info in listing(folder).items()
        if ".." not in name.split("/") and not name.endswith(without)
    }
    versions = sorted((name, info["ETag"], info["size"]) for name, info in files.items())

    key = hashlib.sha256(repr((str(folder), versions)).encode()).hexdigest()[:32]
    return cached(key, sum(size for *_, size in versions), lambda stage: copy_files(folder, stage, files))


@contextmanager
def written_here(folder: Path) -> Iterator[Path]:
    """Yield a mounted folder for libraries that need one. For a store, what the block leaves is uploaded."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
        files = (path for path in Path(name).rglob("*") if path.is_file())
        copy_files(Path(name), folder, [path.relative_to(name).as_posix() for path in files])


class Journal:
    """Adds lines to a file. A store rewrites the whole object each time, so there a thread does it now and then."""

    def __init__(self, path: Path) -> None:
        self._path, self._waiting, self._due = path, bytearray(), 0.0
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    def add(self, line: str) -> None:
        self._waiting += f"{line}\n".encode()
        if not is_remote(self._path):
            self._append(self._taken())
        elif time.monotonic() > self._due and all(write.done() for write in self._writes):
            self.flush_later()

    def flush_later(self) -> Callable[[], None]:
        """Start writing the lines so far. The function that it gives waits for them, on any thread."""
        for write in [write for write in self._writes if write.done()]:
            self._writes.remove(write)
            write.result()
        if self._waiting:
            self._writes.append(self._thread.submit(self._append, self._taken()))
        return partial(_wait_for, list(self._writes))

    def flush(self) -> None:
        self.flush_later()()

    def _taken(self) -> bytes:
        lines, self._waiting, self._due = self._waiting, bytearray(), time.monotonic() + _APPEND_SECONDS
        return bytes(lines)

    def _append(self, lines: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(lines)


def _wait_for(writes: list[Future[None]]) -> None:
    for write in writes:
        write.result()
