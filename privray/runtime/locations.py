"""Places for files: a mounted file system, or an S3-compatible store. Either is handled as a `Path`.

A store has no folders, appends or memory maps, so those go through the functions here.
"""

import hashlib
import mmap
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

from privray.runtime.errors import InputError, first_line
from privray.runtime.model_cache import cached

_APPEND_SECONDS = 5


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


@cache
def _on_s3(path: str) -> Path:
    from botocore.exceptions import BotoCoreError
    from upath import UPath

    # Other processes write here too, so a remembered listing would be wrong.
    place: Any = UPath(f"s3://{path}", use_listings_cache=False)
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


def copy_file(source: Path, target: Path) -> None:
    make_folder(target.parent)
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing, 8 << 20)


def open_in_parts(path: Any) -> IO[bytes]:
    """Open a file for small reads all over it. From a store, each would otherwise fetch megabytes ahead."""
    return path.open("rb", cache_type="none") if is_remote(path) else path.open("rb")


def mapped(path: Path) -> mmap.mmap:
    """A store's object is first copied to a file with no name, so nothing is left of it after any exit."""
    with tempfile.TemporaryFile() if is_remote(path) else path.open("rb") as file:
        if is_remote(path):
            with path.open("rb") as stored:
                shutil.copyfileobj(stored, file, 8 << 20)
            file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def on_this_node(folder: Path) -> Path:
    """Give a mounted folder for libraries that need one. A store's is downloaded once a node and version."""
    if not is_remote(folder):
        return folder
    files = {name: info for name, info in listing(folder).items() if ".." not in name.split("/")}
    versions = sorted((name, info["ETag"], info["size"]) for name, info in files.items())

    def download(stage: Path) -> None:
        for name in files:
            copy_file(folder / name, stage / name)

    key = hashlib.sha256(repr((str(folder), versions)).encode()).hexdigest()[:32]
    return cached(key, sum(size for *_, size in versions), download)


@contextmanager
def written_here(folder: Path) -> Iterator[Path]:
    """Yield a mounted folder for libraries that need one. For a store, what the block leaves is uploaded."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
        for path in Path(name).rglob("*"):
            if path.is_file():
                copy_file(path, folder / path.relative_to(name).as_posix())


class Journal:
    """Adds lines to a file. A store rewrites the object each time, so there they wait a few seconds, or for `flush`."""

    def __init__(self, path: Path) -> None:
        self._path, self._waiting, self._due = path, bytearray(), 0.0

    def add(self, line: str) -> None:
        self._waiting += f"{line}\n".encode()
        if not is_remote(self._path) or time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            with self._path.open("ab") as file:
                file.write(bytes(self._waiting))
            self._waiting, self._due = bytearray(), time.monotonic() + _APPEND_SECONDS
