"""Turn DATA (files, folders, globs, URIs) into shards that can be read apart from each other."""

import glob
import gzip
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from privray.data.files.limits import Unpacked
from privray.runtime.errors import InputError, first_line
from privray.runtime.locations import is_s3, locate

SHARD_BYTES = 64 << 20
_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
}
# What `datasets` and PrivRay leave beside data files.
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "receipt.json"}


@dataclass(frozen=True)
class Shard:
    """A file, or `count` lines from byte `start`, or for Parquet `count` row groups from group `start`."""

    uri: str
    size: int
    start: int = 0
    count: int | None = None
    first_row: int = 1

    @property
    def format(self) -> str | None:
        return _format(self.uri)

    @property
    def gzipped(self) -> bool:
        return self.uri.lower().endswith(".gz")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        system, path = _file_system(self.uri)
        # The buffer gives every file system's files a fast `readline`; pyarrow's have none.
        with system.open(path, "rb") as raw, io.BufferedReader(getattr(raw, "stream", raw), 1 << 20) as file:
            yield io.BufferedReader(Unpacked(self.uri, gzip.GzipFile(fileobj=file), file)) if self.gzipped else file


def _format(name: str) -> str | None:
    return _FORMATS.get(PurePosixPath(name.lower().removesuffix(".gz")).suffix)


def absolute(location: str) -> str:
    if "://" in location and not is_s3(location):
        return location
    real = str(locate(location))
    # A Hugging Face snapshot links each file to a blob, whose name does not say what it holds.
    if _format(location) and not _format(real) and (link := Path(location).expanduser()).is_symlink():
        return str(link.parent.resolve() / link.name)
    return real


def find_files(locations: list[str]) -> list[Shard]:
    return list_files(locations)[0]


def list_files(locations: list[str]) -> tuple[list[Shard], list[str]]:
    """The files to read, and the others that were found.

    Each file is there once, however often it is named: a vote read twice would be randomized twice.
    """
    found = [_expand(location) for location in locations]
    every = sorted((file for files, _ in found for file in files), key=lambda file: file.uri, reverse=True)
    files = {file.uri if "://" in file.uri else os.path.realpath(file.uri): file for file in every}
    ignored = {uri for _, others in found for uri in others} - {file.uri for file in every}
    return sorted(files.values(), key=lambda file: file.uri), sorted(ignored)


def text_file(location: str) -> Shard:
    """Describe a file of any name. If it cannot be found, its reader says why."""
    with suppress(OSError):
        system, path = _file_system(absolute(location))
        return Shard(absolute(location), system.size(path))
    return Shard(absolute(location), 0)


def stamp(file: Shard) -> str:
    """Changes whenever the file does, without reading it."""
    system, path = _file_system(file.uri)
    return system.ukey(path)


def _file_system(uri: str) -> tuple[Any, str]:
    scheme, is_uri, _ = uri.partition("://")
    if not is_uri:
        return fsspec.filesystem("file"), uri
    if is_s3(uri):
        return fsspec.url_to_fs(uri, use_listings_cache=False)
    if scheme == "gs":
        # pyarrow brings its own client, so no further package is needed.
        from fsspec.implementations.arrow import ArrowFSWrapper
        from pyarrow.fs import FileSystem

        system, path = FileSystem.from_uri(uri)
        return ArrowFSWrapper(system), path
    return fsspec.url_to_fs(uri)


def _expand(location: str) -> tuple[list[Shard], list[str]]:
    scheme, is_uri, rest = location.partition("://")
    if scheme == "file":
        location, is_uri = rest, ""
    try:
        system, path = _file_system(absolute(location))
        if system.isfile(path):
            found, named = {path: system.info(path)}, True
        elif system.isdir(path):
            found, named = system.find(path, detail=True), False
            found = {name: info for name, info in found.items() if "/." not in name.removeprefix(path)}
        elif glob.has_magic(path):
            found, named = system.glob(path, detail=True), False
        else:
            raise InputError(f"{location} does not exist")
    except (OSError, ImportError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{location} cannot be listed: {first_line(error)}") from None
    files = [
        Shard(f"{scheme.lower()}://{name.removeprefix(scheme + '://')}" if is_uri else absolute(name), info["size"])
        for name, info in found.items()
        if info["type"] != "directory" and (named or PurePosixPath(name).name not in _NOT_DATA)
    ]
    files = [_through_link(file) for file in files]
    if usable := [file for file in files if file.format] if named else _data_among(files):
        return usable, sorted({file.uri for file in files} - {file.uri for file in usable})
    kinds = "JSONL, JSON, CSV, TSV, Parquet (plain or .gz), Arrow or .xlsx"
    if named:
        raise InputError(f"{location} does not have the extension of a {kinds} file; save or rename it as one")
    raise InputError(f"{location} holds no {kinds} file")


def _through_link(file: Shard) -> Shard:
    return replace(file, size=Path(file.uri).stat().st_size) if Path(file.uri).is_file() else file


def _data_among(files: list[Shard]) -> list[Shard]:
    """A workbook or an Arrow file beside other data is most often a copy of it, whose votes would count twice."""
    # `datasets` caches its results beside a data set, and Excel keeps a lock beside an open workbook.
    copies = ("~$", "cache-")
    others = [f for f in files if f.format in ("arrow", "xlsx") and not PurePosixPath(f.uri).name.startswith(copies)]
    usual = [file for file in files if file.format in ("json", "csv", "parquet")]
    return usual or [file for file in others if file.format == "arrow"] or others


def holds_json_array(file: IO[bytes]) -> bool:
    starts_as_array = file.read(4096).decode("utf-8-sig", errors="ignore").lstrip().startswith("[")
    file.seek(0)
    return starts_as_array


def split(file: Shard) -> list[Shard]:
    """Cut a large file into shards where its format allows: JSON lines and Parquet, not gzipped."""
    if file.size <= SHARD_BYTES or file.gzipped or file.format in ("csv", "arrow", "xlsx"):
        return [file]
    shards: list[Shard] = []
    with file.open() as stream:
        for piece in (_row_groups if file.format == "parquet" else _line_blocks)(file.uri, stream):
            if shards and (last := shards[-1]).size + piece.size <= SHARD_BYTES:
                shards[-1] = replace(last, size=last.size + piece.size, count=(last.count or 0) + (piece.count or 0))
            else:
                shards.append(piece)
    return shards or [file]


def _row_groups(uri: str, stream: IO[bytes]) -> Iterator[Shard]:
    try:
        metadata = pq.read_metadata(stream)
    except (pa.ArrowException, OSError):
        return  # The reader says what is wrong with it.
    first_row = 1
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        yield Shard(uri, group.total_byte_size, number, 1, first_row)
        first_row += group.num_rows


def _line_blocks(uri: str, stream: IO[bytes]) -> Iterator[Shard]:
    """Lines are counted here so that an error in any shard can name its line."""
    if holds_json_array(stream):
        return
    start, first_row = 0, 1
    while block := stream.read(SHARD_BYTES >> 10) + stream.readline(SHARD_BYTES):
        lines = block.count(b"\n") + (not block.endswith(b"\n"))
        yield Shard(uri, len(block), start, lines, first_row)
        start, first_row = start + len(block), first_row + lines
