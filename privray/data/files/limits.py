"""How large a file's parts may be. Each limit is far above real use, and keeps a broken file from filling memory."""

import io
from typing import IO, Any

from privray.runtime.errors import InputError

MAX_ROW_BYTES = 4 << 20
# A row of an array, a table or a Parquet file, with its unused columns and its indentation.
MAX_STORED_ROW = 16 << 20
# The text of all the votes that one task or one tree gives.
MAX_FROM_ONE_ROW = 64 << 20
MAX_COLUMNS = 10_000
# Prose packs 3 to 5 times, and logs with one long system prompt up to about 100.
MAX_EXPANSION = 250
ALWAYS_UNPACKED = 8 << 20
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_LARGE_STORED = f"the row is larger than the limit of {MAX_STORED_ROW >> 20} MiB"
TOO_MUCH_FROM_ONE_ROW = f"the row's votes repeat more text than the limit of {MAX_FROM_ONE_ROW >> 20} MiB"
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}"
TOO_DEEP = "the JSON is nested too deeply or has an overlong number"


def require_expansion(uri: str, unpacked: int, packed: int, times: int = MAX_EXPANSION) -> None:
    if unpacked > ALWAYS_UNPACKED + times * packed:
        raise InputError(f"{uri} unpacks to more than the limit of {times:,} times its size; save it as plain JSONL")


class Unpacked(io.RawIOBase):
    """What `unpacking` gives, for as long as that is in proportion to what it has read of `packed`."""

    def __init__(self, uri: str, unpacking: Any, packed: IO[bytes]) -> None:
        self._uri, self._unpacking, self._packed = uri, unpacking, packed

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._unpacking.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._unpacking.readinto(buffer)
        require_expansion(self._uri, self._unpacking.tell(), self._packed.tell())
        return count
