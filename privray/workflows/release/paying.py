"""From private data to a published output, for every method: free where it was paid for before, and else charged."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from privray.artifacts.charging import Payer, data_in_turn
from privray.artifacts.publishing import Describe, pay_and_publish
from privray.artifacts.releases import Release
from privray.artifacts.specs import record_reuse
from privray.artifacts.vote_index import open_index
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.ledger.opening import open_ledger
from privray.methods import Votes
from privray.methods.rules import Workspace
from privray.privacy.receipt import Receipt
from privray.runtime.console import say
from privray.workflows.inputs import PrivateData, report_selection
from privray.workflows.options import SpendingOptions
from privray.workflows.release import copying, earlier, extending
from privray.workflows.release.editions import Editions, inputs_of


@dataclass(frozen=True)
class Prepared:
    """`publish` makes the output appear, with the options that it is given. `reused` is a release that it copies."""

    pairs: PrivatePairs
    publish: Callable[[SpendingOptions], Receipt]
    reused: Release | None = None


def open_payer(options: SpendingOptions, workspace: Workspace) -> Payer:
    """Refuse at once a run that the account could not pay for, before the data is read."""
    payer, method = (
        Payer(open_ledger(options.ledger), options.account, workspace.out, workspace.state),
        options.privacy_method,
    )
    payer.precheck(method.rules.cost(options.settings), may_be_free=method.releases and not options.fresh_coins)
    return payer


@contextmanager
def preparing(
    data: PrivateData[Any], payer: Payer, workspace: Workspace, snapshot: Snapshot | None = None
) -> Iterator[Prepared]:
    """Read the data, unless its `snapshot` is given. Runs on the same rows take turns here, so only the first pays."""
    options: SpendingOptions = data.options
    rules, settings = options.privacy_method.rules, options.settings
    pairs = data.select(snapshot or data.snapshot_without_forgotten(payer.ledger, payer.account, workspace.scratch))
    cost = rules.cost(settings, rules.public_count(settings, pairs))
    with ExitStack() as held:
        if (prepared := find_free(data, pairs, payer, workspace, held)) is None:
            data.settle_doubts(pairs)
            payer.require_room(cost)
            prepared = Prepared(pairs, lambda final: pay(data, pairs, payer, workspace, final))
        yield prepared


def find_free(
    data: PrivateData[Any],
    pairs: PrivatePairs,
    payer: Payer,
    workspace: Workspace,
    held: ExitStack,
    sweep: Path | None = None,
) -> Prepared | None:
    """Find an earlier release that serves for these rows, or ask what to do. Those inside a `sweep` do not count."""
    method = data.options.privacy_method
    if not method.releases:
        return None
    held.enter_context(data_in_turn(pairs.snapshot))
    if data.options.fresh_coins:
        return None
    if method.trains_on is Votes.RELEASED:
        if not (charges := earlier.releases_of(pairs, payer, method.rules.plan(data.options.settings, pairs))):
            return None
        extension = earlier.first_that_extends(charges, data, pairs.snapshot, payer, workspace, held)
        return Prepared(extension.edition.pairs, partial(extending.publish_edition, extension, workspace))
    if "editions" in method.own_options and (
        found := earlier.with_editions(pairs, payer, method.rules.mechanism, sweep)
    ):
        charge, paid = found
        editions = Editions(held.enter_context(open_index(paid, payer.ledger)), payer.ledger, workspace, payer.sign)
        with earlier.asking_if_refused(charge, data):
            return next_edition(data, pairs.snapshot, editions)
    release = earlier.same_payment(data, pairs, payer, inputs_of(data.options, pairs), apart_from=sweep)
    return _copy_of(release, data, pairs, payer.out) if release else None


def next_edition(data: PrivateData[Any], snapshot: Snapshot, editions: Editions) -> Prepared:
    data = editions.as_paid_for(data)
    pairs = editions.select(data, snapshot)
    if same := editions.with_the_same(data.options, pairs):
        return _copy_of(same, data, pairs, editions.workspace.out)
    editions.require_one_left()
    return Prepared(pairs, partial(editions.publish_export, data, pairs))


def _copy_of(release: Release, data: PrivateData[Any], pairs: PrivatePairs, out: Path) -> Prepared:
    def copy(options: SpendingOptions) -> Receipt:
        say(f"These rows were released before, to {release.folder}, so this is a copy of that release.")
        reference = record_reuse(release.receipt.charge_id, data.locations, pairs)
        return copying.publish_again(release, options, out, None, reference)

    return Prepared(pairs, copy, release)


def pay(
    data: PrivateData[Any],
    pairs: PrivatePairs,
    payer: Payer,
    workspace: Workspace,
    options: SpendingOptions,
    describe: Describe | None = None,
) -> Receipt:
    """Let the method do all that can fail, and then charge for its plan and publish what it writes."""
    method, settings = options.privacy_method, options.settings
    report_selection(pairs, is_public=method.is_private and not method.protects_text)
    plan = method.rules.plan(settings, pairs)
    payer.require_room(plan.guarantee, plan)
    is_copied_later = method.releases and method.trains_on is not Votes.RELEASED
    source = data.as_input(pairs, inputs_of(data.options, pairs) if is_copied_later else None)
    draft, describe = (
        method.rules.draft(plan, settings, source, workspace),
        describe or partial(copying.describe, options),
    )
    return pay_and_publish(payer, source, method.rules.mechanism, plan, draft, workspace.coins, describe)
