"""Tokenised pairs on disk, memory-mapped, so that a worker's memory does not grow with the data."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from privray.models.packing import TokenPair
from privray.runtime.locations import mapped

_TOKENS = pa.list_(pa.int32())
_SCHEMA = pa.schema([("prompt", _TOKENS), ("first", _TOKENS), ("second", _TOKENS), ("second_won", pa.bool_())])


def write_tokens(path: Path, examples: Iterable[tuple[TokenPair, bool]]) -> None:
    rows = ((pair.prompt, *pair.responses, second_won) for pair, second_won in examples)
    with path.open("wb") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        while batch := list(islice(rows, 4096)):
            columns = zip(zip(*batch, strict=True), _SCHEMA.types, strict=True)
            writer.write_batch(pa.record_batch([pa.array(*column) for column in columns], schema=_SCHEMA))


class TokenStore:
    def __init__(self, paths: Sequence[Path]) -> None:
        tables = [pa.ipc.open_file(pa.py_buffer(mapped(path))).read_all() for path in paths]
        self._table = pa.concat_tables([_SCHEMA.empty_table(), *tables])
        self.second_won: NDArray[np.bool_] = self._table["second_won"].to_numpy()

    def __len__(self) -> int:
        return len(self._table)

    def pairs(self, rows: Iterable[int]) -> list[TokenPair]:
        columns = self._table.columns[:3]
        cells = ([column[int(row)].values.to_numpy() for column in columns] for row in rows)
        return [TokenPair(prompt, (first, second)) for prompt, first, second in cells]
