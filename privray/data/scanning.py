"""The one pass over data that makes a `Snapshot`, a shard at a time."""

import hashlib
import struct
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa

from privray.data import snapshot as layout
from privray.data.cells import label
from privray.data.files.limits import MAX_ROW_BYTES, TOO_LARGE
from privray.data.files.places import bad_row, listing
from privray.data.files.sources import Shard, split
from privray.data.identity import (
    alias_of,
    as_known,
    as_number,
    folded,
    identify,
    identify_folded,
    name_hash,
    plain_name,
    words,
)
from privray.data.marks import bare, marks_of
from privray.data.pair_files import part_files, read_parquet, read_part
from privray.data.pairs import BROKEN_UNICODE, EMPTY_PROMPT, MISSING_RESPONSE, Comparison, Skip, Vote
from privray.data.quotations import LONG_RESPONSE, QUOTES, exchange, holds, needles_of
from privray.data.reader import TIES_DROPPED, Entry, Reader
from privray.data.snapshot import BUCKETS, HASHES, INDEX, KEYS, MESSAGES, TEXT, TRAITS, Snapshot, TextFile, bucket_of
from privray.data.turns import RICH_START, TOOLS, spoken
from privray.runtime.errors import InputError
from privray.runtime.shards import map_shards

# Below this, starting Ray costs more time than it saves.
DIRECT_BYTES = 512 << 20
_FILE_BYTES = 32 << 20
_SKIPS_LISTED = 10_000
# A marker such as "Assistant:" may come after the last thing that was said.
_MARKER_CHARACTERS = 24

_pack_keys = struct.Struct("<8s8s?8s8s8sI").pack
_pack_traits = struct.Struct("<III8x2B6H???12s").pack
_pack_checksums = struct.Struct("<III").pack
_RICH_START = RICH_START.encode()


def take_snapshot(files: list[Shard], reader: Reader, folder: Path) -> Snapshot:
    """Read everything, and keep the text in `folder`."""
    shards = [shard for file in files for shard in split(file)]
    size = sum(file.size * (4 if file.gzipped or file.format in ("parquet", "xlsx") else 1) for file in files)
    on_ray = size > DIRECT_BYTES and len(shards) > 1
    snapshot = _join(map_shards(partial(_scan_shard, reader, folder), list(enumerate(shards)), on_ray=on_ray))
    snapshot.on_ray, snapshot.forgotten, snapshot.is_thumbs = on_ray, reader.forgotten, reader.shape.is_thumbs
    snapshot.has_votes = reader.shape.has_votes
    _merge_spellings(snapshot)
    _require_usable(snapshot, reader, files[0].uri + (f" and {len(files) - 1} more" if len(files) > 1 else ""))
    return snapshot


def snapshot_of_release(pairs: Path, ids: Path | None, folder: Path, *, with_aliases: bool = False) -> Snapshot:
    """Read a `pairs/` folder of released votes. `ids` has files of the same names, with the rows' ids and people."""

    def entries(part: Path) -> Iterable[Entry]:
        names = read_parquet(ids / part.name).to_pylist() if ids else None
        for number, (text, second_won) in enumerate(read_part(part)):
            row_id, annotator = (names[number]["row_id"], names[number]["annotator"]) if names else (None, None)
            alias = alias_of(text) if with_aliases else None
            yield Entry(("row", number + 1), (text, Vote(second_won)), row_id, annotator, alias=alias)

    parts = enumerate(part_files(pairs))
    return _join([_scan(entries(part), Shard(str(part), 0), folder / f"released-{number}") for number, part in parts])


def _require_usable(snapshot: Snapshot, reader: Reader, where: str) -> None:
    if snapshot.skipped[EMPTY_PROMPT.reason] > max(len(snapshot.index) - 1, 0):
        unused = listing(reader.unused(snapshot.columns)) or "none"
        raise InputError(
            f"{where}: most prompts would be empty; unused columns: {unused}; give --columns prompt=COLUMN"
        )
    if not len(snapshot.index):
        reasons = "; ".join(f"{count} because {reason}" for reason, count in snapshot.skipped.items())
        raise InputError(f"{where} has no usable comparison" + (f": skipped {reasons}" if reasons else ""))
    if snapshot.skipped[MISSING_RESPONSE.reason] > len(snapshot.index) and not reader.reading.first_formats:
        raise InputError(f"{where}: in most rows a response is missing or empty; mend the export, or remove those rows")
    if len(snapshot.numbers_for_down) > 1:
        raise InputError(
            f"{where} has ratings of both -1 and 0, so say what 0 means: neutral with --vote-values "
            "up=1,down=-1,tie=0, a thumb down with --good-from 1, or a thumb up with --good-from 0"
        )


def _merge_spellings(snapshot: Snapshot) -> None:
    """Joined exports may have one person as 00042 and as 42. A name that is spelt one way only keeps its hash."""
    if not (padded := sorted(name for name in snapshot.numbered_people if name[0] == "0")):
        return
    people, places = np.unique(snapshot.index["annotator"], return_inverse=True)
    present, merged = set(people.tolist()), {}
    chosen: dict[int, int] = {}
    for name in padded:
        own, plain = map(as_number, _person(name))
        merged[own] = chosen.setdefault(plain, plain if plain in present else own)
    snapshot.index["annotator"] = np.array([merged.get(n, n) for n in people.tolist()], np.uint64)[places]


def _join(parts: Iterable[Snapshot]) -> Snapshot:
    whole, offset = Snapshot(), 0
    for part in parts:
        part.turn_quotes["position"] += offset
        part.needles["slot"] += 2 * offset
        whole.files += [replace(file, start=file.start + offset) for file in part.files]
        whole.skipped += part.skipped
        whole.skipped_rows += part.skipped_rows[: _SKIPS_LISTED - len(whole.skipped_rows)]
        whole.skipped_annotators |= part.skipped_annotators
        whole.columns |= part.columns
        whole.origins |= part.origins
        whole.role_orders |= part.role_orders
        whole.numbered_people |= part.numbered_people
        whole.numbers_for_down |= part.numbers_for_down
        whole.legacy_hashes += part.legacy_hashes
        whole.aliases += part.aliases
        whole.notices += part.notices
        whole.lacks_ties |= part.lacks_ties
        offset += len(part.index)
        for name in ("index", "keys", "traits", "turn_quotes", "needles"):
            # Growing in place moves no memory. Joining the parts at the end would hold them all twice.
            rows, more = getattr(whole, name), getattr(part, name)
            rows.resize(len(rows) + len(more), refcheck=False)
            rows[len(rows) - len(more) :] = more
    return whole


def _scan_shard(reader: Reader, folder: Path, numbered: tuple[int, Shard]) -> Snapshot:
    number, shard = numbered
    found = _scan(reader.read(shard), shard, folder / str(number))
    found.columns, found.origins, found.lacks_ties = reader.columns, reader.origins, TIES_DROPPED in reader.columns
    found.numbers_for_down = reader.reading.numbers_for_down
    return found


def _scan(entries: Iterable[Entry], shard: Shard, stem: Path) -> Snapshot:
    notes, buffer = Snapshot(), _Buffer()
    parts: list[Snapshot] = []

    def flush() -> None:
        parts.append(buffer.finish(stem.with_name(f"{stem.name}-{len(parts)}.arrow")))

    for entry in entries:
        legacy_checksums = b""
        if entry.legacy and not isinstance(entry.legacy, Skip):
            with suppress(UnicodeEncodeError):
                notes.legacy_hashes += hashlib.sha256(legacy := _joined(entry.legacy[0])).digest()[:16]
                legacy_checksums = _pack_checksums(*_checksums(legacy))
        if isinstance(entry.outcome, Skip):
            _note_skip(notes, entry, entry.outcome, shard)
            continue
        try:
            size = buffer.add(entry, *entry.outcome, legacy_checksums)
        except UnicodeEncodeError:
            _note_skip(notes, entry, BROKEN_UNICODE, shard)
            continue

        if size > MAX_ROW_BYTES:
            raise bad_row(shard, entry.place, TOO_LARGE)
        for notice in entry.notices:
            notes.notices[notice] += 1
        if entry.alias:
            notes.aliases.append(entry.alias)
        if entry.annotator and entry.annotator.isdecimal():
            notes.numbered_people.add(entry.annotator)
        if buffer.size >= _FILE_BYTES:
            flush()
            buffer = _Buffer()
    if buffer.size:
        flush()
    return _join([notes, *parts])


def _note_skip(notes: Snapshot, entry: Entry, skip: Skip, shard: Shard) -> None:
    notes.skipped[skip.reason] += 1
    notes.skipped_annotators.add(as_number(name_hash(entry.annotator)))
    if len(notes.skipped_rows) < _SKIPS_LISTED:
        place = f"{entry.place[0]} {entry.place[1]}"
        notes.skipped_rows.append({"file": shard.uri, "place": place, "id": entry.row_id, "reason": skip.reason})


@lru_cache(maxsize=1 << 12)
def _person(name: str | None) -> tuple[bytes, bytes]:
    """Hash a name as it is spelt, and without its leading zeros."""
    return (_short_hash(name), _short_hash(plain_name(name))) if name else (bytes(8), bytes(8))


def _short_hash(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:8]


def _joined(comparison: Comparison) -> bytes:
    """No UTF-8 text holds the byte 0xFF, so the parts are unambiguous."""
    roles, contents = zip(*comparison.prompt, strict=True)
    return b"\xff".join(map(str.encode, (*roles, *contents, comparison.first, comparison.second)))


def _checksums(text: bytes) -> Iterable[int]:
    return map(crc32, text.translate(None, b" \t\r\n").rsplit(b"\xff", 2))


def _echo(asked: str, said: str) -> int:
    """Say how a question holds a response. Both are trimmed."""
    if not said or not holds(asked, said) or said == asked:
        return 0
    if len(said) < LONG_RESPONSE:
        return layout.IN_THE_QUESTION | (layout.ENDS_THE_QUESTION if asked.endswith(said) else 0)
    is_last = said in asked[-len(said) - _MARKER_CHARACTERS :]
    return layout.IN_THE_QUESTION | layout.IS_LONG | (layout.ENDS_THE_QUESTION if is_last else 0)


class _Buffer:
    """The pairs of one file, until there are enough to sort and write.

    It holds flat columns: a tuple kept for each pair would have the garbage collector walk them all, over and over.
    """

    def __init__(self) -> None:
        self.size = 0
        self.hashes, self.keys, self.traits = bytearray(), bytearray(), bytearray()
        self.quoted, self.votes, self.plain = bytearray(), bytearray(), bytearray()
        self.lengths, self.quoting, self.turn_edges = array("I"), array("q"), array("i", [0])
        self.strings: dict[str, list[str | None]] = {name: [] for name in ("role", "content", *TEXT.names[1:])}
        self.folded_prompts: list[str] = []
        self.folded_responses: list[str] = []
        self.role_orders: set[tuple[str, ...]] = set()

    def add(self, entry: Entry, comparison: Comparison, vote: Vote, legacy_checksums: bytes) -> int:
        """Give the pair's size in bytes. Raises UnicodeEncodeError, having added nothing, for broken text."""
        prompt, first, second, plain = comparison
        roles, contents = zip(*prompt, strict=True)
        # As `_joined`, which this is too hot a path to call.
        text = b"\xff".join(map(str.encode, (*roles, *contents, first, second)))
        annotator, person = _person(entry.annotator)
        row_id = (entry.row_id or "").strip()
        ids = (_short_hash(row_id), _short_hash(label(row_id))) if row_id else (b"", b"")
        time = crc32(entry.time.encode()) if entry.time else 0

        is_rich = not plain and (roles[0] == TOOLS or _RICH_START in text)
        self.role_orders |= comparison.layouts() if is_rich else {roles}
        # A later prompt may quote a response without its reasoning.
        heard, a, b = (
            (tuple(map(spoken, contents)), spoken(first), spoken(second)) if is_rich else (contents, first, second)
        )
        whole, folded_a, folded_b = folded("\n".join(heard)), folded(bare(a)), folded(bare(b))
        identity = identify(comparison) if is_rich else identify_folded(whole, folded_a, folded_b)
        self.keys += _pack_keys(*identity, *ids, person, time)

        asked, a, b = heard[-1].strip(), a.strip(), b.strip()
        self.hashes += hashlib.sha256(text).digest()[:16] + exchange(asked, a) + exchange(asked, b) + annotator
        self.traits += _pack_traits(
            *_checksums(_joined(as_known(comparison)) if is_rich else text),
            _echo(asked, a),
            _echo(asked, b),
            *marks_of(first),
            *marks_of(second),
            entry.is_forgotten,
            is_rich,
            entry.legacy is not None,
            legacy_checksums,
        )
        self.folded_prompts.append(whole)
        self.folded_responses += (folded_a, folded_b)
        if len(roles) > 1:
            self._add_exchanges(roles, heard)

        self.lengths.extend((sum(map(len, contents)), len(first), len(second)))
        self.votes.append(vote)
        self.plain.append(plain)
        strings = self.strings
        strings["role"] += roles
        strings["content"] += contents
        self.turn_edges.append(len(strings["role"]))
        strings["first"].append(first)
        strings["second"].append(second)
        strings["row_id"].append(entry.row_id)
        strings["annotator"].append(entry.annotator)

        # Python's objects outweigh a very short text.
        self.size += len(text) + 300
        return len(text)

    def _add_exchanges(self, roles: tuple[str, ...], heard: tuple[str, ...]) -> None:
        for turn in range(1, len(roles)):
            if roles[turn] == "assistant":
                self.quoting.append(len(self.votes))
                self.quoted += exchange(heard[turn - 1], heard[turn])

    def finish(self, path: Path) -> Snapshot:
        index = np.empty(len(self.votes), INDEX)
        hashes = np.frombuffer(self.hashes, HASHES)
        for name in HASHES.names or ():
            index[name] = hashes[name]
        index["lengths"] = np.reshape(self.lengths, (-1, 3))
        index["vote"], index["plain"] = np.asarray(self.votes), np.asarray(self.plain)
        order = np.lexsort((index["low"], index["high"]))
        index, places = index[order], np.argsort(order)

        quotes = np.empty(len(self.quoting), QUOTES)
        quotes["position"], quotes["key"] = places[np.asarray(self.quoting)], np.frombuffer(self.quoted, "<u8")
        prompts, responses = words(self.folded_prompts), words(self.folded_responses)
        needles = needles_of(prompts, responses)
        needles["slot"] = 2 * places[needles["slot"] // 2] + needles["slot"] % 2

        file = TextFile(path, 0, np.searchsorted(bucket_of(index), np.arange(BUCKETS + 1)))
        self._write(file, order)
        file.words.write_bytes(b"\n".join([*(prompts[row] for row in order.tolist()), b""]))
        keys, traits = np.frombuffer(self.keys, KEYS)[order], np.frombuffer(self.traits, TRAITS)[order]
        checksums = np.fromiter(map(crc32, responses), np.uint32).reshape(-1, 2)[order]
        # A response with no words, such as an emoji, is known by its symbols.
        traits["response_words"] = np.where(checksums == crc32(b" "), traits["responses"], checksums)
        return Snapshot(index, keys, traits, quotes, needles, [file], role_orders=self.role_orders)

    def _write(self, file: TextFile, order: np.ndarray) -> None:
        role, content, *rest = (pa.array(column, pa.string()) for column in self.strings.values())
        turns = pa.StructArray.from_arrays([role, content], ["role", "content"])
        prompts = pa.ListArray.from_arrays(np.asarray(self.turn_edges), turns, MESSAGES)
        text = pa.record_batch([prompts, *rest], schema=TEXT).take(order)
        with file.path.open("wb") as stream, pa.ipc.new_file(stream, TEXT) as writer:
            for bucket in range(BUCKETS):
                writer.write_batch(text[file.bucket_edges[bucket] : file.bucket_edges[bucket + 1]])
