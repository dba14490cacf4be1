"""Make a release of votes appear, with its receipt: what first releases, editions and copies share."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.releases import SOFT_LABELS, Release
from privray.artifacts.signing import signer_after
from privray.artifacts.specs import record_reuse, write_spec
from privray.data.pair_files import PAIRS
from privray.data.pairs import Vote
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.mechanisms.votes.randomized_response import MECHANISM, VotePlan, derive_votes, public_counts
from privray.methods.rules import vote_plan
from privray.models.rewards import REWARDS
from privray.privacy.coins import Coins
from privray.privacy.receipt import Cost, Receipt, Sign
from privray.reports.pages import write_release_pages
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.locations import copy_file
from privray.runtime.storage import copy_folder, replaced, staged
from privray.workflows.inputs import PrivateData
from privray.workflows.options import SpendingOptions


def require_no_ties(snapshot: Snapshot, plan: VotePlan) -> None:
    if plan.by_collector and (snapshot.index["vote"] == Vote.TIE).any():
        raise InputError(
            "the data has ties, but votes that were randomized never do; check the file, or leave out "
            "--already-randomized"
        )


def counts_of(pairs: PrivatePairs, plan: VotePlan, most_votes: int | None = None) -> dict[str, Any]:
    counts = public_counts(pairs, by_person=plan.max_per_annotator is not None, most_votes=most_votes)
    return counts | ({"scrubbed": True} if pairs.snapshot.is_scrubbed else {})


def names_kept(data: PrivateData[Any], folder: Path) -> AbstractContextManager[Path | None]:
    """Give the private folder for an edition's row ids and annotators, if the data has either."""
    return replaced(folder) if data.reader.id_column or data.reader.annotator_column else nullcontext()


def publish_again(
    source: Release, options: SpendingOptions, out: Path, coins: Coins | None, data: str | None = None
) -> Receipt:
    """Copy a release to `out`, flipping more of its votes if a smaller ε is asked for. `data` is what was given."""
    receipt = source.receipt.as_parent()
    require_nobody_forgotten(source.folder, [receipt], options.ledger)
    with staged(out) as stage:
        if options.epsilon in (None, receipt.epsilon):
            copy_folder(source.pairs, stage / PAIRS)
            if source.is_synthetic and "reward_model" not in receipt.parameters:
                copy_file(Release.open(source.folder, REWARDS).folder / REWARDS, stage / REWARDS)
            if source.soft_labels() is not None:
                copy_file(source.folder / SOFT_LABELS, stage / SOFT_LABELS)
        else:
            receipt = derive(source.pairs, receipt, options, coins, stage)
        say(f"Nothing is charged: this release was paid for at {receipt.charged.guarantee}.")
        return finish(
            stage, receipt, options, data or str(source.folder), signer_after(source.folder, options.ledger, out)
        )


def publish_copy(
    source: Release, data: PrivateData[Any], pairs: PrivatePairs, out: Path, options: SpendingOptions
) -> Receipt:
    """Give private data the release that was made from just that data before."""
    say(f"These rows were released before, to {source.folder}, so this is a copy of that release.")
    return publish_again(source, options, out, None, record_reuse(source.receipt.charge_id, data.locations, pairs))


def derive(pairs: Path, parent: Receipt, options: SpendingOptions, coins: Coins | None, stage: Path) -> Receipt:
    """Write released votes to `stage` at the options' smaller ε, and give their receipt."""
    before = VotePlan.of(parent)
    plan = derive_votes(pairs, before, vote_plan(options).epsilon, coins or Coins(), stage / PAIRS)
    say(f"The votes are derived from those at ε = {before.epsilon:g}, by flipping more of them.")
    paid = parent.model_dump(include={"account", "charge_id", "charged"})
    return Receipt(**claims(plan, parent.parameters), **paid, parents=[parent.with_totals()])


def claims(plan: VotePlan, counts: dict[str, Any]) -> dict[str, Any]:
    return {
        **Cost.of(plan.guarantee).model_dump(),
        "mechanism": MECHANISM,
        "parameters": counts | plan.parameters(),
        "protected": plan.protected(),
        "not_protected": plan.not_protected(counts),
    }


def finish(
    stage: Path, receipt: Receipt, options: SpendingOptions, data: str | list[str], sign: Sign | None
) -> Receipt:
    write_spec(stage, options.command, options, data)
    write_release_pages(stage, receipt.with_totals())
    return receipt.seal(stage, sign=sign)
