"""Stream a shard's rows as dictionaries, with each value exactly as the file has it."""

import gzip
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import IO

from privray.data.cells import Row, normal_name
from privray.data.files.columnar import arrow_rows, parquet_rows
from privray.data.files.json_rows import json_array, json_lines
from privray.data.files.limits import MAX_COLUMNS, TOO_WIDE
from privray.data.files.places import HeaderTest, Place, Rows, bad_row
from privray.data.files.sources import Shard, holds_json_array
from privray.data.files.tables import table_rows
from privray.data.files.workbooks import workbook_rows
from privray.runtime.errors import InputError


def read_rows(shard: Shard, is_header: HeaderTest, usual: list[str] | None = None) -> Iterator[tuple[Place, Row]]:
    """Rows with normalised column names. `is_header` picks a table's header from its first lines.

    `usual` names the columns of a table that is published with no header, and under any file name.
    """
    try:
        with shard.open() as file:
            for place, row in _stored_rows(shard, file, is_header, usual):
                if not isinstance(row, dict):
                    raise bad_row(shard, place, "the row is not an object with named fields")
                if not row:
                    continue
                if len(row) > MAX_COLUMNS:
                    raise bad_row(shard, place, TOO_WIDE)
                names = _normal_names(tuple(row))
                if names is None:
                    raise bad_row(shard, place, "two columns have the same name but for case or spacing")
                yield place, dict(zip(names, row.values(), strict=True))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{shard.uri} is a cut-off or damaged gzip file") from None
    except OSError as error:
        raise InputError(f"{shard.uri} cannot be read: {error.strerror or type(error).__name__}") from None


@lru_cache(maxsize=256)
def _normal_names(names: tuple[str, ...]) -> tuple[str, ...] | None:
    normal = tuple(map(normal_name, names))
    return normal if len(set(normal)) == len(normal) else None


def _stored_rows(shard: Shard, file: IO[bytes], is_header: HeaderTest, usual: list[str] | None) -> Rows:
    if shard.format == "parquet":
        return parquet_rows(shard, file)
    if shard.format == "arrow":
        return arrow_rows(shard, file)
    if shard.format == "xlsx":
        return workbook_rows(shard, file, is_header)
    if shard.format == "csv" or (usual and shard.format is None):
        return table_rows(shard, file, is_header, usual)
    return json_array(shard, file) if holds_json_array(file) else json_lines(shard, file)
