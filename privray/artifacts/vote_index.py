"""The index of the rows that one charge paid for, in the owner's folder. A stored format.

It is a row of segments, each with the rows that one edition added. The ledger has an extension for each, and gives
a number to one segment only. So a copy of the index that is out of date, or that lost a race, is known for what it is.
Only flipped votes are in it. Any other charge has an index to guard its later editions, or to forget its people.
"""

import hashlib
import io
import json
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from privray.artifacts.releases import Release, releases_at_hand
from privray.artifacts.specs import CONFIG, read_spec
from privray.data.columns import normal_path
from privray.data.identity import Forgotten
from privray.data.scanning import snapshot_of_release
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Keys, Mask, is_among, joint_keys
from privray.ledger.accounts import Charge, ConflictError, State
from privray.ledger.opening import AnyLedger
from privray.mechanisms.votes.extension import ALIAS, ROW, Released, released_columns
from privray.privacy.receipt import Receipt
from privray.runtime.arrays import save_arrays
from privray.runtime.errors import InputError
from privray.runtime.home import charge_folder, owner_folder, scratch
from privray.runtime.locations import make_folder
from privray.runtime.locks import in_turn
from privray.runtime.storage import files_under, is_occupied, private_file, write_atomically

# Version 2 adds each id's exact spelling, and has each person under their plain one. Version 3 has shorter hashes,
# of text that is spelt more loosely, and the needles of quotations.
FORMAT_VERSION = 3
# Beside an edition's annotators, if its charge has more editions of a noisy sum: each row's true vote, from which
# `forget` computes the next one.
TRUE_VOTES = "votes.npy"


@dataclass(frozen=True)
class IndexSettings:
    """How the first edition's data was read. The fields have the names of the flags.

    With `first_formats`, the index or its release is from before version 3, and may hold text as it was read then.
    """

    columns: str | None = None
    vote_values: str | None = None
    good_from: float | None = None
    id_column: str | None = None
    annotator_column: str | None = None
    repeats: str | None = None
    drop_quoting_rows: bool | None = None
    first_formats: bool = False

    @staticmethod
    def of(values: dict[str, Any]) -> "IndexSettings":
        known = {field.name: values[field.name] for field in fields(IndexSettings) if field.name in values}
        return IndexSettings(**known)

    @staticmethod
    def of_first_formats(values: dict[str, Any]) -> "IndexSettings":
        # The guards were off unless they were asked for, and no repeat was ever left out.
        return IndexSettings.of(values | {"drop_quoting_rows": None, "repeats": "separate", "first_formats": True})


class StoredEdition(NamedTuple):
    id: str
    output: str
    new_pairs: int


def rows_folder(charge_id: str, edition: str) -> Path:
    """Where an edition's row ids and annotators are."""
    folder = charge_folder(charge_id)
    return folder / "rows" if edition == charge_id else folder / "editions" / Path(edition).name


class _Segments:
    """The index's files."""

    def __init__(self, charge_id: str) -> None:
        self.folder = charge_folder(charge_id) / "index"
        self.count = sum(name.endswith(".npz") for name in files_under(self.folder))

    @property
    def exists(self) -> bool:
        return (self.folder / "index.json").exists()

    def begin(self, columns: dict[str, Any], settings: IndexSettings, content: str) -> None:
        make_folder(self.folder)
        self.count = 0
        self.append(columns, content=content)
        self.save(settings)

    def save(self, settings: IndexSettings) -> None:
        write_atomically(self.folder / "index.json", json.dumps({"format_version": FORMAT_VERSION, **asdict(settings)}))

    def stored_settings(self) -> dict[str, Any]:
        if not (self.exists and all(self.path(number).exists() for number in range(self.count or 1))):
            raise self.stale()
        with self.reading(path := self.folder / "index.json"):
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= FORMAT_VERSION:
                return stored
        raise InputError(f"{self.folder} has a later format; upgrade PrivRay to read it")

    def path(self, number: int, ending: str = "npz") -> Path:
        return self.folder / f"{number:05d}.{ending}"

    def load(self, number: int) -> dict[str, Any]:
        with self.reading(path := self.path(number)), np.load(io.BytesIO(path.read_bytes())) as archive:
            stored = vars(Released()) | dict(archive)
            is_old = stored["rows"].dtype != ROW
            return stored | {"is_old": is_old, "rows": _upgraded(stored) if is_old else stored["rows"]}

    def loaded(self) -> list[dict[str, Any]]:
        return list(map(self.load, range(self.count)))

    def append(self, columns: dict[str, Any], **notes: Any) -> None:
        with private_file(self.path(self.count)) as file:
            save_arrays(file, columns | notes)
        self.count += 1

    def charge_of(self, number: int) -> str | None:
        with self.reading(path := self.path(number, "json")):
            return json.loads(path.read_bytes())["charge"] if path.exists() else None

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, EOFError, TypeError, AttributeError, zipfile.BadZipFile, NotImplementedError):
            raise InputError(
                f"{path} is damaged, so PrivRay cannot tell which rows were released; restore {self.folder.parent} "
                "from a backup, or pay again with --fresh-coins"
            ) from None

    def stale(self) -> InputError:
        return InputError(
            "the index of what was released is missing or out of date; "
            f"copy the latest {self.folder.parent} here from the machine or the backup that has it"
        )


def _upgraded(stored: dict[str, Any]) -> NDArray[Any]:
    """Convert the rows of versions 1 and 2. Today's hashes of ids and people are the first halves of theirs."""

    def halves(hashes: NDArray[np.bytes_]) -> Keys:
        return np.frombuffer(np.ascontiguousarray(hashes).tobytes(), "<u8")[::2]

    old, rows = stored["rows"], np.zeros(len(stored["rows"]), ROW)
    rows["text"] = rows["responses"] = halves(old["text"])
    rows["any_case_id"], rows["person"], rows["exchanges"] = halves(old["id"]), halves(old["person"]), old["exchanges"]
    if "exact_ids" in stored:
        rows["id"] = halves(stored["exact_ids"])
    return rows


def _joined(segments: list[dict[str, Any]]) -> Released:
    return Released.joined([Released(*(stored[name] for name in vars(Released()))) for stored in segments])


def begin_index(charge_id: str, pairs: PrivatePairs, second_won: Mask, settings: IndexSettings, content: str) -> None:
    """Write a new charge's index. A run that is finishing after a crash may find it there, and extended since."""
    if not (segments := _Segments(charge_id)).exists:
        columns = released_columns(pairs.snapshot, pairs.kept, second_won, pairs.quotes_in(pairs.kept))
        segments.begin(columns, settings, content)


def index_people(charge_id: str, pairs: PrivatePairs, settings: IndexSettings) -> None:
    """Note whom a charge holds, unless its mechanism has indexed their released votes."""
    if settings.annotator_column and not (segments := _Segments(charge_id)).exists:
        no_votes = np.zeros_like(pairs.kept)
        rows = released_columns(pairs.snapshot, pairs.kept, no_votes, np.empty(0, np.uint64))["rows"]
        segments.begin(vars(Released()) | {"rows": rows, "second_won": no_votes[pairs.kept]}, settings, "")


def people_in(charge_id: str) -> Keys:
    """Give the people whom a charge's first edition holds, if its index is here."""
    segments = _Segments(charge_id)
    people = segments.load(0)["rows"]["person"] if segments.exists else np.empty(0, np.uint64)
    return people[people != 0]


def forgotten_under(charge_id: str, erasures: int) -> Forgotten:
    """Give the people that a charge's editions have forgotten, in as many `erasures` as the ledger has."""
    segments = _Segments(charge_id)
    column, loaded = segments.stored_settings()["annotator_column"], segments.loaded()
    if sum(len(stored["forgotten"]) > 0 for stored in loaded) < erasures:
        raise segments.stale()

    past = _joined(loaded)
    texts = past.rows["text"][is_among(past.rows["person"], past.forgotten_people)]
    columns = [normal_path(column)] if column else []
    return Forgotten(frozenset(past.forgotten.tolist()), frozenset(columns), frozenset(map(np.uint64.tobytes, texts)))


class VoteIndex:
    """An index that is known to be as new as the ledger, and to have the edition that it was opened with.

    `named` is a folder with one of its editions, which the ledger may not know of.
    """

    def __init__(self, receipt: Receipt, charge: Charge, ledger: AnyLedger, named: Release | None) -> None:
        self.receipt, self._charge, self._ledger, self._named = receipt, charge, ledger, named
        self._segments = segments = _Segments(receipt.charge_id)
        if not segments.exists:
            self._begin_from_a_folder()
        stored = segments.stored_settings()
        if stored["format_version"] < FORMAT_VERSION:
            segments.save(IndexSettings.of_first_formats(next(map(_config, self._at_hand), {}) | stored))
        self.settings = IndexSettings.of(segments.stored_settings())

        # A crash may have come between the last segment and its entry in the ledger.
        if segments.count > 1 and not segments.charge_of(segments.count - 1):
            self._enter(segments.count - 1)

        if self._in_ledger() - self._in_index():
            raise segments.stale()
        if lost := self._in_index().union([receipt.edition]) - self._in_ledger() - {receipt.charge_id}:
            raise InputError(
                f"the ledger lacks edition {min(lost)} of this release, so a vote could be randomized twice. It may "
                "come from an older backup; restore the latest ledger and owner's folder, or pay again with "
                "--fresh-coins"
            )
        self._loaded = segments.loaded()

    @cached_property
    def _at_hand(self) -> list[Release]:
        """Opening an edition checks all its files, and only the first formats need any, for the text of their rows."""
        return [*filter(None, [self._named]), *releases_at_hand(self._charge, self._ledger)]

    def released(self) -> Released:
        return _joined(self._loaded)

    def without_aliases(self, past: Released) -> Keys:
        """Give the hashes of the rows that are still known only as they were spelt in the first formats."""
        old = [stored["rows"]["text"] for stored in self._loaded if stored["is_old"]]
        texts = past.rows["text"][~is_among(past.rows["person"], past.forgotten_people)]
        return texts[is_among(texts, np.concatenate([np.empty(0, np.uint64), *old]))]

    def aliases_at_hand(self, folder: Path) -> NDArray[Any]:
        """Work out today's hashes for rows of the first formats, from the editions that are still on disk."""
        lacking, found = self.without_aliases(self.released()), [np.empty(0, ALIAS)]
        for release in self._at_hand:
            if len(lacking):
                aliases = np.array(snapshot_of_release(release.pairs, None, folder, with_aliases=True).aliases, ALIAS)
                found.append(aliases[is_among(aliases["first_text"], lacking)])
                lacking = lacking[~is_among(lacking, aliases["first_text"])]
        return np.concatenate(found)

    def edition_with(self, content: str, out: Path | None = None) -> StoredEdition | None:
        """Find the edition that has just this content, and that was first written to `out`, if that is given."""
        for number, stored in enumerate(self._loaded):
            output = str(stored.get("output"))
            if str(stored.get("content")) == content and (out is None or output == str(out)):
                return StoredEdition(
                    self._segments.charge_of(number) or self.receipt.charge_id, output, len(stored["rows"])
                )
        return None

    def editions_with(self, content: str) -> set[str]:
        numbers = (number for number, stored in enumerate(self._loaded) if str(stored.get("content")) == content)
        return {self._segments.charge_of(number) or self.receipt.charge_id for number in numbers}

    def sums_drawn(self) -> int:
        """Count the editions of a noisy sum that were begun. An erasure's own segment adds no row and draws nothing."""
        return sum(not len(stored["forgotten"]) for stored in self._loaded)

    def add(self, added: Released, mechanism: str, out: Path, content: str) -> str:
        """Give the new edition's id. Only once this returns may its votes be published."""
        notes = {"mechanism": mechanism, "output": str(out), "content": content, "nonce": secrets.token_hex(16)}
        self._segments.append(vars(added), **notes)
        return self._enter(self._segments.count - 1).id

    def _begin_from_a_folder(self) -> None:
        """Before version 3, a release got its index only when it was first extended."""
        root = self.receipt.charge_id
        if self.receipt.edition != root and self._ledger.charge(self.receipt.edition) is None:
            raise InputError(f"the ledger lacks edition {self.receipt.edition}; restore the latest backup")
        first = next((one for one in self._at_hand if one.receipt.edition == root), None)
        if first is None or self._segments.count > 1 or self._in_ledger():
            raise self._segments.stale()

        config, ids = _config(first), rows_folder(root, root)
        has_names = first.receipt.facts.max_per_annotator or config.get("id_column")
        if has_names and not is_occupied(ids):
            raise self._segments.stale()
        with scratch() as folder, self._segments.reading(ids):
            snapshot = snapshot_of_release(first.pairs, ids if is_occupied(ids) else None, folder)
            every, second_won = np.ones(len(snapshot.index), np.bool_), snapshot.index["vote"] == 1
            columns = released_columns(snapshot, every, second_won, snapshot.quotes["key"])
            self._segments.begin(columns, IndexSettings.of_first_formats(config), "")

    def _enter(self, number: int) -> Charge:
        segment, stored, root = self._segments.path(number), self._segments.load(number), self.receipt.charge_id
        for attempt in count():
            try:
                charge = self._ledger.reserve(
                    self.receipt.charged.guarantee,
                    account=self.receipt.account,
                    text_digest=hashlib.sha256(segment.read_bytes()).digest(),
                    idempotency_key=f"extend/{root}/{number}/{attempt}",
                    extends=root,
                    mechanism=str(stored["mechanism"]),
                    output=str(stored["output"]),
                )
            except ConflictError:
                # Unless the other segment's reservation was cancelled, this one has lost. None of it got out.
                if self._in_ledger() - self._in_index() or attempt > 99:
                    segment.unlink()
                    raise self._segments.stale() from None
                continue
            if charge.state != State.CANCELLED:
                break

        charge = self._ledger.commit(charge.id)
        entry = {"format_version": FORMAT_VERSION, "charge": charge.id}
        write_atomically(self._segments.path(number, "json"), json.dumps(entry))
        return charge

    def _in_index(self) -> set[str]:
        return set(filter(None, map(self._segments.charge_of, range(1, self._segments.count))))

    def _in_ledger(self) -> set[str]:
        return {charge.id for charge in self._ledger.extensions(self.receipt.charge_id)}


def _config(release: Release) -> dict[str, Any]:
    return read_spec(path)[1] if (path := release.folder / CONFIG).exists() else {}


@contextmanager
def open_index(receipt: Receipt, ledger: AnyLedger, named: Release | None = None) -> Iterator[VoteIndex]:
    """Hold the index of `receipt`'s charge against other processes."""
    if (charge := ledger.charge(receipt.charge_id)) is None:
        raise InputError(f"this ledger does not hold the charge {receipt.charge_id}; give the --ledger that does")
    if not ledger.may_spend(receipt.account):
        raise InputError(f"PRIVRAY_TOKEN may not spend on account {receipt.account!r}")
    with in_turn(owner_folder("charges", Path(receipt.charge_id).name) / "index.lock"):
        yield VoteIndex(receipt, charge, ledger, named)


def content_of(pairs: PrivatePairs, erasures: int) -> str:
    """Tell an edition from any other: by its rows, by how they are cut into files, and by who had been forgotten."""
    index, keys = pairs.snapshot.index, pairs.snapshot.keys
    rows = np.sort(joint_keys(index["high"], index["low"], keys["id"], keys["person"])[pairs.kept])
    beside = (
        int(index["lengths"].sum(dtype=np.int64)),
        sorted(pairs.snapshot.forgotten.people),
        erasures,
    )
    return hashlib.sha256(rows.tobytes() + repr(beside).encode()).hexdigest()
