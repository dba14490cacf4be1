"""PrivDPO and `rr`: the votes are randomized once, into a release, and all training on that is free."""

import math
from collections.abc import Iterator
from dataclasses import replace

from privray.artifacts.publishing import Draft, Payment, PrivateInput
from privray.artifacts.vote_index import begin_index, content_of, rows_folder
from privray.data.pair_files import PAIRS
from privray.data.pairs import Vote
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.ledger.opening import open_ledger
from privray.mechanisms.votes.randomized_response import (
    MECHANISM,
    VotePlan,
    joint_guarantee,
    public_counts,
    release_votes,
)
from privray.methods import Settings
from privray.methods.rules import Rules, Workspace, vote_plan
from privray.privacy.facts import Facts
from privray.privacy.receipt import Receipt
from privray.runtime.errors import InputError


class Flips(Rules[VotePlan]):
    mechanism = MECHANISM

    def plan(self, settings: Settings, pairs: PrivatePairs) -> VotePlan:
        plan = replace(vote_plan(settings, pairs), is_thumbs=pairs.snapshot.is_thumbs)
        require_no_ties(pairs.snapshot, plan)
        return plan

    def plan_of(self, receipt: Receipt) -> VotePlan:
        return VotePlan.of(receipt)

    def draft(self, plan: VotePlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        pairs = source.pairs
        counts = public_counts(pairs, by_person=plan.max_per_annotator is not None)
        if pairs.snapshot.is_scrubbed:
            counts |= Facts(scrubbed=True)
        content = content_of(pairs, len(open_ledger(workspace.ledger).erasures()))

        def write(payment: Payment) -> tuple[Facts, list[str]]:
            charge_id = payment.charge.id
            with source.names_kept(rows_folder(charge_id, charge_id)) as ids:
                second_won = release_votes(pairs, plan, payment.coins, payment.stage / PAIRS, ids)
            begin_index(charge_id, pairs, second_won, source.index_settings, content)
            return counts, plan.not_protected(counts)

        return Draft(write)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        """Check a release, or a model that was trained on one."""
        return _vote_problems(receipt) if receipt.facts.releases is None else _mixture_problems(receipt)


def require_no_ties(snapshot: Snapshot, plan: VotePlan) -> None:
    if plan.by_collector and (snapshot.index["vote"] == Vote.TIE).any():
        raise InputError(
            "the data has ties, but votes that were randomized never do; check the file, or leave out "
            "--already-randomized"
        )


def _mixture_problems(receipt: Receipt) -> Iterator[str]:
    mixture = receipt if receipt.mechanism == MECHANISM else receipt.parents[0]
    joint = joint_guarantee([parent.guarantee for parent in mixture.parents])
    stated = [(part.pairs, part.flip_probability) for part in receipt.facts.releases or []]
    if receipt.guarantee != joint or stated != [
        (one.facts.pairs, one.facts.flip_probability) for one in mixture.parents
    ]:
        yield f"the receipt says {receipt.guarantee}, but the releases that it mixes come to {joint}"


def _vote_problems(receipt: Receipt) -> Iterator[str]:
    plan, flip = VotePlan.of(receipt), receipt.facts.flip_probability or 0
    epsilon, recomputed = plan.epsilon, (plan.max_per_annotator or 1) * abs(math.log1p(-flip) - math.log(flip))
    if not math.isclose(recomputed, epsilon, rel_tol=1e-6):
        yield f"the receipt says ε = {epsilon:g}, but its flip probability gives ε = {recomputed:.6g}"
    if receipt.guarantee != plan.guarantee:
        yield f"the receipt says {receipt.guarantee}, but its parameters give {plan.guarantee}"
    if not receipt.parents and receipt.mechanism == MECHANISM:
        if receipt.charged.guarantee != receipt.guarantee:
            yield f"the release is at {receipt.guarantee}, but was charged {receipt.charged.guarantee}"
        return
    parent = receipt.parents[0]
    if (parent.paid, parent.unit, parent.mechanism) != (receipt.paid, receipt.unit, MECHANISM):
        yield "the receipt names another charge than the release that it came from"
    # Deriving may lower ε. Training leaves it as it is.
    is_derived = receipt.mechanism == MECHANISM
    if epsilon > (parent.epsilon or 0) or (not is_derived and epsilon != parent.epsilon):
        yield f"ε = {epsilon:g} does not follow from its release's ε = {parent.epsilon:g}"
