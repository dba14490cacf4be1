"""Take one pair from a ranking, without reading the ratings.

Best-against-worst would show the extremes through the text, and all six pairs of four candidates
would cost 6ε. So the pair is the two candidates whose text hashes lowest.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

from privray.data.cells import field, items, number
from privray.data.files.limits import MAX_FROM_ONE_ROW, TOO_MUCH_FROM_ONE_ROW
from privray.data.messages import messages
from privray.data.pairs import (
    EQUAL_RESPONSES,
    Conversation,
    Outcome,
    Reading,
    RowError,
    Skip,
    Vote,
    compare,
    vote_by_score,
)

TOO_FEW_RATED = Skip("fewer than two candidates are rated")


def from_ranking(prompt: Conversation, candidates: list[tuple[str, float | None]]) -> Outcome:
    """`candidates` are (text, score): higher is better, and None is unrated."""
    rated = [(response, score) for response, score in candidates if score is not None]
    if len(rated) < 2:
        return TOO_FEW_RATED
    salted = hashlib.sha256(repr(prompt).encode())

    def hashed(candidate: tuple[str, float]) -> bytes:
        own = salted.copy()
        own.update(repr(candidate[0]).encode())
        return own.digest()

    rated.sort(key=hashed)
    a, score_a = rated[0]
    for b, score_b in rated[1:]:
        if b.strip() != a.strip():
            vote: Vote = vote_by_score(score_a, score_b)
            return compare(prompt, a, b, vote)
    return EQUAL_RESPONSES


def from_tree(root: Any) -> Iterator[Outcome]:
    """Take one pair from each set of ranked assistant replies in an OpenAssistant tree."""
    waiting: list[tuple[Conversation, Any]] = [((), root)]
    characters = 0
    while waiting:
        before, node = waiting.pop()
        history = (*before, _said(node, "prompt"))
        replies = [reply for reply in items(field(node, "replies"), "replies") if not field(reply, "deleted")]
        waiting.extend((history, reply) for reply in replies)
        if history[-1][0] == "user" and len(replies) > 1:
            characters += sum(len(said) for _, said in history)
            if characters > MAX_FROM_ONE_ROW:
                raise RowError(TOO_MUCH_FROM_ONE_ROW)
            ranks = [(_said(reply, "replies")[1], number(field(reply, "rank"), "rank")) for reply in replies]
            yield from_ranking(history, [(said, None if rank is None else -rank) for said, rank in ranks])


def _said(node: Any, column: str) -> tuple[str, str]:
    """A node's other keys are its ranks and its replies, so only its text is read."""
    return messages([node], column, Reading(legacy=True))[0]
