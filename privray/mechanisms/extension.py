"""Extend a release of votes with new rows, at no further cost.

Unit: that of the release. Assumes: a vote keeps its id, or else its text and annotator, from export to export.
Guarantee: each vote meets the coins once, ever, and no annotator has more than the cap's worth meet them. So all
the editions together are one randomized response, and which rows are in each depends on no vote.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.marks import MARK, Marks
from privray.data.pairs import Vote
from privray.mechanisms.votes import VotePlan, randomize
from privray.privacy.coins import Coins
from privray.runtime.errors import InputError

_STABLE = "A vote must keep its id, its text and its annotator; leave such rows out of the export"


@dataclass(frozen=True)
class Released:
    """Rows whose votes are out. `second_won` is the released vote, with the responses in their evened order."""

    rows: NDArray[Any] = field(default_factory=lambda: np.empty(0, MARK))
    second_won: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, np.bool_))
    quotes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    forgotten: NDArray[np.bytes_] = field(default_factory=lambda: np.empty(0, "S16"))

    @staticmethod
    def of(marks: Marks, chosen: NDArray[np.bool_], second_won: NDArray[np.bool_]) -> "Released":
        return Released(marks.rows[chosen], (second_won ^ marks.rows["swapped"])[chosen], marks.quoted_by(chosen))

    @staticmethod
    def joined(parts: list["Released"]) -> "Released":
        return Released(*(np.concatenate(column) for column in zip(*(vars(p).values() for p in parts), strict=True)))


@dataclass(frozen=True)
class Edition:
    """For each row of the export: whether it is `kept`, and its released vote. `added` has the new ones."""

    kept: NDArray[np.bool_]
    second_won: NDArray[np.bool_]
    added: Released
    dropped: dict[str, int]
    quoted_rows: int


def extend(
    export: Marks,
    votes: NDArray[np.int8],
    past: Released,
    plan: VotePlan,
    coins: Coins,
    *,
    by_id: bool,
    drop_quoting_rows: bool,
) -> Edition:
    rows, kept, dropped = export.rows, np.ones(len(votes), np.bool_), {}

    def drop(reason: str, which: NDArray[np.bool_]) -> None:
        if count := int((kept & which).sum()):
            dropped[reason] = count
        kept[which] = False

    drop("the annotator was forgotten", np.isin(rows["person"], past.forgotten))
    cast, cap = Counter(past.rows["person"].tolist()), plan.max_per_annotator
    earlier = np.full(len(rows), -1)
    full = {person for person, count in cast.items() if cap and count >= cap}
    earlier[kept] = _match_ids(rows[kept], past.rows) if by_id else _match_texts(rows[kept], past.rows, full)
    is_new = earlier < 0
    if drop_quoting_rows:
        quoting = np.isin(export.quotes["exchange"], np.concatenate([rows["exchanges"], past.rows["exchanges"]]))
        is_quoting = np.isin(np.arange(len(rows)), export.quotes["position"][quoting])
        drop("the prompt quotes another row's response", is_new & is_quoting)
        drop("a released prompt quotes its response", is_new & np.isin(rows["exchanges"], past.quotes).any(axis=1))
    if cap:
        drop("the annotator is past --max-per-annotator", _past_cap(rows, kept & is_new, cast, cap))
    if plan.ties == "drop":
        drop("the vote is a tie", is_new & (votes == Vote.TIE))
    if not kept.any():
        raise InputError("no comparison is left: dropped " + "; ".join(f"{n} because {r}" for r, n in dropped.items()))
    second_won, fresh = np.zeros(len(rows), np.bool_), kept & is_new
    second_won[fresh] = randomize(votes[fresh], plan, coins)
    second_won[~is_new] = past.second_won[earlier[~is_new]] ^ rows["swapped"][~is_new]
    added = Released.of(export, fresh, second_won)
    quoted = np.isin(rows["exchanges"][kept], np.concatenate([past.quotes, added.quotes])).any(axis=1)
    return Edition(kept, second_won, added, dropped, int(quoted.sum()))


def has_usable_ids(rows: NDArray[Any]) -> bool:
    return bool((rows["id"] != b"").all()) and len(np.unique(rows["id"])) == len(rows)


def _match_ids(rows: NDArray[Any], past: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, its place among those released, or -1."""
    if not has_usable_ids(past):
        raise InputError("--id-column cannot match rows, as those released before have no ids of their own")
    if not has_usable_ids(rows):
        raise InputError("--id-column has blank or repeated ids, so its rows cannot be told apart")
    places = {name: place for place, name in enumerate(past["id"].tolist())}
    earlier = np.array([places.get(name, -1) for name in rows["id"].tolist()], np.int64)
    now, then = rows[earlier >= 0], past[earlier[earlier >= 0]]
    if changed := int(((now["text"] != then["text"]) | (now["person"] != then["person"])).sum()):
        raise InputError(f"{changed:,} released ids now have another text or annotator. {_STABLE}")
    gone = past[~np.isin(past["id"], rows["id"]) & (past["person"] != b"")]
    if renamed := len(set(_keys(gone)).intersection(_keys(rows[earlier < 0]))):
        raise InputError(f"{renamed:,} released rows seem to be here under new ids. {_STABLE}")
    return earlier


def _match_texts(rows: NDArray[Any], past: NDArray[Any], full: set[bytes]) -> NDArray[np.int64]:
    """Repeats of one text are matched only if none of them can be new, or none can be old."""
    places: dict[tuple[bytes, bytes], list[int]] = {}
    for place, key in enumerate(_keys(past)):
        places.setdefault(key, []).append(place)
    keys = _keys(rows)
    counts = ((key, count, len(places[key])) for key, count in Counter(keys).items() if key in places)
    if unclear := sum(now for key, now, then in counts if now < then or (now > then and key[1] not in full)):
        raise InputError(
            f"{unclear:,} rows repeat a released pair another number of times than before, so which are new is "
            "ambiguous; leave them out. A release that begins with --id-column can tell repeats apart"
        )
    return np.array([places[key].pop() if places.get(key) else -1 for key in keys], np.int64)


def _keys(rows: NDArray[Any]) -> list[tuple[bytes, bytes]]:
    return list(zip(rows["text"].tolist(), rows["person"].tolist(), strict=True))


def _past_cap(rows: NDArray[Any], candidates: NDArray[np.bool_], cast: Counter[bytes], cap: int) -> NDArray[np.bool_]:
    """Each person's room goes to their rows in the order of the text's hash."""
    refused, cast = np.zeros(len(rows), np.bool_), cast.copy()
    for place, person in zip(np.flatnonzero(candidates), rows["person"][candidates].tolist(), strict=True):
        cast[person] += 1
        refused[place] = cast[person] > cap
    return refused
