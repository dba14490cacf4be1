"""Randomized response on votes: the mechanism behind `release`, PrivDPO and `rr`.

Unit: one vote, or with a cap of m for each annotator, all of one person's votes.
Assumes: the prompts and responses are known to the attacker; a vote appears in one row.
Guarantee: each vote is flipped with probability p = 1/(1 + e^(ε/m)), so changing a vote (to a tie
too) changes any release's probability by at most e^(ε/m), and changing m votes by at most e^ε.
A thumb is one bit too, and is flipped alike. At ε = 1 and m = 1, p = 0.2689.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.exposure import as_facts, receipt_limits
from privray.data.pair_files import count_rows, part_files, rewrite_part, write_pairs
from privray.data.pairs import Vote
from privray.data.selection import PrivatePairs
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.guarantee import Guarantee, Unit, as_typed
from privray.privacy.receipt import RANDOMIZED_RESPONSE, Claim, Receipt
from privray.runtime.errors import InputError
from privray.runtime.locations import make_folder

MECHANISM = RANDOMIZED_RESPONSE
THUMBS = "thumbs"
# Far above float64's rounding error, so that no coin is ever less noisy than its receipt says.
_ROUND_UP = 1 + 1e-12


@dataclass(frozen=True)
class VotePlan:
    """The one description that both the coins and the receipt are made from.

    With `by_collector`, the votes were flipped as they were cast, and are not flipped again.
    """

    epsilon: float
    max_per_annotator: int | None = None
    ties: str = "coin"
    by_collector: bool = False
    is_thumbs: bool = False

    @staticmethod
    def of(receipt: Receipt) -> "VotePlan":
        if (facts := receipt.facts).ties is None:
            raise InputError("this receipt is not for flipped votes")
        by_collector, is_thumbs = facts.randomized_by is not None, facts.feedback == THUMBS
        return VotePlan(receipt.epsilon or 0, facts.max_per_annotator, facts.ties, by_collector, is_thumbs)

    @property
    def guarantee(self) -> Guarantee:
        unit = Unit.VOTE if self.max_per_annotator is None else Unit.ANNOTATOR_VOTES
        return Guarantee(unit, as_typed(self.epsilon))

    @property
    def flip_probability(self) -> float:
        return 1 / (1 + math.exp(self.epsilon / (self.max_per_annotator or 1)))

    @property
    def information(self) -> float:
        """The share of a vote's information that its flip leaves: tanh²(ε/2m), which is 21% at ε = 1."""
        return (1 - 2 * self.flip_probability) ** 2

    def parameters(self) -> dict[str, Any]:
        return (
            {
                "flip_probability": self.flip_probability,
                "max_per_annotator": self.max_per_annotator,
                "ties": self.ties,
            }
            | ({"randomized_by": "the collector"} if self.by_collector else {})
            | ({"feedback": THUMBS} if self.is_thumbs else {})
        )

    def protected(self) -> str:
        odds = f"by more than a factor of e^{self.epsilon:g} = {math.exp(self.epsilon):.3g}"
        vote = "thumb" if self.is_thumbs else "vote"
        if self.max_per_annotator is None:
            return f"Each {vote}. Someone who knows all the text cannot shift the odds on any one {vote} {odds}."
        return (
            f"All the {vote}s of each annotator, of which at most {self.max_per_annotator} were kept. Someone "
            f"who knows all the text cannot shift the odds on how any one person voted {odds}."
        )

    def not_protected(self, counts: Facts) -> list[str]:
        limits = ["The text. Prompts and responses are released verbatim, and a model may repeat them."]
        if self.max_per_annotator is None:
            limits.append(person_limit(self.epsilon, counts))
        else:
            limits.append("Who took part, and which pairs they were shown.")
        if self.is_thumbs:
            limits.append("That a response was rated at all. Where most people rate only to complain, that says much.")
        # A cap counts such a vote each time, so a person's ε holds even then.
        if counts.edition and self.max_per_annotator is None:
            limits.append(
                "A vote that looked new in a later export, as its responses had changed and no id showed it to be old. "
                "Each time that it was randomized again added ε."
            )
        if self.by_collector:
            limits.append(
                "Any vote that was not randomized as stated. PrivRay did not toss these coins, and takes the "
                "collector's word for them. Whoever holds the collector's key can undo them."
            )
        if self.ties == "drop":
            limits.append("Which rows were ties: they were left out, which anyone with the input's text can see.")
        return limits + receipt_limits(counts)

    def claim(self, counts: Facts) -> Claim:
        facts = counts | Facts.read(self.parameters())
        return Claim(MECHANISM, self.guarantee, facts, self.protected(), self.not_protected(counts))


def person_limit(epsilon: float, counts: Facts, beside: str = "") -> str:
    """Say what a guarantee for each vote leaves of a person's."""
    limit = f"A person who cast several votes: k votes together are protected at k times ε{beside}."
    if most := counts.most_votes_of_one_person:
        limit += (
            f" The most that one person cast is {most:,}, so the largest ε of any one person is {most * epsilon:.6g}."
        )
    return limit


def public_counts(pairs: PrivatePairs, *, by_person: bool, most_votes: int | None = None) -> Facts:
    """Describe the rows for a receipt. Under a guarantee for votes, their text and who cast them are public."""
    counts = Facts(pairs=len(pairs)) | as_facts(pairs.exposed_rows())
    if not pairs.rules.guards_text:
        counts |= Facts(kept_telling_rows=True)
    if most_votes is None:
        most_votes = int(pairs.votes_by_person().max(initial=0))
    return counts | Facts(most_votes_of_one_person=most_votes) if most_votes and not by_person else counts


def joint_guarantee(releases: list[Guarantee]) -> Guarantee:
    """Add the guarantees up, since nothing shows that a vote, or a person, is in only one release."""
    unit = releases[0].unit if len({one.unit for one in releases}) == 1 else Unit.VOTE
    return sum((Guarantee(unit, one.epsilon) for one in releases), Guarantee(unit))


def break_ties(votes: NDArray[np.int8], coins: Coins) -> NDArray[np.bool_]:
    """Whether the second response won, with a fair coin for each tie."""
    return np.where(votes == Vote.TIE, coins.toss("tie", len(votes), 0.5), votes == Vote.SECOND)


def randomize(votes: NDArray[np.int8], plan: VotePlan, coins: Coins) -> NDArray[np.bool_]:
    """Each position has coins of its own, so repeats of one text do not show whether they agreed."""
    if plan.by_collector:
        return votes == Vote.SECOND
    return break_ties(votes, coins) ^ coins.toss("flip", len(votes), plan.flip_probability * _ROUND_UP)


def release_votes(
    pairs: PrivatePairs, plan: VotePlan, coins: Coins, folder: Path, ids: Path | None
) -> NDArray[np.bool_]:
    """Write released pairs to `folder`, and give the released votes. The charge must be committed already."""
    if plan.max_per_annotator is not None:
        _, cast = np.unique(pairs.snapshot.index["annotator"][pairs.kept], return_counts=True)
        if cast.max() > plan.max_per_annotator:
            raise ValueError("an annotator has more votes than the plan pays for")
    second_won = randomize(pairs.snapshot.index["vote"], plan, coins)
    write_pairs(pairs, second_won, folder, ids)
    return second_won


def derive_votes(source: Path, parent: VotePlan, epsilon: float, coins: Coins, folder: Path) -> VotePlan:
    """Flip released votes again, to the rate of a smaller ε. This reads no secret, so it is free."""
    plan = replace(parent, epsilon=epsilon)
    have, want = parent.flip_probability, plan.flip_probability * _ROUND_UP
    again = (want - have) / (1 - 2 * have)
    make_folder(folder)
    for part in part_files(source):
        rewrite_part(part, folder / part.name, coins.toss(f"derive/{part.name}", count_rows(part), again))
    return plan
