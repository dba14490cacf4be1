"""A new edition of a release, in which only new rows meet the coins."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.charging import contents_of, earlier_charges
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import Release, VoteRelease
from privray.artifacts.specs import record_reuse
from privray.artifacts.vote_index import VoteIndex, content_of, open_index, rows_folder
from privray.data.columns import NO_PROMPT, normal_path, parse_columns
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot, is_among
from privray.data.votes import parse_vote_values
from privray.ledger.opening import AnyLedger, open_ledger
from privray.mechanisms.votes.extension import ALIAS, MAY_BE_OLD, Edition, Released, extend
from privray.mechanisms.votes.randomized_response import MECHANISM, VotePlan, public_counts
from privray.methods import Votes
from privray.methods.privdpo import require_no_ties
from privray.methods.rules import Workspace
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.receipt import Receipt, Sign
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.workflows.inputs import PrivateData, open_input, report_selection
from privray.workflows.options import NO_COLUMN, SpendingOptions, flag
from privray.workflows.release import copying
from privray.workflows.release.options import FOR_A_REWARD, ReleaseOptions


class MismatchError(InputError):
    """The data is not read as it was first released. `as_released` has the options that would read it so."""

    def __init__(self, message: str, as_released: dict[str, Any]) -> None:
        super().__init__(message)
        self.as_released = as_released


@dataclass(frozen=True)
class Extension:
    """An edition that has passed every check, and of which nothing is stored yet."""

    data: PrivateData[Any]
    index: VoteIndex
    edition: Edition
    ledger: AnyLedger
    sign: Sign | None


def extend_named_release(earlier: Release, options: ReleaseOptions, workspace: Workspace) -> Receipt:
    """Carry out `--extend`. Whatever is not given is as it was for the first edition."""
    earlier, ledger = earlier.as_votes("extended"), open_ledger(options.ledger, create=False)
    if options.privacy_method.trains_on is not Votes.RELEASED or options.given(*FOR_A_REWARD):
        name = flag(options.given("method", *FOR_A_REWARD)[0])
        raise InputError(f"{earlier.folder} was made by privdpo, so {name} has no part in extending it")
    if not earlier.receipt.is_edition:
        raise InputError(
            f"{earlier.folder} is derived; give the release that was paid for, or its latest edition. You "
            "can then derive from the result for free"
        )

    with open_index(earlier.receipt, ledger, earlier) as index:
        data = open_input(_inherit(options, earlier, index))
        if not isinstance(data, PrivateData):
            raise InputError(f"--extend takes a new export of the private data, but {data.folder} is a release")
        try:
            data = as_first_released(data, index, is_asked_for=True)
        except MismatchError as error:
            raise InputError(f"{earlier.folder} cannot be extended so: {error}") from None

        snapshot = data.snapshot_without_forgotten(ledger, earlier.receipt.account, workspace.scratch)
        sign = signer_after(earlier.folder, options.ledger, workspace.out)
        return publish_edition(prepare(data, snapshot, index, ledger, workspace, sign), workspace, data.options)


def _inherit(options: ReleaseOptions, earlier: VoteRelease, index: VoteIndex) -> ReleaseOptions:
    plan, settings = earlier.plan, vars(index.settings)
    if options.epsilon not in (None, plan.epsilon):
        raise InputError(f"{earlier.folder} has --epsilon {plan.epsilon}, which an extension cannot change")
    usual = {name: settings[name] for name in ("id_column", "annotator_column", "drop_quoting_rows", "repeats")}
    if not options.given("vote_values", "good_from"):
        usual |= {"good_from": settings["good_from"]}
    usual |= {
        "epsilon": plan.epsilon,
        "account": earlier.receipt.account,
        "max_per_annotator": plan.max_per_annotator,
        "ties": plan.ties,
        "already_randomized": plan.by_collector,
    }
    if not plan.max_per_annotator:
        if options.annotator_column not in (None, NO_COLUMN) and options.protect != "row":
            raise InputError(f"{earlier.folder} was released without --annotator-column, and protects each row alone")
        usual["protect"] = "row"
    given = options.model_dump(include=set(options.given(*usual)))
    return options.model_copy(update=usual | given | {"extend": str(earlier.folder)})


def as_first_released(data: PrivateData[Any], index: VoteIndex, *, is_asked_for: bool) -> PrivateData[Any]:
    """Require the reading options of the first edition. Other ones may be meant to mend a mistake in it.

    Whoever asks for an extension wants the released votes, so their export may name its columns otherwise.
    """
    options, settings, plan = data.options, index.settings, VotePlan.of(index.receipt)
    if data.is_thumbs != plan.is_thumbs:
        then, now = ("thumbs", "pairs") if plan.is_thumbs else ("pairs", "thumbs")
        raise InputError(f"that release holds {then}, and this export has {now}; release it on its own")

    # By its flag: what the release had, and whether this is the same.
    comparisons: dict[str, tuple[Any, bool]] = {
        "account": (index.receipt.account, options.account in (None, index.receipt.account)),
        "epsilon": (plan.epsilon, options.epsilon <= plan.epsilon),
        "protect": ("person" if plan.max_per_annotator else "row", options.by_person == bool(plan.max_per_annotator)),
        "max_per_annotator": (plan.max_per_annotator, options.annotator_cap == plan.max_per_annotator),
        "ties": (
            plan.ties,
            options.ties == plan.ties or (plan.ties == "drop" and index.receipt.facts.scrubbed),
        ),
        "already_randomized": (
            plan.by_collector or None,
            options.settings.already_randomized == plan.by_collector,
        ),
        "good_from": (settings.good_from, options.good_from == settings.good_from),
        "vote_values": (
            settings.vote_values,
            parse_vote_values(options.vote_values) == parse_vote_values(settings.vote_values),
        ),
        "columns": (settings.columns, is_asked_for or _mapping(options.columns) == _mapping(settings.columns)),
    }
    if plan.max_per_annotator and options.by_person and not is_asked_for:
        comparisons["annotator_column"] = (settings.annotator_column, _is_same_column(data, settings.annotator_column))
    if differing := {name: then for name, (then, is_same) in comparisons.items() if not is_same}:
        name, then = next(iter(differing.items()))
        shown = f"{then:g}" if isinstance(then, float) else then
        had = f"no {flag(name)}" if then is None else f"{flag(name)} {shown}"
        if "protect" in differing and plan.max_per_annotator:
            differing["annotator_column"] = settings.annotator_column
        raise MismatchError(f"that release has {had}, which an extension cannot change", differing)

    inherited = {"repeats": options.repeats or settings.repeats, "ties": plan.ties}
    return replace(data, options=options.model_copy(update=inherited))


def _mapping(columns: str | None) -> dict[str, list[str]]:
    return parse_columns(columns) if columns else {}


def _is_same_column(data: PrivateData[Any], column: str | None) -> bool:
    return data.reader.annotator_column == normal_path(column or "")


def prepare(
    data: PrivateData[Any],
    snapshot: Snapshot,
    index: VoteIndex,
    ledger: AnyLedger,
    workspace: Workspace,
    sign: Sign | None,
) -> Extension:
    plan, past, aliases = VotePlan.of(index.receipt), index.released(), np.empty(0, ALIAS)
    temporary, is_respelt = workspace.scratch, False
    if index.settings.first_formats or _may_have_had_less(past, snapshot):
        # Its rows may hold text as it was read then, which only the reader can tell.
        aliases = index.aliases_at_hand(temporary) if index.settings.first_formats else aliases
        texts = frozenset([*past.rows["text"].tolist(), *aliases["text"].tolist()])
        reader = replace(data.reader, released=texts, forgotten=snapshot.forgotten)
        snapshot = replace(data, reader=reader).snapshot(temporary)
        spelt_alike = np.array(snapshot.aliases, ALIAS)
        exported = aliases["text"][is_among(aliases["text"], snapshot.keys["text"])]
        is_respelt = not is_among(exported, spelt_alike["text"]).all()
        aliases = np.concatenate([aliases, spelt_alike])
        past = past.with_aliases(aliases).respelt(snapshot.numbered_people)

    require_no_ties(snapshot, plan)
    if not (snapshot.keys["id"].all() and past.rows["any_case_id"].all()):
        _require_scrubbed_alike(index.receipt, snapshot)
    edition = extend(snapshot, past, plan, data.rules, workspace.coins or Coins())
    edition = replace(edition, added=replace(edition.added, aliases=aliases))

    if is_respelt and edition.is_new.any() and len(unknown := index.without_aliases(past)):
        raise InputError(
            f"this export spells released rows otherwise, and {len(unknown):,} more are known only as they were spelt "
            "then, so they could be randomized twice; give --extend the newest edition, or keep the earlier spelling"
        )
    data.settle_doubts(edition.pairs, is_paying=False)
    _require_same_people(data, index, edition)
    _require_same_prompts(data, index, edition)
    require_unpaid_elsewhere(edition.pairs, index.receipt, ledger)
    return Extension(data, index, edition, ledger, sign)


def _may_have_had_less(past: Released, snapshot: Snapshot) -> bool:
    """Say whether rows that look new may have been released without their tools, reasoning or history."""
    now, then = snapshot.keys["text"], past.rows["text"]
    return not (is_among(now[snapshot.traits["has_legacy"]], then).all() or is_among(then, now).all())


def _require_scrubbed_alike(receipt: Receipt, snapshot: Snapshot) -> None:
    """Scrubbing changes the text by which a row is known."""
    if (was_scrubbed := receipt.facts.scrubbed) != snapshot.is_scrubbed:
        then, now = ("scrubbed", "is not") if was_scrubbed else ("unscrubbed", "is scrubbed")
        raise InputError(
            f"that release began with {then} data and this export {now}, so old votes could look new and be "
            "randomized twice; prepare each export as the first was"
        )


def _require_same_people(data: PrivateData[Any], index: VoteIndex, edition: Edition) -> None:
    """A column may be renamed, but only released rows can show that it still holds the same names."""
    then = index.settings.annotator_column
    if not data.options.by_person or _is_same_column(data, then):
        return
    is_still_there = normal_path(then or "").partition(".")[0] in edition.pairs.snapshot.columns
    if is_still_there or not edition.recognised or MAY_BE_OLD in edition.pairs.dropped:
        raise InputError(
            f"the first release had --annotator-column {then}, and the column {data.options.annotator_column} may name "
            "people otherwise, so someone could pass their cap; give the same column"
        )


def _require_same_prompts(data: PrivateData[Any], index: VoteIndex, edition: Edition) -> None:
    """With other columns, every row may have another text than it was released with."""
    then, now = _mapping(index.settings.columns), data.reader.mapping or {}
    if then != now and not edition.recognised and now.get("prompt") != NO_PROMPT:
        raise InputError(
            "the earlier release had other --columns, and with these, this export matches none of its rows, so a "
            "vote could be randomized twice; export the released rows too, or give the same --columns"
        )


def require_unpaid_elsewhere(pairs: PrivatePairs, receipt: Receipt, ledger: AnyLedger) -> None:
    """New rows are free only if no other release has tossed them, and no other account has counted them."""
    if not (is_new := pairs.kept & ~pairs.telling.history.released).any():
        return
    for charge in earlier_charges(ledger, pairs.snapshot, is_new, latest=False):
        is_own = receipt.charge_id in (charge.id, charge.extends)
        is_another_release = charge.mechanism == receipt.mechanism and not is_own
        if charge.account != receipt.account or is_another_release:
            raise InputError(
                f"some new rows of this export were {'released' if is_another_release else 'paid for'} already, on "
                f"account {charge.account}, and would cost ε twice; leave them out"
            )


def publish_edition(extension: Extension, workspace: Workspace, options: SpendingOptions) -> Receipt:
    """Enter the edition in the index and the ledger, and make it appear at `out`, derived if ε is smaller."""
    data, index, edition, ledger = extension.data, extension.index, extension.edition, extension.ledger
    pairs, first, new_pairs = edition.pairs, index.receipt, len(edition.added.rows)

    ledger.list_data(contents_of(pairs.snapshot), extends=first.charge_id)
    out, content = workspace.out, content_of(pairs, len(ledger.erasures()))
    if not new_pairs and (same := index.edition_with(content)):
        # A killed extension may have come as far as the ledger. It is finished, and not made again.
        edition_id, new_pairs = same.id, same.new_pairs if same.output == str(out) else 0
    else:
        edition_id = index.add(edition.added, MECHANISM, out, content)
    _report(edition, first, new_pairs, ledger)

    plan = VotePlan.of(first)
    counts = public_counts(pairs, by_person=bool(plan.max_per_annotator), most_votes=edition.most_votes)
    counts |= Facts(new_pairs=new_pairs, scrubbed=True) if pairs.snapshot.is_scrubbed else Facts(new_pairs=new_pairs)
    receipt = edition_receipt(
        first, edition_id, counts, replace(plan, ties="drop") if pairs.snapshot.lacks_ties else plan
    )
    epsilon = options.epsilon or plan.epsilon

    def write(stage: Path) -> Receipt:
        folder = (workspace.scratch if epsilon < plan.epsilon else stage) / PAIRS
        with data.as_input(pairs).names_kept(rows_folder(first.charge_id, edition_id)) as ids:
            write_pairs(pairs, edition.second_won, folder, ids)
        return copying.derive(folder, receipt, epsilon, workspace.coins, stage) if epsilon < plan.epsilon else receipt

    reference = record_reuse(edition_id, data.locations, pairs)
    return publish(out, write, extension.sign, partial(copying.describe, options, reference))


def _report(edition: Edition, first: Receipt, new_pairs: int, ledger: AnyLedger) -> None:
    report_selection(edition.pairs, is_public=True)
    if new_pairs:
        say(f"{new_pairs:,} of them are new, and extend an earlier release. The others keep their released votes.")
    else:
        say("All of them were released before, and keep their released votes.")
    say(f"Nothing is charged, so account {first.account!r} still stands at {ledger.balance(first.account)}.")
    if edition.missing:
        say(f"{edition.missing:,} released rows are not in this export. They return, free, if you export all the rows.")


def edition_receipt(first: Receipt, edition: str, counts: Facts, plan: VotePlan) -> Receipt:
    """Make an edition's receipt. It names the first charge, which paid for every edition."""
    counts |= first.facts.only("scrubbed")
    return Receipt.making(
        plan.claim(counts if edition == first.charge_id else counts | Facts(edition=edition)), first.paid
    )
