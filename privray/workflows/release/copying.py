"""What is made from releases for free: a copy, the same votes at a smaller ε, or several side by side."""

from collections import Counter
from functools import partial
from pathlib import Path

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import Release, VoteRelease
from privray.artifacts.specs import write_spec
from privray.data import exposure
from privray.data.pair_files import PAIRS, part_files
from privray.data.scanning import snapshot_of_release
from privray.mechanisms.votes.randomized_response import MECHANISM, VotePlan, derive_votes, joint_guarantee
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts, Part
from privray.privacy.guarantee import Unit
from privray.privacy.receipt import Claim, Kind, Receipt
from privray.reports.pages import write_release_pages
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import copy_file, locate
from privray.workflows.options import SpendingOptions, flag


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


def open_several(options: SpendingOptions) -> list[Release]:
    releases = [Release.open(folder) for folder in dict.fromkeys(map(locate, options.data))]
    if given := options.given("epsilon", "account", *options.private_only()):
        raise InputError(f"{flag(given[0])} cannot be used with several releases, which each keep their own")
    if len({one.is_thumbs for one in releases}) > 1:
        raise InputError("some of these releases have thumbs and some pairs, and one objective cannot train on both")
    paid: dict[str, Path] = {}
    for one in releases:
        if not isinstance(one, VoteRelease):
            raise InputError(f"{one.folder} can be trained on only alone")
        if (other := paid.setdefault(one.receipt.charge_id, one.folder)) != one.folder:
            raise InputError(f"{other} and {one.folder} come from one charge, and so repeat rows; give the latest")
    return releases


def publish_mixture(releases: list[Release], options: SpendingOptions, out: Path) -> Receipt:
    parents = [one.receipt.as_parent() for one in releases]
    guarantee, plans = joint_guarantee([one.guarantee for one in parents]), list(map(VotePlan.of, parents))
    cap = sum(plan.max_per_annotator or 0 for plan in plans) if guarantee.unit != Unit.VOTE else None
    ties = "drop" if any(plan.ties == "drop" for plan in plans) else "coin"
    whole = VotePlan(
        float(guarantee.epsilon), cap, ties, any(plan.by_collector for plan in plans), releases[0].is_thumbs
    )

    def write(stage: Path) -> Receipt:
        for number, one in enumerate(releases):
            for part in part_files(one.pairs):
                copy_file(part, stage / PAIRS / f"{number:04d}-{part.name}")
        counts = _counts([one.facts for one in parents], stage / PAIRS)
        parts = [Part(pairs=one.count, flip_probability=one.receipt.facts.flip_probability or 0) for one in releases]
        edition = next(filter(None, (one.facts.edition for one in parents)), None)
        protected = f"{whole.protected()} That is the releases' sum; what is in only one of them has that one's ε."
        limits = whole.not_protected(counts | Facts(edition=edition))
        return Receipt.making(
            Claim(MECHANISM, guarantee, counts | Facts(releases=parts), protected, limits), parents[0].paid, parents
        )

    say(f"Nothing is charged: these {len(releases)} releases were paid for.")
    signers, folders = (
        [signer_after(one.folder, options.ledger, out) for one in releases],
        [str(one.folder) for one in releases],
    )
    return publish(out, write, signers[0] if all(signers) else None, partial(describe, options, folders))


def _counts(parents: list[Facts], pairs: Path) -> Facts:
    """Count the exposed rows anew, since one release may quote a response of another's."""
    exposed = sum((Counter(exposure.from_facts(parent)) for parent in parents), Counter[str]())
    with scratch() as temporary:
        snapshot = snapshot_of_release(pairs, None, temporary)
        quoted = int(snapshot.quoted(snapshot.quotes["key"]).any(axis=1).sum())
    counts = Facts(pairs=len(snapshot.index)) | exposure.as_facts(exposed | Counter({exposure.QUOTED: quoted}))
    return counts | Facts(kept_telling_rows=True) if any(parent.kept_telling_rows for parent in parents) else counts
