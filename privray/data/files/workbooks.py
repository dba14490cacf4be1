"""Excel workbooks: the one sheet that has the columns needed."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from privray.data.cells import is_blank, normal_name
from privray.data.files.limits import MAX_COLUMNS, MAX_STORED_ROW, TOO_LARGE_STORED, TOO_WIDE, require_expansion
from privray.data.files.places import HeaderTest, Rows, UnknownColumnsError, bad_row
from privray.data.files.sources import Shard
from privray.data.files.tables import HEADER_LINES, NO_HEADER, is_names, repeats, require_distinct
from privray.data.messages import revive_messages
from privray.runtime.errors import InputError

# All of a workbook's text is held in memory.
_MAX_BYTES = 512 << 20
_LONGEST_NAME = 1000


def workbook_rows(shard: Shard, file: IO[bytes], is_header: HeaderTest) -> Rows:
    import openpyxl

    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
        require_expansion(shard.uri, unpacked, shard.size)
        if unpacked > _MAX_BYTES:
            raise InputError(f"{shard.uri} unpacks to more than the limit of {_MAX_BYTES >> 20} MiB; save it as CSV")
        with warnings.catch_warnings(action="ignore"):
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets
        sheet, start, header = _find_sheet(shard, sheets, is_header)
        require_distinct(shard, ("row", start), header)
        for number, cells in _filled_rows(shard, sheet):
            if number <= start:
                continue
            cells += [""] * (len(header) - len(cells))
            if repeats(list(map(str, cells)), header):
                continue
            if len(cells) > len(header):
                raise bad_row(shard, ("row", number), "a cell has no heading above it")
            named = ((name, cell) for name, cell in zip(header, cells, strict=False) if name)
            yield ("row", number), {name: revive_messages(c) if isinstance(c, str) else c for name, c in named}
    except InputError:
        raise
    except Exception:
        # openpyxl lets through whatever its zip and XML parsers raise.
        raise InputError(
            f"{shard.uri} is not a readable .xlsx workbook: it is damaged, cut off or of another format"
        ) from None


def _filled_rows(shard: Shard, sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield each row that holds something, with its number, up to its last value.

    openpyxl's own rows are padded out to the last cell that has a style, which may be thousands of columns away.
    """
    from openpyxl.utils.escape import unescape
    from openpyxl.worksheet._reader import WorkSheetParser

    book, unpacked = sheet.parent, 0
    dates = {"epoch": book.epoch, "date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as source:
        for number, found in WorkSheetParser(source, sheet._shared_strings, data_only=True, **dates).parse():
            # Many cells may share one long string.
            size = sum(len(cell["value"]) for cell in found if isinstance(cell["value"], str))
            if size > MAX_STORED_ROW:
                raise bad_row(shard, ("row", number), TOO_LARGE_STORED)
            values = {cell["column"]: cell["value"] for cell in found if cell["value"] is not None}
            width = max((column for column, value in values.items() if not is_blank(value)), default=0)
            if width > MAX_COLUMNS:
                raise bad_row(shard, ("row", number), TOO_WIDE)
            require_expansion(shard.uri, unpacked := unpacked + size + 8 * width, shard.size)
            if cells := [values.get(column + 1, "") for column in range(width)]:
                texts = (cell if type(cell) in (int, float) else unescape(str(cell)) for cell in cells)
                yield number, [cell.replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in texts]


def _find_sheet(shard: Shard, sheets: list[Any], is_header: HeaderTest) -> tuple[Any, int, list[str]]:
    tops = [
        (sheet, number, [normal_name(str(cell)[:_LONGEST_NAME]) for cell in cells])
        for sheet in sheets
        for number, cells in islice(_filled_rows(shard, sheet), HEADER_LINES)
    ]
    known = [top for top in tops if is_header(top[2])]
    if len(places := sorted({sheets.index(sheet) + 1 for sheet, _, _ in known})) > 1:
        raise InputError(
            f"{shard.uri} has votes on sheets {places[0]} and {places[1]}, and one may repeat the other; "
            "save each sheet that is wanted as a file of its own"
        )
    if not (found := known or [top for top in tops if is_names(top[2])]):
        raise UnknownColumnsError(f"{shard.uri} {NO_HEADER}")
    return found[0]
