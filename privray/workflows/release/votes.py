"""Get private votes ready to release: a first time, for a charge, or with the votes that are out already, for free."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from privray.artifacts.charging import Payer, data_in_turn
from privray.artifacts.specs import record_source
from privray.artifacts.vote_index import begin_index, rows_folder
from privray.data.pair_files import PAIRS
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.mechanisms.votes.extension import Released
from privray.mechanisms.votes.randomized_response import MECHANISM, VotePlan, release_votes
from privray.methods.rules import vote_plan
from privray.privacy.coins import Coins
from privray.privacy.receipt import Cost, Receipt
from privray.runtime.storage import staged
from privray.workflows.inputs import PrivateData, report_selection
from privray.workflows.options import SpendingOptions
from privray.workflows.release import earlier, extending, publishing


@dataclass(frozen=True)
class Prepared:
    """`publish` makes the release appear, with the options that it is given as its config."""

    pairs: PrivatePairs
    publish: Callable[[SpendingOptions], Receipt]
    is_free: bool = False


@contextmanager
def preparing(
    data: PrivateData[Any], snapshot: Snapshot, payer: Payer, temporary: Path, coins: Coins | None
) -> Iterator[Prepared]:
    """Runs on the same data take turns in this block, so that only the first of them pays."""
    pairs = data.select(snapshot)
    plan = replace(vote_plan(data.options, pairs), is_thumbs=snapshot.is_thumbs)
    publishing.require_no_ties(snapshot, plan)

    with ExitStack() as held:
        held.enter_context(data_in_turn(snapshot))
        releases = [] if data.options.fresh_coins else earlier.releases_of(pairs, payer, plan)
        if releases:
            extension = earlier.first_that_extends(releases, data, snapshot, payer, temporary, coins, held)
            yield Prepared(
                extension.edition.pairs,
                partial(extending.publish, extension, payer.out, temporary, coins),
                is_free=True,
            )
        else:
            data.settle_doubts(pairs)
            payer.require_room(plan.guarantee)
            yield Prepared(pairs, partial(_publish_first, data, pairs, plan, payer, coins))


def _publish_first(
    data: PrivateData[Any],
    pairs: PrivatePairs,
    plan: VotePlan,
    payer: Payer,
    coins: Coins | None,
    options: SpendingOptions,
) -> Receipt:
    """Charge for the votes, randomize them, and make the release appear at `payer.out`."""
    report_selection(pairs, is_public=True)
    counts = publishing.counts_of(pairs, plan)
    with payer.paying(pairs, plan.guarantee, MECHANISM, plan, coins) as (charge, coins), staged(payer.out) as stage:
        reference = record_source(charge.id, data.locations, pairs)
        with publishing.names_kept(data, rows_folder(charge.id, charge.id)) as ids:
            second_won = release_votes(pairs, plan, coins, stage / PAIRS, ids)
        released = Released.of(pairs.snapshot, pairs.kept, second_won, pairs.quotes_in(pairs.kept))
        begin_index(charge.id, released, data.index_settings, extending.content_of(pairs, payer.ledger))

        claims = publishing.claims(plan, counts)
        claims["not_protected"] += payer.other_charges(charge)
        receipt = Receipt(**claims, account=charge.account, charge_id=charge.id, charged=Cost.of(charge.cost))
        return publishing.finish(stage, receipt, options, reference, payer.sign)
