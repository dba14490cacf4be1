"""The `pairs/` folder: Parquet with `prompt`, `chosen` and `rejected`, and no other column.

Rows are in the order of their text's hash, then of their vote, and equal texts share a file. So
neither the order nor the files' bounds hold anything that the rows do not.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from privray.data.pairs import Comparison
from privray.data.selection import PrivatePairs
from privray.data.snapshot import BUCKETS, MESSAGES, Run, bucket_of, load_text
from privray.runtime.locations import make_folder
from privray.runtime.shards import map_shards
from privray.runtime.storage import files_under

PAIRS = "pairs"
_PART_CHARACTERS = 32 << 20


@dataclass(frozen=True)
class _Part:
    name: str
    buckets: range
    positions: NDArray[np.int64]
    second_won: NDArray[np.bool_]


def write_pairs(
    pairs: PrivatePairs, second_won: NDArray[np.bool_], folder: Path, ids: Path | None
) -> NDArray[np.int64]:
    """Write the kept text with the given votes, one for each position in the snapshot. Gives each row's position.

    Row ids and annotators go to `ids`, in files of the same names and order.
    """
    index = pairs.snapshot.index
    kept = np.flatnonzero(pairs.kept)
    positions = kept[np.lexsort((second_won[kept], index["low"][kept], index["high"][kept]))]
    edges = np.searchsorted(bucket_of(index)[positions], np.arange(BUCKETS + 1))
    count = min(BUCKETS, 1 + int(index["lengths"].sum(dtype=np.int64)) // _PART_CHARACTERS)
    parts: list[_Part] = []
    for buckets in np.array_split(np.arange(BUCKETS), count):
        rows = positions[edges[buckets[0]] : edges[buckets[-1] + 1]]
        if len(rows):
            span = range(buckets[0], buckets[-1] + 1)
            parts.append(_Part(f"part-{len(parts):05d}.parquet", span, rows, second_won[rows]))
    make_folder(folder)
    write = partial(_write_part, pairs.snapshot.runs, bool(index["plain"][kept].all()), folder, ids)
    map_shards(write, parts, on_ray=pairs.snapshot.on_ray)
    return positions


def _write_part(runs: list[Run], plain: bool, folder: Path, ids: Path | None, part: _Part) -> None:
    text = load_text(runs, part.buckets, part.positions).combine_chunks()
    prompt = pc.struct_field(pc.list_flatten(text["prompt"]), "content") if plain else text["prompt"]
    _write(folder / part.name, prompt, text["first"], text["second"], part.second_won)
    if ids is not None:
        write_parquet(text.select(["row_id", "annotator"]), ids / part.name)


def _write(
    path: Path,
    prompt: pa.ChunkedArray,
    first: pa.ChunkedArray,
    second: pa.ChunkedArray,
    second_won: NDArray[np.bool_],
) -> None:
    responses = [pc.if_else(second_won, second, first), pc.if_else(second_won, first, second)]
    if not pa.types.is_string(prompt.type):
        responses = [_as_messages(response.combine_chunks()) for response in responses]
    table = pa.table([prompt, *responses], names=["prompt", "chosen", "rejected"])
    write_parquet(table, path, write_statistics=False, use_dictionary=False)


def write_parquet(table: pa.Table, path: Path, **options: bool) -> None:
    with path.open("wb") as file:
        pq.write_table(table, file, compression="zstd", row_group_size=4096, **options)


def read_parquet(path: Path) -> pa.Table:
    with path.open("rb") as file:
        return pq.ParquetFile(file).read()


def _as_messages(responses: pa.Array) -> pa.Array:
    turns = pa.StructArray.from_arrays([pa.repeat("assistant", len(responses)), responses], ["role", "content"])
    return pa.ListArray.from_arrays(np.arange(len(responses) + 1, dtype=np.int32), turns, MESSAGES)


def part_files(folder: Path) -> list[Path]:
    return [folder / name for name in files_under(folder) if name.endswith(".parquet") and "/" not in name]


def _by_text(table: pa.Table) -> tuple[pa.ChunkedArray, pa.ChunkedArray, NDArray[np.bool_]]:
    chosen, rejected = (
        column if pa.types.is_string(column.type) else pc.struct_field(pc.list_flatten(column), "content")
        for column in (table["chosen"], table["rejected"])
    )
    second_won = pc.greater(chosen, rejected)
    first, second = pc.if_else(second_won, rejected, chosen), pc.if_else(second_won, chosen, rejected)
    return first, second, second_won.to_numpy()


def _comparisons(table: pa.Table) -> Iterator[tuple[Comparison, bool]]:
    first, second, second_won = _by_text(table)
    columns = (table["prompt"].to_pylist(), first.to_pylist(), second.to_pylist(), second_won.tolist())
    for prompt, a, b, won in zip(*columns, strict=True):
        plain = isinstance(prompt, str)
        turns = (("user", prompt),) if plain else tuple((turn["role"], turn["content"]) for turn in prompt)
        yield Comparison(turns, a, b, plain), won


def read_part(path: Path, row_groups: list[int] | None = None) -> Iterator[tuple[Comparison, bool]]:
    """Each comparison, and whether its second response is the chosen one."""
    with path.open("rb") as file:
        for batch in pq.ParquetFile(file).iter_batches(batch_size=1024, row_groups=row_groups):
            yield from _comparisons(pa.Table.from_batches([batch]))


def metadata(path: Path) -> pq.FileMetaData:
    with path.open("rb") as file:
        return pq.read_metadata(file)


def count_rows(path: Path) -> int:
    return metadata(path).num_rows


def rewrite_part(source: Path, target: Path, flips: NDArray[np.bool_]) -> None:
    """Copy a file with some votes flipped. Repeats are sorted again, or their order would show the old votes."""
    table = read_parquet(source)
    first, second, second_won = _by_text(table)
    texts = [comparison for comparison, _ in _comparisons(table)]
    group = np.cumsum([index == 0 or text != texts[index - 1] for index, text in enumerate(texts)])
    second_won = second_won ^ flips
    _write(target, table["prompt"], first, second, second_won[np.lexsort((second_won, group))])
