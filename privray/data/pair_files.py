"""The `pairs/` folder: Parquet of `prompt`, `chosen` and `rejected`, or for thumbs `prompt`, `completion` and `label`.

The only other column is `tools`, where any row has tools, tool calls, reasoning or a response of several turns.
Rows are in the order of their text's hash, then of their vote, and equal texts share a file. So
neither the order nor the files' bounds hold anything that the rows do not.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from privray.data.pairs import NO_RESPONSE, Comparison
from privray.data.selection import PrivatePairs
from privray.data.snapshot import BUCKETS, MESSAGES, TextFile, bucket_of, load_text
from privray.data.turns import (
    CALLS,
    REASONING,
    TOOLS,
    as_chat,
    as_turns,
    pack_chat,
    response_chat,
    restored,
    split_tools,
)
from privray.runtime.locations import make_folder
from privray.runtime.shards import map_shards
from privray.runtime.storage import files_under

PAIRS = "pairs"
_PART_CHARACTERS = 32 << 20
_CALL = pa.struct({"type": pa.string(), "function": pa.struct({"name": pa.string(), "arguments": pa.string()})})
RICH_MESSAGES = pa.list_(
    pa.struct({"role": pa.string(), "content": pa.string(), REASONING: pa.string(), CALLS: pa.list_(_CALL)})
)


@dataclass(frozen=True)
class Form:
    """How all the files of a folder spell their rows. It follows from the text that is kept."""

    is_plain: bool
    is_rich: bool
    is_thumbs: bool

    @staticmethod
    def of(pairs: PrivatePairs) -> "Form":
        snapshot, kept = pairs.snapshot, pairs.kept
        is_plain, is_rich = snapshot.index["plain"][kept].all(), snapshot.traits["rich"][kept].any()
        return Form(bool(is_plain), bool(is_rich), snapshot.is_thumbs)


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
    write = partial(_write_part, pairs.snapshot.files, Form.of(pairs), folder, ids)
    list(map_shards(write, parts, on_ray=pairs.snapshot.on_ray))
    return positions


def _write_part(files: list[TextFile], form: Form, folder: Path, ids: Path | None, part: _Part) -> None:
    text = load_text(files, part.buckets, part.positions).combine_chunks()
    prompt, first, second = (text[name].combine_chunks() for name in ("prompt", "first", "second"))
    sides = [first] if form.is_thumbs else _exchanged(first, second, part.second_won)
    tools = {}
    if form.is_plain:
        prompt = pc.struct_field(pc.list_flatten(prompt), "content")
    elif not form.is_rich:
        sides = list(map(_as_messages, sides))
    else:
        split = [split_tools(tuple((t["role"], restored(t["content"])) for t in one)) for one in prompt.to_pylist()]
        tools[TOOLS] = pa.array([schemas for schemas, _ in split], pa.string())
        prompt = pa.array([as_chat(turns) for _, turns in split], RICH_MESSAGES)
        sides = [pa.array([response_chat(restored(r)) for r in side.to_pylist()], RICH_MESSAGES) for side in sides]
    if form.is_thumbs:
        voted = {"completion": sides[0], "label": pa.array(~part.second_won)}
    else:
        voted = {"chosen": sides[0], "rejected": sides[1]}
    _write(pa.table({"prompt": prompt} | voted | tools), folder / part.name)
    if ids is not None:
        write_parquet(text.select(["row_id", "annotator"]), ids / part.name)


def _exchanged(a: pa.Array, b: pa.Array, rows: NDArray[np.bool_]) -> list[pa.Array]:
    return [pc.if_else(rows, b, a), pc.if_else(rows, a, b)]


def _write(table: pa.Table, path: Path) -> None:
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


def from_row(row: dict[str, Any]) -> tuple[Comparison, bool]:
    """A row of a `pairs/` folder, and whether its second response is the chosen one, or its thumb is down."""
    plain = isinstance(row["prompt"], str)
    prompt = (("user", row["prompt"]),) if plain else as_turns(row["prompt"])
    if row.get(TOOLS):
        prompt = ((TOOLS, row[TOOLS]), *prompt)
    if "label" in row:
        return Comparison(prompt, _response(row["completion"]), NO_RESPONSE, plain), not row["label"]
    chosen, rejected = _response(row["chosen"]), _response(row["rejected"])
    return Comparison(prompt, min(chosen, rejected), max(rejected, chosen), plain), chosen > rejected


def _response(cell: Any) -> str:
    return cell if isinstance(cell, str) else pack_chat(cell)


def holds_thumbs(folder: Path) -> bool:
    return "label" in metadata(part_files(folder)[0]).schema.to_arrow_schema().names


def read_part(path: Path, row_groups: list[int] | None = None) -> Iterator[tuple[Comparison, bool]]:
    """Each comparison, and whether its second response is the chosen one, or its thumb is down."""
    with path.open("rb") as file:
        for batch in pq.ParquetFile(file).iter_batches(batch_size=1024, row_groups=row_groups):
            yield from map(from_row, batch.to_pylist())


def first_questions(path: Path) -> Iterator[str]:
    """Give the first thing that the user said in each row's prompt."""
    with path.open("rb") as file:
        for batch in pq.ParquetFile(file).iter_batches(batch_size=1024, columns=["prompt"]):
            for prompt in batch["prompt"].to_pylist():
                turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                yield next((turn["content"] for turn in turns if turn["role"] == "user"), "")


def metadata(path: Path) -> pq.FileMetaData:
    with path.open("rb") as file:
        return pq.read_metadata(file)


def count_rows(path: Path) -> int:
    return metadata(path).num_rows


def rewrite_part(source: Path, target: Path, flips: NDArray[np.bool_]) -> None:
    """Copy a file with some votes flipped. Repeats are sorted again, or their order would show the old votes."""
    table = read_parquet(source)
    texts, votes = zip(*map(from_row, table.to_pylist()), strict=True)
    group = np.cumsum([index == 0 or text != texts[index - 1] for index, text in enumerate(texts)])
    second_won = np.array(votes) ^ flips
    second_won = second_won[np.lexsort((second_won, group))]
    columns = dict(zip(table.column_names, (column.combine_chunks() for column in table.columns), strict=True))
    if "label" in columns:
        columns["label"] = pa.array(~second_won)
    else:
        changed = second_won ^ np.array(votes)
        columns["chosen"], columns["rejected"] = _exchanged(columns["chosen"], columns["rejected"], changed)
    _write(pa.table(columns), target)
