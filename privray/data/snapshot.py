"""What one pass over private data leaves: its text on disk, sorted by hash, and a thin index in memory.

The files hold no vote. The index holds the votes, in under 200 bytes a pair, so memory grows far slower
than the data. A pair's position in the index is what its coin is keyed by.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from privray.data.identity import Alias, Forgotten, question_keys
from privray.data.pairs import Comparison
from privray.data.quotations import NEEDLE, QUOTES, Finder, needle_keys
from privray.data.reader import TRIMMED
from privray.data.turns import restored
from privray.runtime.locations import open_in_parts

Mask = NDArray[np.bool_]
Keys = NDArray[np.uint64]

BUCKETS = 256
# What needs a model's tokens is judged before the charge on this many pairs.
SAMPLED_PAIRS = 2000
_MOST_THREADS = 4
_DIGEST = re.compile("[0-9a-f]{64}")

MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
TEXT = pa.schema(
    [
        ("prompt", MESSAGES),
        ("first", pa.string()),
        ("second", pa.string()),
        ("row_id", pa.string()),
        ("annotator", pa.string()),
    ]
)

# `high` and `low` are a 128-bit hash of the text. `exchanges` hash each response with the turn it answers.
HASHES = np.dtype([("high", ">u8"), ("low", ">u8"), ("exchanges", "<u8", 2), ("annotator", "<u8")])
INDEX = np.dtype([*HASHES.descr, ("lengths", "<u4", 3), ("vote", "i1"), ("plain", "?")])

# How a row is known in a later export. The first three are its `Identity`. `any_case_id` ignores letter case,
# `person` ignores leading zeros, and whatever is missing is 0. This is part of the index's stored format.
KEYS = np.dtype(
    [
        ("text", "<u8"),
        ("responses", "<u8"),
        ("is_swapped", "?"),
        ("id", "<u8"),
        ("any_case_id", "<u8"),
        ("person", "<u8"),
        ("time", "<u4"),
    ]
)

# What the guards read. The checksums of the prompt and the responses ignore spacing, and `response_words` ignore case
# and punctuation too. `echo` has the bits below for each response, and `marks` has `marks_of` each. `has_legacy` marks
# a row whose legacy reading is another, and `legacy_checksums` are that one's, if it is a pair. These stay apart from
# the index, whose bytes bind an interrupted run to its charge.
TRAITS = np.dtype(
    [
        ("prompt", "<u4"),
        ("responses", "<u4", 2),
        ("response_words", "<u4", 2),
        ("echo", "u1", 2),
        ("marks", "<u2", (2, 3)),
        ("forgotten", "?"),
        ("rich", "?"),
        ("has_legacy", "?"),
        ("legacy_checksums", "<u4", 3),
    ]
)
IN_THE_QUESTION, ENDS_THE_QUESTION, IS_LONG = 1, 2, 4


@dataclass(frozen=True)
class TextFile:
    """An Arrow file with one batch for each bucket, holding the pairs from position `start` on."""

    path: Path
    start: int
    bucket_edges: NDArray[np.int64]

    @property
    def words(self) -> Path:
        """The file beside it that has a line of `spelling.words` for each prompt."""
        return self.path.with_suffix(".words")


@dataclass
class Snapshot:
    index: NDArray[Any] = field(default_factory=lambda: np.empty(0, INDEX))
    keys: NDArray[Any] = field(default_factory=lambda: np.empty(0, KEYS))
    traits: NDArray[Any] = field(default_factory=lambda: np.empty(0, TRAITS))
    # The exchanges that each prompt's own turns hold.
    turn_quotes: NDArray[Any] = field(default_factory=lambda: np.empty(0, QUOTES))
    needles: NDArray[Any] = field(default_factory=lambda: np.empty(0, NEEDLE))
    files: list[TextFile] = field(default_factory=list)

    skipped: Counter[str] = field(default_factory=Counter)
    skipped_rows: list[dict[str, Any]] = field(default_factory=list)
    skipped_annotators: set[int] = field(default_factory=set)

    columns: dict[str, None] = field(default_factory=dict)
    role_orders: set[tuple[str, ...]] = field(default_factory=set)
    origins: set[str] = field(default_factory=set)
    numbered_people: set[str] = field(default_factory=set)
    numbers_for_down: set[int] = field(default_factory=set)
    # For rows whose legacy reading is another pair, that pair's 16-byte hash. The ledger knows data by those.
    legacy_hashes: bytearray = field(default_factory=bytearray)
    aliases: list[Alias] = field(default_factory=list)
    notices: Counter[str] = field(default_factory=Counter)
    ignored_files: list[str] = field(default_factory=list)

    is_thumbs: bool = False
    has_votes: bool = True
    lacks_ties: bool = False
    forgotten: Forgotten = field(default_factory=Forgotten)
    on_ray: bool = False

    @property
    def is_scrubbed(self) -> bool:
        """Say whether `scrub` wrote any of its rows."""
        return any(map(_DIGEST.fullmatch, self.origins))

    @cached_property
    def pair_keys(self) -> Keys:
        """A number for each pair's text, whatever its spacing and line ends, spread evenly over 64 bits."""
        return _keys(self.traits["prompt"], self.traits["responses"])

    @cached_property
    def sample_keys(self) -> Keys:
        """The keys by which version 3 of the ledger sampled rows: those of the legacy reading, where a row has one."""
        checksums, keys = self.traits["legacy_checksums"], self.pair_keys.copy()
        rows = np.flatnonzero(checksums.any(axis=1))
        keys[rows] = _keys(checksums[rows, 0], checksums[rows, 1:])
        return keys

    @cached_property
    def copies(self) -> Mask:
        """Rows with the id, the text and the annotator of an earlier one. Each is one vote, exported twice."""
        return repeated(self.keys["id"] != 0, self.keys["id"], self.pair_keys, self.index["annotator"])

    @cached_property
    def quotes(self) -> NDArray[Any]:
        """Each quotation of one of these responses, and each exchange that a prompt's turns hold."""
        return np.concatenate([self.turn_quotes, self.find(self.needles)])

    def find(self, needles: NDArray[Any]) -> NDArray[Any]:
        found = [np.empty(0, QUOTES)]
        if len(needles):
            finder = Finder(needles)
            # NumPy lets go of the interpreter, so threads help.
            with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
                found += pool.map(lambda file: finder.quotes(file.words.read_bytes(), file.start), self.files)
        return np.concatenate(found)

    def quoted(self, keys: Keys) -> Mask:
        """Mark the responses, as [rows, 2], that any of these quotations is of."""
        sides = np.zeros((len(self.index), 2), np.bool_)
        if len(keys):
            sides |= is_among(self.index["exchanges"], keys)
            sides.flat[self.needles["slot"][is_among(needle_keys(self.needles), keys)]] = True
        return sides

    def warnings(self) -> list[str]:
        """Say what was found and not used."""
        said = [f"In {count:,} rows, {notice}." for notice, count in self.notices.items() if notice != TRIMMED]
        if self.ignored_files:
            files, more = ", ".join(self.ignored_files[:10]), len(self.ignored_files) - 10
            said.insert(0, f"These files were not read: {files}" + (f" and {more:,} more." if more > 0 else "."))
        return said

    def records(self, *, by_annotator: bool) -> int:
        """The count that record-level privacy takes as public. A skipped row is a record that gives nothing."""
        if by_annotator:
            return len(self.skipped_annotators.union(np.unique(self.index["annotator"]).tolist()))
        return len(self.index) + self.skipped.total()

    @cached_property
    def question_keys(self) -> Keys:
        """A hash of every turn of every prompt that a user wrote."""
        return distinct(question_keys(self._questions())["key"])

    def _questions(self) -> Iterator[str]:
        for file in self.files:
            with file.path.open("rb") as stream:
                turns = pa.ipc.open_file(stream).read_all()["prompt"].combine_chunks().values
            yield from turns.field("content").filter(np.asarray(turns.field("role")) == "user").to_pylist()

    @cached_property
    def text_digest(self) -> bytes:
        """Names the set of comparisons, whatever their order, shape, repeats and votes, and however it was scrubbed."""
        if _DIGEST.fullmatch(origin := " ".join(self.origins)):
            return bytes.fromhex(origin)
        keys = np.empty(len(self.index), [("high", ">u8"), ("low", ">u8")])
        keys["high"], keys["low"] = self.index["high"], self.index["low"]
        hashes = keys.view("S16")
        legacy = np.concatenate([hashes[~self.traits["has_legacy"]], np.frombuffer(self.legacy_hashes, "S16")])
        return hashlib.sha256(np.unique(legacy if len(legacy) else hashes).tobytes()).digest()


def _keys(prompts: NDArray[np.uint32], responses: NDArray[np.uint32]) -> Keys:
    return joint_keys(prompts, responses.min(axis=1), responses.max(axis=1))


def joint_keys(*columns: NDArray[Any]) -> Keys:
    """Hash each row's numbers into one."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        keys = (keys ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def repeated(rows: Mask, *columns: NDArray[Any]) -> Mask:
    """Mark those of `rows` that agree with an earlier one of them in all the columns."""
    places, later = np.flatnonzero(rows), rows.copy()
    later[places[np.unique(joint_keys(*(column[places] for column in columns)), return_index=True)[1]]] = False
    return later


def distinct(keys: NDArray[Any]) -> NDArray[Any]:
    """Do what `np.unique` does, which on millions of hashes is many times slower than this sort."""
    keys = np.sort(keys, axis=None)
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def is_among(keys: Keys, others: Keys) -> Mask:
    """Do what `np.isin` does, but quickly for millions of hashes."""
    if not len(others := np.sort(others, axis=None)):
        return np.zeros(keys.shape, np.bool_)
    return others.take(np.searchsorted(others, keys), mode="clip") == keys


def bucket_of(index: NDArray[Any]) -> NDArray[np.int64]:
    return (index["high"] >> np.uint64(56)).astype(np.int64)


def load_text(files: list[TextFile], buckets: range, positions: NDArray[np.int64]) -> pa.Table:
    """Load the text at these positions, in this order. All of them must lie in `buckets`."""
    batches, held = [], []
    for file in files:
        with open_in_parts(file.path) as stream:
            reader = pa.ipc.open_file(stream)
            batches += [reader.get_batch(bucket) for bucket in buckets]
        held.append(file.start + np.arange(file.bucket_edges[buckets.start], file.bucket_edges[buckets.stop]))
    return pa.Table.from_batches(batches, TEXT).take(np.searchsorted(np.concatenate(held), positions))


def sample_of(snapshot: Snapshot, rows: Mask, most: int) -> Iterator[Comparison]:
    """Yield up to `most` of these rows. They have the lowest hashes, so no vote or file order chose them."""
    positions = np.flatnonzero(rows)
    positions = positions[np.argsort(snapshot.index["high"][positions], kind="stable")[:most]]
    buckets = range(int(bucket_of(snapshot.index[positions[-1:]])[0]) + 1)
    for row in load_text(snapshot.files, buckets, positions).to_pylist():
        prompt = tuple((turn["role"], restored(turn["content"])) for turn in row["prompt"])
        yield Comparison(prompt, restored(row["first"]), restored(row["second"]), False)
