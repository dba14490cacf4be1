"""`privray release --extend`: a new edition of a release, in which only new rows meet the coins."""

from pathlib import Path
from typing import Any

import numpy as np

from privray.data.marks import read_marks
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.ledger.accounts import Charge
from privray.ledger.opening import open_ledger
from privray.mechanisms.extension import extend
from privray.mechanisms.votes import MECHANISM
from privray.privacy.coins import Coins
from privray.privacy.receipt import Receipt
from privray.runtime.console import say, warn
from privray.runtime.errors import InputError
from privray.runtime.locations import locate, make_folder
from privray.runtime.storage import staged
from privray.workflows import release
from privray.workflows.inputs import PrivateData, Release, open_input
from privray.workflows.options import ReadingOptions, ReleaseOptions, flag
from privray.workflows.signing import signer_after
from privray.workflows.specs import record_source
from privray.workflows.vote_index import open_index, rows_folder


def publish_extension(options: ReleaseOptions, out: Path, temporary: Path, coins: Coins | None) -> Receipt:
    assert options.extend
    earlier, ledger = Release.open(locate(options.extend)), open_ledger(options.ledger, create=False)
    with open_index(earlier, ledger) as index:
        options, plan = _inherit(options, earlier, index.settings), earlier.plan
        # What to leave out depends on what is out already, so the export is read whole.
        whole = {"max_per_annotator": 1 << 30 if options.annotator_column else None, "ties": "coin"}
        data = open_input(options.model_copy(update=whole | {"drop_quoting_rows": False}))
        if not isinstance(data, PrivateData):
            raise InputError(f"--extend takes a new export of the private data, but {data.folder} is a release")
        pairs = data.read(temporary)
        release.require_no_ties(pairs, plan)
        if options.id_column is None:
            _require_scrubbed_alike(earlier, pairs)
        make_folder(ids := temporary / "ids")
        positions = write_pairs(pairs, np.zeros(len(pairs.kept), np.bool_), temporary / PAIRS, ids)
        edition = extend(
            read_marks(temporary / PAIRS, ids),
            pairs.snapshot.index["vote"][positions],
            index.released(),
            plan,
            coins or Coins(),
            by_id=options.id_column is not None,
            drop_quoting_rows=options.drop_quoting_rows,
        )
        charge = index.add(edition.added, MECHANISM, out)
    kept, second_won = (values[np.argsort(positions)] for values in (edition.kept, edition.second_won))
    pairs = PrivatePairs(pairs.snapshot, kept, edition.dropped)
    release.report_selection(pairs)
    release.warn_of_quoting(edition.quoted_rows)
    if len(edition.added.rows) == len(pairs):
        warn(
            "No row of this export was released before. If it does hold old votes, under other ids, text or "
            f"--columns, they have been randomized twice: delete {out} and share none of it."
        )
    spent = ledger.account(charge.account).spent()
    say(f"{len(edition.added.rows):,} are new. Account {charge.account!r} still stands at {spent}.")
    with staged(out) as stage:
        make_folder(ids := rows_folder(earlier.receipt.charge_id, charge.id))
        write_pairs(pairs, second_won, stage / PAIRS, ids)
        counts = {"pairs": len(pairs), "new_pairs": len(edition.added.rows), "quoted_rows": edition.quoted_rows}
        receipt, sign = edition_receipt(earlier, charge, counts), signer_after(earlier.folder, options.ledger, out)
        return release.finish(stage, receipt, options, record_source(charge.id, data, pairs), sign)


def edition_receipt(earlier: Release, extension: Charge, parameters: dict[str, Any]) -> Receipt:
    """It names the first charge, which paid for every edition."""
    paid = earlier.receipt.model_dump(include={"account", "charge_id", "charged"})
    scrubbed = {"scrubbed": True} if "scrubbed" in earlier.receipt.parameters else {}
    return Receipt(**release.claims(earlier.plan, parameters | scrubbed | {"edition": extension.id}), **paid)


def _require_scrubbed_alike(earlier: Release, pairs: PrivatePairs) -> None:
    """Scrubbing changes the text by which a row is known."""
    if (was_scrubbed := "scrubbed" in earlier.receipt.parameters) != pairs.snapshot.is_scrubbed:
        then, now = ("scrubbed", "is not") if was_scrubbed else ("unscrubbed", "is scrubbed")
        raise InputError(
            f"{earlier.folder} began with {then} data and this export {now}, so old votes could look new and be "
            "randomized twice; prepare each export as the first was, or pay for a new release"
        )


def _inherit(options: ReleaseOptions, earlier: Release, settings: dict[str, Any]) -> ReleaseOptions:
    plan = earlier.plan
    fixed = {
        "epsilon": plan.epsilon,
        "account": earlier.receipt.account,
        "max_per_annotator": plan.max_per_annotator,
        "ties": plan.ties,
        "already_randomized": plan.by_collector,
    }
    for name in options.given(*fixed):
        if getattr(options, name) != fixed[name]:
            raise InputError(f"{earlier.folder} has {flag(name)} {fixed[name]}, which an extension cannot change")
    usual = {name: value for name, value in settings.items() if name in ReadingOptions.model_fields and value}
    usual |= {} if settings["by_id"] else {"id_column": None}
    options = options.model_copy(update=usual | options.model_dump(include=set(options.given(*usual))) | fixed)
    if settings["by_id"] and not options.id_column:
        raise InputError(f"{earlier.folder} knows its rows by their ids; give --id-column")
    if bool(options.annotator_column) != bool(plan.max_per_annotator):
        raise InputError(
            f"{earlier.folder} was released with{'' if plan.max_per_annotator else 'out'} --annotator-column"
        )
    return options.model_copy(update={"extend": str(earlier.folder)})
