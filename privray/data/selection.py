"""Choose which pairs to keep, and measure what the text gives away.

Only `--ties drop` looks at a vote here, and it comes last, so that it changes no other choice.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.pairs import Vote
from privray.data.snapshot import Snapshot
from privray.runtime.errors import InputError


@dataclass(frozen=True)
class PrivatePairs:
    """Comparisons with their true votes. Only a mechanism may turn these into something to publish."""

    snapshot: Snapshot
    kept: NDArray[np.bool_]
    dropped: dict[str, int]

    def __len__(self) -> int:
        return int(self.kept.sum())

    @property
    def left_out(self) -> dict[str, int]:
        """How many rows were skipped or dropped, by reason."""
        return dict(self.snapshot.skipped) | self.dropped

    def quoted(self) -> NDArray[np.bool_]:
        """For each kept pair and each of its two responses: does a kept prompt quote it?"""
        quotes = self.snapshot.quotes
        published = quotes["exchange"][self.kept[quotes["position"]]]
        return np.isin(self.snapshot.index["exchanges"][self.kept], published)

    def quoted_rows(self) -> int:
        """Counts either response, so that it says nothing of the votes and may go on a receipt."""
        return int(self.quoted().any(axis=1).sum())


def select(
    snapshot: Snapshot, *, drop_quoting_rows: bool, max_per_annotator: int | None, drop_ties: bool
) -> PrivatePairs:
    index = snapshot.index
    kept = np.ones(len(index), dtype=np.bool_)
    dropped = {}

    def drop(reason: str, rows: NDArray[Any]) -> None:
        before = kept.sum()
        kept[rows] = False
        if count := int(before - kept.sum()):
            dropped[reason] = count

    if drop_quoting_rows:
        quoting = np.isin(snapshot.quotes["exchange"], index["exchanges"])
        drop("the prompt quotes another row's response", snapshot.quotes["position"][quoting])
    if max_per_annotator is not None:
        drop("the annotator is past --max-per-annotator", _past_cap(index, kept, max_per_annotator))
    if drop_ties:
        drop("the vote is a tie", index["vote"] == Vote.TIE)
    if not kept.any():
        reasons = "; ".join(f"{count} because {reason}" for reason, count in dropped.items())
        raise InputError(f"no comparison is left: dropped {reasons}")
    return PrivatePairs(snapshot, kept, dropped)


def _past_cap(index: NDArray[Any], kept: NDArray[np.bool_], cap: int) -> NDArray[np.int64]:
    """Each person keeps the pairs that come first in a shuffle set by the text and their id alone."""
    positions = np.flatnonzero(kept)
    people = index["annotator"][positions]
    shuffle = index["low"][positions] ^ people
    order = np.lexsort((index["high"][positions], shuffle, people))
    people = people[order]
    rank = np.arange(len(people)) - np.searchsorted(people, people)
    return positions[order[rank >= cap]]
