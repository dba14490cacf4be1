"""JSON, as lines or as one array. Both go through one parser, so that a row reads the same in either."""

import io
import json
import re
from itertools import count, islice
from typing import IO

from privray.data.files.limits import MAX_ROW_BYTES, MAX_STORED_ROW, TOO_DEEP, TOO_LARGE, TOO_LARGE_STORED
from privray.data.files.places import NOT_UTF8, Rows, bad_row
from privray.data.files.sources import Shard
from privray.runtime.errors import InputError

_BLOCK = 1 << 18
_SPACE = re.compile(r"\s*")
_BROKEN_ARRAY = "the array is not valid JSON here"


def json_lines(shard: Shard, file: IO[bytes]) -> Rows:
    file.seek(shard.start)
    readline, parse = file.readline, json.JSONDecoder().decode
    for number in islice(count(shard.first_row), shard.count):
        line = readline(MAX_ROW_BYTES + 1)
        if not line:
            return
        place = ("line", number)
        if len(line) > MAX_ROW_BYTES:
            raise bad_row(shard, place, TOO_LARGE)
        try:
            text = line.decode().removeprefix("\ufeff")
            if text and not text.isspace():
                yield place, parse(text)
        except UnicodeDecodeError:
            raise bad_row(shard, place, NOT_UTF8) from None
        except json.JSONDecodeError as error:
            cause = f"not a JSON object on one line ({error.msg.removesuffix(' at')}, column {error.pos + 1})"
            raise bad_row(shard, place, cause) from None
        except (ValueError, RecursionError):
            raise bad_row(shard, place, TOO_DEEP) from None


class _Window:
    """The part of a long text that is being parsed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._stream, self.text, self.at = io.TextIOWrapper(file, encoding="utf-8-sig"), "", 0

    def widen(self) -> bool:
        more = self._stream.read(max(_BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.widen():
                return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found


def json_array(shard: Shard, file: IO[bytes]) -> Rows:
    window, parse, number = _Window(file), json.JSONDecoder().raw_decode, 0
    try:
        window.take("[")
        while not window.take("]"):
            place = ("row", number := number + 1)
            if number > 1 and not window.take(","):
                raise bad_row(shard, place, _BROKEN_ARRAY)
            while True:
                window.peek()
                try:
                    row, end = parse(window.text, window.at)
                    break
                except json.JSONDecodeError as error:
                    # Only an error at the window's edge may be that of a row which goes on.
                    is_cut = error.msg.startswith("Unterminated") or error.pos > len(window.text) - 16
                    if is_cut and len(window.text) - window.at >= MAX_STORED_ROW:
                        raise bad_row(shard, place, TOO_LARGE_STORED) from None
                    if not is_cut or not window.widen():
                        raise bad_row(shard, place, _BROKEN_ARRAY) from None
                except (ValueError, RecursionError):
                    raise bad_row(shard, place, TOO_DEEP) from None
            if end - window.at > MAX_STORED_ROW:
                raise bad_row(shard, place, TOO_LARGE_STORED)
            window.at = end
            yield place, row
        if window.peek():
            raise bad_row(shard, ("row", number + 1), _BROKEN_ARRAY)
    except UnicodeDecodeError:
        raise InputError(f"{shard.uri}: {NOT_UTF8}") from None
