"""What the ledger knows of the data that it has paid for: a keyed hash of every row, and of every person.

The hashes lie in 65,536 buckets, so a question reads only as much as it asks about, however many there are.
Two data sets that share any are linked when the later one is listed. Everything else follows the links.
"""

import hmac
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sqlalchemy as sql
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from privray.ledger import tables

Hashes = NDArray[np.uint64]

SAMPLE_SIZE = 1024
ROWS, PEOPLE = "rows", "people"

# A stored format. `dataset` is a number in `tables.datasets`.
_ENTRY = np.dtype([("hash", "<u8"), ("dataset", "<u4")])
_BUCKET_SHIFT = np.uint64(48)
_BUCKETS_AT_ONCE = 2048


@dataclass(frozen=True)
class DataSample:
    """The smallest `hashes` among those of `size` distinct comparisons. Version 3 knew data by this alone."""

    size: int
    hashes: list[str]

    def keyed(self, key: bytes) -> list[str]:
        return list({hmac.digest(key, f"row {value}".encode(), "sha256")[:8].hex() for value in self.hashes})


@dataclass(frozen=True)
class Contents:
    """Hashes of a data set's rows, which cover their text alone, and of its people's ids."""

    rows: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))
    people: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))

    def keyed(self, key: bytes) -> dict[str, Hashes]:
        """Give each kind's hashes under the ledger's key, sorted. AES is a keyed hash that takes millions at once."""
        keyed = {}
        for kind, hashes in ((ROWS, self.rows), (PEOPLE, self.people)):
            cipher = Cipher(algorithms.AES(hmac.digest(key, kind.encode(), "sha256")), modes.ECB()).encryptor()
            blocks = np.repeat(hashes.astype("<u8"), 2).tobytes()
            keyed[kind] = np.sort(np.frombuffer(cipher.update(blocks), "<u8")[::2])
        return keyed


def sharing(db: sql.Connection, hashes: Hashes) -> list[str]:
    """Name the data sets that have any of these sorted, keyed hashes."""
    return _names(db, {number for own, held in _by_buckets(db, hashes) for number in _holders(own, held)})


def _names(db: sql.Connection, numbers: set[int]) -> list[str]:
    return list(db.scalars(sql.select(tables.datasets.c.name).where(tables.datasets.c.number.in_(numbers))))


def add(db: sql.Connection, name: str, keyed: dict[str, Hashes]) -> None:
    """List these hashes under a data set's name, beside any that it has, and link it to the others that have any."""
    number = db.scalar(sql.select(tables.datasets.c.number).filter_by(name=name))
    if number is None:
        number = db.scalar(tables.datasets.insert().values(name=name).returning(tables.datasets.c.number))
    for kind, hashes in keyed.items():
        others: set[int] = set()
        for own, held in _by_buckets(db, hashes):
            others.update(_holders(own, held))
            _store(db, own[~np.isin(own, held["hash"][held["dataset"] == number])], held, number)
        link(db, name, _names(db, others), kind)


def link(db: sql.Connection, name: str, others: list[str], kind: str) -> None:
    for other in set(others) - {name, *linked(db, [name], kind)}:
        both_ways = [{"name": a, "other": b, "shares": kind} for a, b in ((name, other), (other, name))]
        db.execute(tables.links.insert(), both_ways)


def linked(db: sql.Connection, names: list[str], kind: str) -> list[str]:
    query = sql.select(tables.links.c.other).filter_by(shares=kind).where(tables.links.c.name.in_(names))
    return list(db.scalars(query.distinct()))


def sharing_a_sample(db: sql.Connection, marks: list[str]) -> list[str]:
    query = sql.select(tables.samples.c.fingerprint).where(tables.samples.c.hash.in_(marks))
    return list(db.scalars(query.distinct()))


def keep_sample(db: sql.Connection, name: str, size: int, marks: list[str]) -> None:
    """Keep the sample of a data set whose rows were not listed, as those of another program's charge may not be."""
    is_known = db.scalar(sql.select(tables.datasets.c.number).filter_by(name=name)) or db.scalar(
        sql.select(tables.samples.c.size).filter_by(fingerprint=name).limit(1)
    )
    if marks and not is_known:
        db.execute(tables.samples.insert(), [{"fingerprint": name, "hash": mark, "size": size} for mark in marks])


def _by_buckets(db: sql.Connection, hashes: Hashes) -> Iterator[tuple[Hashes, NDArray[Any]]]:
    """Give some of the hashes at a time, with all the entries of their buckets."""
    buckets, starts = np.unique(hashes >> _BUCKET_SHIFT, return_index=True)
    edges = np.append(starts, len(hashes))
    for first in range(0, len(buckets), _BUCKETS_AT_ONCE):
        own = buckets[first : first + _BUCKETS_AT_ONCE]
        stored = db.scalars(sql.select(tables.buckets.c.entries).where(tables.buckets.c.number.in_(own.tolist())))
        yield hashes[edges[first] : edges[first + len(own)]], np.frombuffer(b"".join(stored), _ENTRY)


def _holders(hashes: Hashes, held: NDArray[Any]) -> list[int]:
    nearest = hashes[np.searchsorted(hashes, held["hash"]).clip(max=len(hashes) - 1)]
    return np.unique(held["dataset"][nearest == held["hash"]]).tolist()


def _store(db: sql.Connection, hashes: Hashes, held: NDArray[Any], dataset: int) -> None:
    if not len(hashes):
        return
    new = np.empty(len(hashes), _ENTRY)
    new["hash"], new["dataset"] = hashes, dataset
    entries = np.concatenate([held, new])
    buckets = (entries["hash"] >> _BUCKET_SHIFT).astype(np.uint16)
    order = np.argsort(buckets, kind="stable")
    buckets, stored = buckets[order], entries[order].tobytes()

    changed = np.unique(hashes >> _BUCKET_SHIFT).astype(np.uint16)
    starts, ends = (np.searchsorted(buckets, changed, side) * _ENTRY.itemsize for side in ("left", "right"))
    db.execute(tables.buckets.delete().where(tables.buckets.c.number.in_(changed.tolist())))
    rows = zip(changed.tolist(), starts.tolist(), ends.tolist(), strict=True)
    db.execute(tables.buckets.insert(), [{"number": number, "entries": stored[a:b]} for number, a, b in rows])
