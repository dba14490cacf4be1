"""What tells a row from others in a later export: hashes of its text, its id and its annotator. No vote goes in."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.cells import label
from privray.data.pair_files import part_files, read_parquet, read_part
from privray.data.snapshot import QUOTES, exchange

# `swapped` says that the responses change places once their spacing is evened out. A missing id or person is empty.
MARK = np.dtype([("text", "S16"), ("id", "S16"), ("person", "S16"), ("swapped", "?"), ("exchanges", "<u8", 2)])


@dataclass(frozen=True)
class Marks:
    """`quotes` has the exchanges that each row's prompt quotes."""

    rows: NDArray[Any]
    quotes: NDArray[Any]
    second_won: NDArray[np.bool_]

    def quoted_by(self, chosen: NDArray[np.bool_]) -> NDArray[np.uint64]:
        return self.quotes["exchange"][chosen[self.quotes["position"]]]


def name_mark(name: str | None) -> bytes:
    spelling = label(name or "")
    return hashlib.sha256(spelling.encode(errors="surrogatepass")).digest()[:16] if spelling else b""


def _even(text: str) -> str:
    """The same text, whichever tool exported it."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def read_marks(pairs: Path, ids: Path | None) -> Marks:
    """In the order of a `pairs/` folder. `ids` has files of the same names, with the rows' ids and annotators."""
    tables, quotes = [], []
    second_won: list[bool] = []
    for part in part_files(pairs):
        rows = []
        for (prompt, first, second, _), won in read_part(part):
            turns, a, b = [(role, _even(content)) for role, content in prompt], _even(first), _even(second)
            text = hashlib.sha256(json.dumps([turns, sorted((a, b))]).encode()).digest()[:16]
            own = [_number(prompt[-1][1], said) for said in (first, second)]
            rows.append((text, b"", b"", a > b, own))
            spoken = (n for n in range(1, len(prompt)) if prompt[n][0] == "assistant")
            quotes += [(len(second_won), _number(prompt[n - 1][1], prompt[n][1])) for n in spoken]
            second_won.append(won)
        tables.append(table := np.array(rows, MARK))
        if ids is not None:
            names = read_parquet(ids / part.name)
            for field, column in (("id", "row_id"), ("person", "annotator")):
                table[field] = list(map(name_mark, names[column].to_pylist()))
    return Marks(np.concatenate(tables), np.array(quotes, QUOTES), np.array(second_won))


def _number(asked: str, said: str) -> int:
    return int.from_bytes(exchange(asked, said), "little")
