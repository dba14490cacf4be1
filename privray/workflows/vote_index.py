"""The index of all that was released under one charge, in the owner's folder. A stored format.

It is a row of segments, each with the rows that one edition added. The ledger has an extension for each, and gives
a number to one segment only. So a copy of the index that is out of date, or that lost a race, is known for what it is.
"""

import hashlib
import io
import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from privray.data.marks import read_marks
from privray.ledger.accounts import Charge, ConflictError, State
from privray.ledger.opening import AnyLedger
from privray.mechanisms import votes
from privray.mechanisms.extension import Released, has_usable_ids
from privray.runtime.errors import InputError
from privray.runtime.home import home, owner_folder
from privray.runtime.locations import make_folder
from privray.runtime.locks import locked
from privray.runtime.storage import files_under, is_occupied, write_atomically
from privray.workflows.inputs import Release
from privray.workflows.specs import CONFIG, read_spec

FORMAT_VERSION = 1
_INHERITED = ("id_column", "annotator_column", "drop_quoting_rows")


def charge_folder(charge_id: str) -> Path:
    return home() / "owner" / "charges" / Path(charge_id).name


def rows_folder(charge_id: str, edition: str) -> Path:
    """Where an edition's row ids and annotators are."""
    folder = charge_folder(charge_id)
    return folder / "rows" if edition == charge_id else folder / "editions" / Path(edition).name


class VoteIndex:
    """`settings` has the reading options that every edition keeps."""

    def __init__(self, release: Release, ledger: AnyLedger) -> None:
        self._receipt, self._ledger = release.receipt, ledger
        self._folder = charge_folder(release.receipt.charge_id) / "index"
        if not (self._folder / "index.json").exists():
            self._begin(release)
        self.settings = json.loads((self._folder / "index.json").read_bytes())
        if self.settings.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{self._folder} has a later format; upgrade PrivRay to read it")
        self._count = sum(name.endswith(".npz") for name in files_under(self._folder))
        if not all(self._segment(number).exists() for number in range(self._count)):
            raise self._stale()
        # A crash may have come between the last segment and its entry in the ledger.
        if self._count > 1 and not self._entry(self._count - 1).exists():
            self._enter(self._count - 1)
        if self._foreign():
            raise self._stale()

    def released(self) -> Released:
        parts = []
        for number in range(self._count):
            with np.load(io.BytesIO(self._segment(number).read_bytes())) as stored:
                parts.append(Released(*(stored[name] for name in vars(Released()))))
        return Released.joined(parts)

    def add(self, added: Released, mechanism: str, out: Path) -> Charge:
        """Only once this returns may the new votes be published."""
        self._write(self._count, added, mechanism=mechanism, output=str(out), nonce=secrets.token_hex(16))
        self._count += 1
        return self._enter(self._count - 1)

    def _begin(self, release: Release) -> None:
        if "edition" in self._receipt.parameters:
            raise self._stale()
        ids = rows_folder(self._receipt.charge_id, self._receipt.charge_id)
        config = read_spec(release.folder / CONFIG)[1] if (release.folder / CONFIG).exists() else {}
        if (self._receipt.parameters["max_per_annotator"] or config.get("id_column")) and not is_occupied(ids):
            raise self._stale()
        marks = read_marks(release.pairs, ids if is_occupied(ids) else None)
        settings = {name: config.get(name) for name in _INHERITED}
        make_folder(self._folder)
        self._write(0, Released.of(marks, np.ones(len(marks.rows), np.bool_), marks.second_won))
        settings |= {"by_id": has_usable_ids(marks.rows), "format_version": FORMAT_VERSION}
        write_atomically(self._folder / "index.json", json.dumps(settings))

    def _segment(self, number: int) -> Path:
        return self._folder / f"{number:05d}.npz"

    def _entry(self, number: int) -> Path:
        return self._folder / f"{number:05d}.json"

    def _write(self, number: int, released: Released, **notes: Any) -> None:
        np.savez(content := io.BytesIO(), **vars(released), **notes)
        write_atomically(self._segment(number), content.getvalue())

    def _enter(self, number: int) -> Charge:
        content, root = self._segment(number).read_bytes(), self._receipt.charge_id
        with np.load(io.BytesIO(content)) as stored:
            mechanism, output = str(stored["mechanism"]), str(stored["output"])
        for attempt in count():
            try:
                charge = self._ledger.reserve(
                    self._receipt.charged.guarantee,
                    account=self._receipt.account,
                    text_digest=hashlib.sha256(content).digest(),
                    idempotency_key=f"extend/{root}/{number}/{attempt}",
                    extends=root,
                    mechanism=mechanism,
                    output=output,
                )
            except ConflictError:
                # Unless the other segment's reservation was cancelled, this one has lost. None of it got out.
                if self._foreign() or attempt > 99:
                    self._segment(number).unlink()
                    raise self._stale() from None
                continue
            if charge.state != State.CANCELLED:
                break
        charge = self._ledger.commit(charge.id)
        write_atomically(self._entry(number), json.dumps({"format_version": FORMAT_VERSION, "charge": charge.id}))
        return charge

    def _foreign(self) -> set[str]:
        """The extensions that the ledger has and this index lacks."""
        entries = filter(lambda entry: entry.exists(), map(self._entry, range(1, self._count)))
        known = {json.loads(entry.read_bytes())["charge"] for entry in entries}
        charges = self._ledger.account(self._receipt.account).charges
        return {charge.id for charge in charges if charge.extends == self._receipt.charge_id} - known

    def _stale(self) -> InputError:
        return InputError(
            f"the index of what was released is missing or out of date, so a vote could be randomized twice; "
            f"copy the latest {self._folder.parent} here from the machine or the backup that has it"
        )


@contextmanager
def open_index(release: Release, ledger: AnyLedger) -> Iterator[VoteIndex]:
    receipt = release.receipt
    if receipt.mechanism != votes.MECHANISM or receipt.parents:
        raise InputError(
            f"{release.folder} is derived or synthetic; give the release that was paid for, or its latest extension, "
            "and derive again from the result, for free"
        )
    if ledger.charge(receipt.charge_id) is None:
        raise InputError(f"this ledger does not hold the charge for {release.folder}; give the --ledger that does")
    if not ledger.may_spend(receipt.account):
        raise InputError(f"PRIVRAY_TOKEN may not spend on account {receipt.account!r}")
    with ExitStack() as held:
        try:
            held.enter_context(locked(owner_folder("charges", Path(receipt.charge_id).name) / "index.lock"))
        except BlockingIOError:
            raise InputError(f"another privray process is extending {release.folder}; try again after it") from None
        yield VoteIndex(release, ledger)
