"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from privray.data.cells import normal_name
from privray.data.files.limits import MAX_COLUMNS, MAX_STORED_ROW, TOO_LARGE_STORED, TOO_WIDE
from privray.data.files.places import NOT_UTF8, HeaderTest, Place, Rows, UnknownColumnsError, bad_row, is_usual_name
from privray.data.files.sources import Shard
from privray.data.messages import revive_messages
from privray.runtime.errors import InputError

HEADER_LINES = 30
NO_HEADER = "has no header line that names its columns; add one, or see --columns"
_DELIMITERS = ",;\t|"
_STRAY_QUOTE = (
    "a quotation mark opens a cell that swallows whole cells or rows, votes and all, up to line {last}; "
    'put a cell that starts with " in quotes and double its own, or save the file as JSONL'
)


class _Lines:
    """A table's lines, for as long as the record that they are in is within the limit."""

    def __init__(self, shard: Shard, file: IO[bytes]) -> None:
        # Universal newlines: a line break inside a cell reads the same from Windows as from anywhere.
        self._shard, self._text = shard, io.TextIOWrapper(file, encoding="utf-8-sig")
        self._number = self.in_record = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(MAX_STORED_ROW + 1):
            self._number, self.in_record = self._number + 1, self.in_record + len(line)
            if self.in_record > MAX_STORED_ROW:
                raise bad_row(self._shard, ("line", self._number), TOO_LARGE_STORED)
            yield line

    def top(self) -> list[str]:
        """The lines in which to look for the header."""
        lines: list[str] = []
        for line in self:
            lines.append(line)
            self.in_record = 0
            if len(lines) == HEADER_LINES or sum(map(len, lines)) > MAX_STORED_ROW:
                break
        return lines


def table_rows(shard: Shard, file: IO[bytes], is_header: HeaderTest, usual: list[str] | None) -> Rows:
    csv.field_size_limit(MAX_STORED_ROW)
    lines = _Lines(shard, file)
    number = 1
    try:
        top = lines.top()
        if not any(line.strip() for line in top):
            return
        skipped, delimiter, header = _find_header(shard, top, is_header, usual)
        # A header with a space after every delimiter shows that the cells have one too, even before a quotation mark.
        is_spaced = skipped > 0 and top[skipped - 1].count(f"{delimiter} ") == len(header) - 1 > 0
        reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
        number, separator = skipped + 1, _separator(delimiter, top[max(skipped - 1, 0)])
        for cells in reader:
            place, number = ("line", number), skipped + reader.line_num + 1
            lines.in_record = 0
            if len(cells) > MAX_COLUMNS and any(cells[MAX_COLUMNS:]):
                raise bad_row(shard, place, TOO_WIDE)
            if not any(cell.strip() for cell in cells) or repeats(cells, header):
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                cause = f"{len(cells)} cells under {len(header)} headings; quote cells that hold {delimiter!r}"
                raise bad_row(shard, place, cause)
            if (number - place[1] > 1 or len(cells) < len(header)) and _swallowed_rows(cells, separator, len(header)):
                raise bad_row(shard, place, _STRAY_QUOTE.format(last=number - 1))
            yield (
                place,
                {name: revive_messages(cell) for name, cell in zip(header, cells, strict=False) if name},
            )
    except UnicodeDecodeError:
        raise InputError(f"{shard.uri}: {NOT_UTF8}") from None
    except csv.Error as error:
        cause = TOO_LARGE_STORED if "field limit" in str(error) else "a quoted cell is not closed properly"
        raise bad_row(shard, ("line", number), cause) from None


def _separator(delimiter: str, header_line: str) -> re.Pattern[str]:
    """Tells the delimiter from prose, which has a space after its commas."""
    is_tight = delimiter in ",;" and f"{delimiter} " not in header_line
    return re.compile(re.escape(delimiter) + ("(?! )" if is_tight else ""))


def _swallowed_rows(cells: list[str], separator: re.Pattern[str], width: int) -> bool:
    """Say whether a record's lines, with its quotation marks ignored, would be whole rows themselves."""
    lines = [line for line in "\0".join(separator.sub("\0", cell) for cell in cells).split("\n") if line.strip()]
    # Indented code has tabs too, but nothing before them.
    whole = (line.count("\0") == width - 1 and not line.startswith("\0\0") for line in lines)
    return (len(lines) > 1 or len(cells) < width) and all(whole)


def repeats(cells: list[str], header: list[str]) -> bool:
    """Joined exports carry their header again."""
    return len(cells) == len(header) and all(
        len(cell) < 200 and normal_name(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, header, strict=True)
    )


def _find_header(
    shard: Shard, top: list[str], is_header: HeaderTest, usual: list[str] | None
) -> tuple[int, str, list[str]]:
    """The first line that names the columns needed, under any usual separator. Titles may come before."""
    guesses = [
        (
            number,
            delimiter,
            [normal_name(cell).strip('"') for cell in next(csv.reader([line], delimiter=delimiter))],
        )
        for number, line in enumerate(top, start=1)
        for delimiter in _DELIMITERS
        if line.strip() and len(line) < 1 << 16
    ]
    found = next((guess for guess in guesses if is_header(guess[2])), None)
    if found is None and usual:
        found = next(((number - 1, mark, usual) for number, mark, cells in guesses if len(cells) == len(usual)), None)
    if found is None:
        if any(line.count(delimiter) >= MAX_COLUMNS for line in top for delimiter in _DELIMITERS):
            raise InputError(f"{shard.uri}: {TOO_WIDE}")
        if not (named := [guess for guess in guesses if is_names(guess[2])]):
            raise UnknownColumnsError(f"{shard.uri} {NO_HEADER}")
        found = named[0]
    require_distinct(shard, ("line", found[0]), found[2])
    return found


def require_distinct(shard: Shard, place: Place, header: list[str]) -> None:
    headings = [name for name in header if name]
    if len(headings) > MAX_COLUMNS:
        raise bad_row(shard, place, TOO_WIDE)
    if len(set(headings)) < len(headings):
        raise bad_row(shard, place, "two columns have the same name")


def is_names(cells: list[str]) -> bool:
    """Say whether a line is a header that we do not know, and not the first row of a table that has none."""
    names = [cell for cell in cells if cell]
    return len(names) > 1 and 2 * sum(map(is_usual_name, names)) >= len(names)
