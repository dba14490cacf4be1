"""What PrivRay will not decide for its user: who is to be protected, and whether two rows are one vote."""

import math

import numpy as np

from privray.data.selection import REPEATED, PrivatePairs
from privray.data.snapshot import Snapshot, joint_keys
from privray.privacy import risk
from privray.runtime.errors import ChoiceError
from privray.workflows.choices import Choice, ask
from privray.workflows.options import NO_COLUMN, UnitOptions

# Fewer repeats than this are slips in an export. More may be several people's votes.
_FEW_REPEATS, _FEW_REPEATS_SHARE = 10, 0.05


def who_voted(columns: list[str]) -> ChoiceError:
    names = " or ".join(map(repr, columns[:3]))
    return ask(
        f"The column {names} may say who voted, and PrivRay cannot be sure.",
        *(
            Choice({"annotator_column": column}, f"ε covers all the rows that share a value of {column!r}.")
            for column in columns[:3]
        ),
        Choice({"protect": "row"}, "ε covers each row alone. Someone who gave k rows has k times ε."),
    )


def require_enough_people(pairs: PrivatePairs, options: UnitOptions) -> None:
    """Stop if protecting each person, which nobody asked for, would leave too little to learn from."""
    epsilon, people = getattr(options, "epsilon", None) or 1, len(pairs.votes_by_person())
    voters = pairs.snapshot.keys["person"]
    rows, most = len(voters), int(np.unique(voters, return_counts=True)[1].max())
    # No unit leaves much at a tiny ε, so that is no reason to ask.
    judged_at = max(epsilon, 1)
    if options.protects_text:
        is_enough = people * judged_at >= risk.ENOUGH_FOR_RECORDS
    elif options.privacy_method.bounds_people:
        is_enough = people * judged_at >= risk.ENOUGH_FOR_A_SUM
    else:
        is_enough = risk.of_flips(people, judged_at) >= risk.ENOUGH_VOTES
    if is_enough or 2 * people > rows:
        return

    by_person = f"ε = {epsilon:g} for each person. With {people:,}, expect mostly noise."
    by_row = f"ε = {epsilon:g} for each row. Someone who gave k rows has k times that."
    choices = []
    if not options.protects_text:
        by_row = f"ε = {epsilon:g} for each of {rows:,} votes, and up to {most * epsilon:,.6g} for one person."
    if not options.privacy_method.bounds_people:
        kept = f"keeps {len(pairs):,} votes, worth {math.floor(risk.of_flips(len(pairs), epsilon)):,} true ones"
        by_person = f"ε = {epsilon:g} for each person. It {kept}."
        outcome = f"ε = {epsilon:g} for each person, and a δ. It keeps every vote, in one noisy sum over {people:,}."
        choices.append(Choice({"protect": "person", "method": "central"}, outcome))
    raise ask(
        f"The column {options.annotator_column!r} names only {people:,} people, which is too few to learn from if each "
        "of them is protected.",
        Choice({"protect": "person"}, by_person),
        *choices,
        Choice({"protect": "row"}, by_row),
    )


def require_few_repeats(pairs: PrivatePairs, options: UnitOptions) -> None:
    """Under a guarantee for each person, their repeats cost them nothing, so there is nothing to ask."""
    if options.repeats or options.by_person or not _is_many(repeats := pairs.dropped.get(REPEATED, 0), pairs.snapshot):
        return
    count = "Many" if options.protects_text else f"{repeats:,} of {len(pairs.kept):,}"
    raise ask(
        f"{count} rows repeat an earlier one, and no id, person or time tells them apart.",
        Choice({"repeats": "once"}, "They are copies of one vote. Each pair is kept once."),
        Choice(
            {"repeats": "separate"}, "They are different votes, and all are kept. If k are one vote, it has k times ε."
        ),
    )


def require_ids_of_votes(snapshot: Snapshot, column: str) -> None:
    """Copies of one vote agree. Where many do not, the id is a pair's, and the rows are several people's votes."""
    if not snapshot.copies.any():
        return
    votes = joint_keys(snapshot.keys["id"], snapshot.pair_keys, snapshot.index["annotator"])
    if _is_many(len(np.unique(joint_keys(votes, snapshot.index["vote"]))) - len(np.unique(votes)), snapshot):
        raise ask(
            f"Many rows have the same text and {column!r}, but not the same vote.",
            Choice({"id_column": column}, "Each id is one vote, which was changed. Its first row is kept."),
            Choice({"id_column": NO_COLUMN, "repeats": "separate"}, "They are different votes, and all are kept."),
        )


def _is_many(count: int, snapshot: Snapshot) -> bool:
    return count > max(_FEW_REPEATS, _FEW_REPEATS_SHARE * len(snapshot.index))
