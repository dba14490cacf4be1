"""Parquet, and the Arrow files of a `save_to_disk` folder."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from privray.data.files.limits import MAX_COLUMNS, MAX_STORED_ROW, TOO_LARGE_STORED, TOO_WIDE, require_expansion
from privray.data.files.places import Rows, bad_row
from privray.data.files.sources import Shard
from privray.runtime.errors import InputError

# A dictionary holds a repeated value once, so honest files pack further than gzip could.
_MAX_EXPANSION = 2000
_BATCH_BYTES = 256 << 20
# Python holds at least a pointer for each value.
_VALUE_BYTES = 8
# Arrow's other codec, LZ4, cannot pack as far as the limit.
_ZSTD_FRAME, _ZSTD_SKIPPED_FRAME = 0xFD2FB528, 0x184D2A50


def parquet_rows(shard: Shard, file: IO[bytes]) -> Rows:
    with _explained(shard, "Parquet file"):
        parquet = pq.ParquetFile(file)
        every = range(parquet.num_row_groups)
        groups = every if shard.count is None else every[shard.start : shard.start + shard.count]
        if parquet.metadata.num_columns > MAX_COLUMNS:
            raise InputError(f"{shard.uri}: {TOO_WIDE}")
        size = min((_batch_size(shard, parquet.metadata.row_group(group)) for group in groups), default=1)
        yield from _rows(shard, parquet.iter_batches(batch_size=size, row_groups=groups))


def _batch_size(shard: Shard, group: pq.RowGroupMetaData) -> int:
    """Refuses by the footer what is too large to try. Each value of a batch may be as long as its dictionary."""
    columns, rows = [group.column(number) for number in range(group.num_columns)], max(group.num_rows, 1)
    unpacked = sum(column.total_uncompressed_size for column in columns)
    if unpacked > rows * MAX_STORED_ROW:
        raise InputError(f"{shard.uri}: {TOO_LARGE_STORED}")
    values = max((column.num_values for column in columns), default=0)
    require_expansion(shard.uri, max(unpacked, 64 * values), shard.size, _MAX_EXPANSION)
    largest_row = unpacked / rows
    for column in columns:
        if column.has_dictionary_page:
            share = (column.data_page_offset - column.dictionary_page_offset) / max(column.total_compressed_size, 1)
            largest_row += share * column.total_uncompressed_size * column.num_values / rows
    return int(min(1024, max(1, _BATCH_BYTES / max(largest_row, 1))))


class _Measured:
    """An Arrow stream that refuses a swollen body before pyarrow, which reads each in one call, unpacks it."""

    closed = False

    def __init__(self, shard: Shard, file: IO[bytes]) -> None:
        self._shard, self._file = shard, file

    def read(self, size: int) -> bytes:
        # A packed buffer starts on a multiple of 8 bytes, with its unpacked length and then its frame.
        words = np.frombuffer(body := self._file.read(size), "<u8", len(body) // 8)
        starts, lengths = words[1:].astype(np.uint32), words[:-1]
        lengths = lengths[(starts == _ZSTD_FRAME) | (starts >> 4 == _ZSTD_SKIPPED_FRAME >> 4)]
        # Unpacked numbers may look like a frame by chance, but hardly after a length that memory could hold.
        require_expansion(self._shard.uri, int(lengths[lengths < 1 << 44].sum()), self._shard.size, _MAX_EXPANSION)
        return body


def arrow_rows(shard: Shard, file: IO[bytes]) -> Rows:
    with _explained(shard, "Arrow stream, as `save_to_disk` writes"):
        stream = pa.ipc.open_stream(_Measured(shard, file))
        if len(stream.schema) > MAX_COLUMNS:
            raise InputError(f"{shard.uri}: {TOO_WIDE}")
        # A dictionary lets a small file repeat a long text. Measuring it is quick, and reading it would not be.
        if "dictionary" in str(stream.schema):
            deque(_checked(shard, stream), maxlen=0)
            file.seek(0)
            stream = pa.ipc.open_stream(_Measured(shard, file))
        yield from _rows(shard, stream)


@contextmanager
def _explained(shard: Shard, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError, MemoryError) as error:
        # pyarrow reports broken metadata as an OSError too, but one with no number.
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{shard.uri} is not a readable {kind}: it is damaged, cut off or of another format") from None


def _checked(shard: Shard, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    unpacked = 0
    for batch in batches:
        # pyarrow trusts a stream's offsets, and would read outside its memory.
        batch.validate(full=True)
        require_expansion(shard.uri, unpacked := unpacked + _batch_bytes(batch), shard.size, _MAX_EXPANSION)
        yield batch


def _rows(shard: Shard, batches: Iterable[pa.RecordBatch]) -> Rows:
    numbers = count(shard.first_row)
    for batch in _checked(shard, batches):
        waiting = [batch]
        while waiting:
            if _batch_bytes(piece := waiting.pop()) <= MAX_STORED_ROW:
                yield from ((("row", next(numbers)), row) for row in piece.to_pylist())
            elif (half := len(piece) // 2) > 0:
                waiting += [piece.slice(half), piece.slice(0, half)]
            else:
                raise bad_row(shard, ("row", next(numbers)), TOO_LARGE_STORED)


def _batch_bytes(batch: pa.RecordBatch) -> int:
    return _VALUE_BYTES * len(batch) + sum(map(_unpacked_bytes, batch.columns))


def _unpacked_bytes(array: pa.Array) -> int:
    """Count an array's bytes with every value spelt out. Nulls and repeats may take none in the file."""
    kind, types, own = array.type, pa.types, _VALUE_BYTES * len(array)
    if isinstance(array, pa.ExtensionArray):
        return _unpacked_bytes(array.storage)
    if types.is_struct(kind):
        return own + sum(_unpacked_bytes(array.field(number)) for number in range(kind.num_fields))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        start, end = (array.offsets[0].as_py(), array.offsets[-1].as_py()) if len(array) else (0, 0)
        return own + _unpacked_bytes(array.values[start:end])
    if types.is_fixed_size_list(kind):
        return own + _unpacked_bytes(array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size))
    if types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string()):
        return own + (pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if types.is_dictionary(kind):
        return own + len(array) * _unpacked_bytes(array.dictionary)
    if types.is_string_view(kind) or types.is_binary_view(kind):
        # Each view is four words, and the first is its length.
        lengths = np.frombuffer(array.buffers()[1] or b"", np.uint32)[4 * array.offset :: 4][: len(array)]
        return own + int(lengths.sum(dtype=np.int64))
    if kind.num_fields:
        raise pa.ArrowNotImplementedError
    return own + array.nbytes
