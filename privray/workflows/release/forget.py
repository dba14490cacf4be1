"""`privray forget`: record an erasure, list what still holds those people, and write a release without them."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.erasure import forgotten_in
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import Release, holds_pairs, summary
from privray.artifacts.vote_index import TRUE_VOTES, open_index, people_in, rows_folder
from privray.data.identity import as_number, person_hashes
from privray.data.pair_files import PAIRS, part_files, read_parquet, write_parquet
from privray.data.snapshot import Mask
from privray.data.votes import Vote
from privray.ledger import erasures
from privray.ledger.accounts import Charge, State
from privray.ledger.opening import AnyLedger, open_ledger
from privray.mechanisms.votes.extension import Released
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods.rules import Workspace
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts, Holders
from privray.privacy.receipt import Receipt, has_receipt, read_receipt, require_unedited
from privray.reports.pages import write_erasure_page, write_release_pages
from privray.runtime.arrays import load_array
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import claim, scratch
from privray.runtime.locations import locate, make_folder
from privray.runtime.storage import is_occupied, output_path, private_file, replaced, require_free
from privray.workflows.release.editions import Editions
from privray.workflows.release.extending import edition_receipt
from privray.workflows.release.options import ForgetOptions


def run(options: ForgetOptions, coins: Coins | None = None) -> dict[str, Any]:
    """`coins` is for tests."""
    out, folder, ledger = output_path(options.out), locate(options.release), open_ledger(options.ledger, create=False)
    paid, release = _open(folder)
    people = sorted({person_hashes(name)[0] for name in options.annotator})
    content = hashlib.sha256(paid.edition.encode() + np.array(people, "S16").tobytes()).hexdigest()

    with claim(out) as state, open_index(paid, ledger, release) as index, scratch() as temporary:
        if not index.settings.annotator_column:
            raise InputError(
                f"{folder} has no annotators, as its data did not say who voted; leave the person's rows out of the "
                "export, and start again from that"
            )
        # A killed erasure may have come as far as the ledger. It is finished, and not made again.
        same = index.edition_with(content, out)
        is_finished = same and has_receipt(out) and read_receipt(out).erasure_entry == same.id
        kept = _rows_to_keep(release, people, ledger) if release else None
        if not is_finished:
            require_free(out)
            holders = _who_holds(people, paid, ledger)
            forgotten = Released(forgotten=np.array(people, "S16"))
            edition = same.id if same else index.add(forgotten, erasures.MECHANISM, out, content)
            record = {name: [one for one in editions if one != edition] for name, editions in holders.items()}
            _blank_true_votes(people, record["held_by"], ledger)
            workspace = Workspace(out, state, temporary, options.ledger, coins)
            sums = Editions(index, ledger, workspace, signer_after(folder, options.ledger, out))
            if release and kept is not None and release.receipt.is_edition:
                publish(out, partial(_write_edition, release, kept, edition, record), sums.sign, write_release_pages)
            elif release and kept is not None and sums.left > 0:
                facts = Facts(erasure=record, erasure_entry=edition)
                sums.publish_without(release, kept, facts, lambda _, stage, own: write_release_pages(stage, own))
            else:
                if release:
                    say(f"All {paid.facts.editions} editions of this release are used, so it gets no new one.")
                publish(out, partial(_record_alone, paid, edition, record), sums.sign, write_erasure_page)
    receipt, signed = read_receipt(out), ledger.receipts()
    lists = {
        name: [
            {"out": place, "kind": "model" if found.base_model else "release", "created": found.created}
            for _, place, found in erasures.made_from(signed, editions)
        ]
        for name, editions in (receipt.erasure or {}).items()
    }
    return summary(out, receipt) | {
        "removed": 0 if kept is None or not receipt.facts.pairs else int((~kept).sum()),
        **lists,
    }


def _open(folder: Path) -> tuple[Receipt, Release | None]:
    """Give the receipt of what paid for a folder, and the folder's release if that can have another edition."""
    require_unedited(folder)
    outer = read_receipt(folder)
    own = [entry for entry in outer.own_entries() if entry.charge_id == outer.charge_id]
    if not own or outer.facts.releases or outer.facts.silos:
        raise InputError(f"{folder} was made from several charges; give the release or the run of one of them")
    release = Release.open(folder) if holds_pairs(folder) else None
    return own[-1], release if release and (release.receipt.is_edition or release.receipt.facts.editions > 1) else None


def _rows_to_keep(release: Release, people: list[bytes], ledger: AnyLedger) -> Mask:
    """Leave out these people, and all whom the account or any charge on the same rows has forgotten before."""
    receipt = release.receipt
    accounts = {receipt.account, *(charge.account for charge in ledger.charges_beside(receipt.charge_id))}
    gone = {*people, *forgotten_in(one for one, _ in ledger.erasures() if one.account in accounts).people}

    names = _annotators(rows_folder(receipt.charge_id, receipt.edition))
    if len(names) != release.count:
        raise InputError(
            f"the owner's list of who voted in {release.folder} is damaged or missing; copy it from a backup"
        )
    kept = _are_others(names, gone)
    if not kept.any():
        raise InputError(f"{release.folder} has no other annotator's rows, so nothing would be left; delete it instead")
    return kept


def _who_holds(forgotten: list[bytes], paid: Receipt, ledger: AnyLedger) -> Holders:
    """Find the charges that hold these people. Only one whose data said who voted has a list of them."""
    beside = [
        charge for charge in ledger.charges_beside(paid.charge_id) if charge.id and charge.account != paid.account
    ]
    charges = ledger.account(paid.account).charges + beside + [one for c in beside for one in ledger.extensions(c.id)]
    wanted = set(map(as_number, forgotten))

    holders: Holders = {"held_by": [], "may_be_held_by": []}
    unseen = set(wanted)
    for charge in (charge for charge in charges if charge.state == State.COMMITTED):
        if people := _people_of(charge):
            holders["held_by"] += [charge.id] if wanted & people else []
            unseen -= people
        elif charge.mechanism != erasures.MECHANISM:
            holders["may_be_held_by"].append(charge.id)
    if unseen:
        raise InputError("--annotator names someone with no row in anything that this account paid for; check the id")
    return holders


def _people_of(charge: Charge) -> set[int]:
    names = set(filter(None, _annotators(rows_folder(charge.extends or charge.id, charge.id))))
    if names or charge.extends:
        return {as_number(person_hashes(name)[0]) for name in names}
    return set(people_in(charge.id).tolist())


def _annotators(ids: Path) -> list[str | None]:
    try:
        files = part_files(ids) if is_occupied(ids) else []
        return [name for file in files for name in read_parquet(file)["annotator"].to_pylist()]
    except ValueError:
        # An earlier release could leave a file half written.
        return []


def _blank_true_votes(people: list[bytes], editions: list[str], ledger: AnyLedger) -> None:
    """Take these people's votes out of what the owner's folder keeps for later editions of a noisy sum."""
    for charge in filter(None, map(ledger.charge, editions)):
        ids = rows_folder(charge.extends or charge.id, charge.id)
        if (ids / TRUE_VOTES).exists():
            votes = np.array(load_array(ids / TRUE_VOTES))
            votes[~_are_others(_annotators(ids), set(people))] = Vote.TIE
            with private_file(ids / TRUE_VOTES) as file:
                np.save(file, votes)


def _are_others(names: list[str | None], people: set[bytes]) -> Mask:
    return np.array([not name or people.isdisjoint(person_hashes(name)) for name in names])


def _write_edition(release: Release, kept: Mask, edition: str, record: Holders, stage: Path) -> Receipt:
    before = release.receipt
    _copy_rows(release.pairs, stage / PAIRS, kept)
    with replaced(rows_folder(before.charge_id, edition)) as ids:
        _copy_rows(rows_folder(before.charge_id, before.edition), ids, kept)

    # Fewer rows expose no more than all of them did.
    counts = before.facts.only("quoted_rows", "exposed_rows", "kept_telling_rows", "most_votes_of_one_person")
    return edition_receipt(before, edition, counts | Facts(pairs=int(kept.sum()), erasure=record), VotePlan.of(before))


def _record_alone(paid: Receipt, edition: str, record: Holders, stage: Path) -> Receipt:
    """Where every person affects all of an output, there is no edition without one. The receipt alone is left."""
    facts = paid.facts.without("training", "synthesis") | Facts(pairs=0, edition=edition, erasure=record)
    return Receipt.making(paid.claim._replace(facts=facts), paid.paid)


def _copy_rows(source: Path, target: Path, kept: Mask) -> None:
    make_folder(target)
    for part in part_files(source):
        table = read_parquet(part)
        own, kept = np.split(kept, [len(table)])
        if own.any():
            write_parquet(table.filter(own), target / part.name, write_statistics=False, use_dictionary=False)
