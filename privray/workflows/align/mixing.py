"""`align` on several releases: their pairs side by side, under one receipt."""

from collections import Counter
from pathlib import Path
from typing import Any

from privray.artifacts.releases import Release
from privray.artifacts.signing import signer_after
from privray.data import exposure
from privray.data.pair_files import PAIRS, part_files
from privray.data.scanning import snapshot_of_release
from privray.mechanisms.votes.randomized_response import MECHANISM, VotePlan, joint_guarantee
from privray.privacy.guarantee import Unit
from privray.privacy.receipt import Cost, Receipt
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import copy_file, locate
from privray.runtime.storage import staged
from privray.workflows.align.options import AlignOptions
from privray.workflows.options import flag
from privray.workflows.release import publishing


def open_several(options: AlignOptions) -> list[Release]:
    releases = [Release.open(folder) for folder in dict.fromkeys(map(locate, options.data))]
    if given := options.given("epsilon", "account", *options.private_only()):
        raise InputError(f"{flag(given[0])} cannot be used with several releases, which each keep their own")
    if len({one.is_thumbs for one in releases}) > 1:
        raise InputError("some of these releases have thumbs and some pairs, and one objective cannot train on both")
    paid: dict[str, Path] = {}
    for one in releases:
        if one.is_synthetic or one.is_central or "releases" in one.receipt.parameters:
            raise InputError(f"{one.folder} can be trained on only alone")
        if (other := paid.setdefault(one.receipt.charge_id, one.folder)) != one.folder:
            raise InputError(f"{other} and {one.folder} come from one charge, and so repeat rows; give the latest")
    return releases


def publish_mixture(releases: list[Release], options: AlignOptions, out: Path) -> Receipt:
    parents = [one.receipt.as_parent() for one in releases]
    guarantee = joint_guarantee([parent.guarantee for parent in parents])
    with staged(out) as stage:
        for number, one in enumerate(releases):
            for part in part_files(one.pairs):
                copy_file(part, stage / PAIRS / f"{number:04d}-{part.name}")
        counts = _counts(parents, stage / PAIRS)
        cap = sum(one.plan.max_per_annotator or 0 for one in releases) if guarantee.unit != Unit.VOTE else None
        ties = "drop" if any(one.plan.ties == "drop" for one in releases) else "coin"
        by_collector = any(one.plan.by_collector for one in releases)
        whole = VotePlan(float(guarantee.epsilon), cap, ties, by_collector, releases[0].is_thumbs)
        editions = {"edition": True} if any("edition" in one.parameters for one in parents) else {}
        parts = [{name: parent.parameters[name] for name in ("pairs", "flip_probability")} for parent in parents]
        receipt = Receipt(
            **Cost.of(guarantee).model_dump(),
            **parents[0].model_dump(include={"account", "charge_id", "charged"}),
            mechanism=MECHANISM,
            parameters=counts | {"releases": parts},
            protected=f"{whole.protected()} That is the releases' sum; what is in only one of them has that one's ε.",
            not_protected=whole.not_protected(counts | editions),
            parents=parents,
        )
        say(f"Nothing is charged: these {len(releases)} releases were paid for.")
        signers = [signer_after(one.folder, options.ledger, out) for one in releases]
        return publishing.finish(
            stage, receipt, options, [str(one.folder) for one in releases], signers[0] if all(signers) else None
        )


def _counts(parents: list[Receipt], pairs: Path) -> dict[str, Any]:
    """One release may quote a response of another's."""
    exposed = sum((Counter(exposure.from_parameters(parent.parameters)) for parent in parents), Counter[str]())
    with scratch() as temporary:
        snapshot = snapshot_of_release(pairs, None, temporary)
        quoted = int(snapshot.quoted(snapshot.quotes["key"]).any(axis=1).sum())
    counts = {"pairs": len(snapshot.index), **exposure.as_parameters(exposed | Counter({exposure.QUOTED: quoted}))}
    if any(parent.parameters.get(exposure.UNGUARDED) for parent in parents):
        counts[exposure.UNGUARDED] = True
    return counts
