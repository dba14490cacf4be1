"""What is made from a release for free: a copy of it, or its votes at a smaller ε."""

from functools import partial
from pathlib import Path

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import Release
from privray.artifacts.specs import write_spec
from privray.data.pair_files import PAIRS
from privray.mechanisms.votes.randomized_response import VotePlan, derive_votes
from privray.privacy.coins import Coins
from privray.privacy.receipt import Kind, Receipt
from privray.reports.pages import write_release_pages
from privray.runtime.console import say
from privray.workflows.options import SpendingOptions


def describe(options: SpendingOptions, data: str | list[str], stage: Path, receipt: Receipt) -> None:
    """Write an output's config, and its pages if it has pairs to show."""
    write_spec(stage, options.command, options, data)
    if receipt.kind not in (Kind.UNFINISHED_RUN, Kind.REWARDS):
        write_release_pages(stage, receipt)


def publish_again(
    source: Release, options: SpendingOptions, out: Path, coins: Coins | None, data: str | None = None
) -> Receipt:
    """Copy a release to `out`, flipping more of its votes if a smaller ε is asked for. `data` is what was given."""
    receipt = source.receipt.as_parent()
    require_nobody_forgotten(source.folder, [receipt], options.ledger)

    def write(stage: Path) -> Receipt:
        if options.epsilon and options.epsilon != receipt.epsilon:
            return derive(source.pairs, receipt, options.epsilon, coins, stage)
        source.copy_to(stage)
        return receipt

    say(f"Nothing is charged: this release was paid for at {receipt.charged.guarantee}.")
    sign = signer_after(source.folder, options.ledger, out)
    return publish(out, write, sign, partial(describe, options, data or str(source.folder)))


def derive(pairs: Path, parent: Receipt, epsilon: float, coins: Coins | None, stage: Path) -> Receipt:
    """Write released votes to `stage` at a smaller ε, and give their receipt."""
    before = VotePlan.of(parent)
    plan = derive_votes(pairs, before, epsilon, coins or Coins(), stage / PAIRS)
    say(f"The votes are derived from those at ε = {before.epsilon:g}, by flipping more of them.")
    return Receipt.making(plan.claim(parent.facts), parent.paid, [parent.with_totals()])
