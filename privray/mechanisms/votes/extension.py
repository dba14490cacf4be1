"""Extend a release of votes with new rows, at no further cost.

Unit: that of the release. Assumes: from export to export, a vote keeps its id, its text or its two responses.
Guarantee: each vote meets the coins once, ever, and no annotator has more than the cap's worth meet them. So all
the editions together are one randomized response, and which rows are in each depends on no vote.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.identity import as_number, person_hashes
from privray.data.quotations import NEEDLE
from privray.data.selection import FORGOTTEN, History, PrivatePairs, Selection, second_copies, select
from privray.data.snapshot import KEYS, Keys, Mask, Snapshot, distinct, is_among, joint_keys
from privray.mechanisms.votes.randomized_response import VotePlan, randomize
from privray.privacy.coins import Coins
from privray.runtime.arrays import InParts
from privray.runtime.errors import InputError

MAY_BE_OLD = "it may be a released vote under a new id, name or prompt"

# These are part of the index's stored format. An alias is an `identity.Alias`.
ROW = np.dtype([*KEYS.descr, ("exchanges", "<u8", 2)])
ALIAS = np.dtype([("first_text", "<u8"), ("text", "<u8"), ("responses", "<u8"), ("is_flipped", "?")])

Places = NDArray[np.int64]
_ROWS_A_PART = 1 << 18


@dataclass(frozen=True)
class Released:
    """Rows whose votes are out. `second_won` is the released vote, with the responses in their `Identity`'s order.

    A row from the first formats of the index has its `first_text_hash` for a text, until an alias gives it today's.
    """

    rows: NDArray[Any] = field(default_factory=lambda: np.empty(0, ROW))
    second_won: Mask = field(default_factory=lambda: np.empty(0, np.bool_))
    quotes: Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    needles: NDArray[Any] = field(default_factory=lambda: np.empty(0, NEEDLE))
    forgotten: NDArray[np.bytes_] = field(default_factory=lambda: np.empty(0, "S16"))
    aliases: NDArray[Any] = field(default_factory=lambda: np.empty(0, ALIAS))

    @staticmethod
    def of(snapshot: Snapshot, chosen: Mask, second_won: Mask, quotes: Keys) -> "Released":
        columns = released_columns(snapshot, chosen, second_won, quotes)
        return Released(**columns | {name: columns[name].whole() for name in ("rows", "needles")})

    @staticmethod
    def joined(parts: list["Released"]) -> "Released":
        whole = Released(*(np.concatenate(column) for column in zip(*(vars(p).values() for p in parts), strict=True)))
        starts = np.cumsum([0, *(len(part.rows) for part in parts[:-1])], dtype=np.uint32)
        whole.needles["slot"] += 2 * np.repeat(starts, [len(part.needles) for part in parts])
        return whole.with_aliases(whole.aliases)

    def with_aliases(self, aliases: NDArray[Any]) -> "Released":
        if not len(aliases):
            return self
        rows, second_won, aliases = self.rows.copy(), self.second_won.copy(), np.sort(aliases, order="first_text")
        known = np.flatnonzero(is_among(rows["text"], aliases["first_text"]))
        own = aliases[np.searchsorted(aliases["first_text"], rows["text"][known])]
        rows["text"][known], rows["responses"][known] = own["text"], own["responses"]
        second_won[known] ^= own["is_flipped"]
        return replace(self, rows=rows, second_won=second_won)

    def respelt(self, names: set[str]) -> "Released":
        """Put each of these people under their plain spelling. Version 1 of the index kept leading zeros."""
        plain = {as_number(other): as_number(own[0]) for own in map(person_hashes, names) for other in own[1:]}
        rows = self.rows.copy()
        padded = np.flatnonzero(is_among(rows["person"], np.array(list(plain), np.uint64)))
        rows["person"][padded] = [plain[person] for person in rows["person"][padded].tolist()]
        return replace(self, rows=rows)

    @property
    def forgotten_people(self) -> Keys:
        return np.array([as_number(person) for person in self.forgotten.tolist()], np.uint64)


@dataclass(frozen=True)
class Edition:
    """`second_won` has the released vote for each position of the snapshot, and `added` the new rows.

    `recognised` counts the export's rows that were released before, and `missing` the released rows that it lacks.
    `most_votes` is the most that any one person has in all the editions, or 0 if nobody is named.
    """

    pairs: PrivatePairs
    second_won: Mask
    added: Released
    recognised: int
    missing: int
    most_votes: int

    @property
    def is_new(self) -> Mask:
        return self.pairs.kept & ~self.pairs.telling.history.released


def extend(snapshot: Snapshot, past: Released, plan: VotePlan, rules: Selection, coins: Coins) -> Edition:
    keys, is_candidate = snapshot.keys, ~np.logical_or.reduce(list(second_copies(snapshot, rules).values()))
    matching = _Matching(keys, is_candidate, past.rows)
    matching.by_ids()
    unmatched_ids = matching.is_missing.copy()
    matching.by_texts()

    is_old, earlier = matching.earlier >= 0, matching.earlier[matching.earlier >= 0]
    was_forgotten = is_among(past.rows["person"], past.forgotten_people)
    is_forgotten = snapshot.traits["forgotten"] | is_among(keys["person"], past.forgotten_people)
    is_forgotten[is_old] |= was_forgotten[earlier]
    looks_new, missing = is_candidate & ~is_old & ~is_forgotten, past.rows[matching.is_missing]
    if has_ids := _has_distinct_ids(past.rows):
        _require_unedited(keys[looks_new], past.rows[unmatched_ids & ~was_forgotten])
    ids_hold = has_ids and not unmatched_ids.all()
    may_be_old = looks_new & (
        matching.is_unsure | _changed_rows(keys, looks_new, missing, past.rows, ids_hold=ids_hold)
    )

    people = np.sort(past.rows["person"])
    history = History(
        released=is_old,
        votes_cast=np.searchsorted(people, keys["person"], side="right") - np.searchsorted(people, keys["person"]),
        exchanges=missing["exchanges"],
        needles=_needles_of(past.needles, matching.is_missing).whole(),
        quotes=past.quotes,
        left_out={FORGOTTEN: is_forgotten, MAY_BE_OLD: may_be_old},
    )
    pairs = select(snapshot, rules, history)

    second_won, is_fresh = np.zeros(len(keys), np.bool_), pairs.kept & ~is_old
    second_won[is_fresh] = randomize(snapshot.index["vote"][is_fresh], plan, coins)
    second_won[is_old] = past.second_won[earlier] ^ keys["is_swapped"][is_old]

    voters = np.concatenate([missing["person"], keys["person"][is_old | is_fresh]])
    return Edition(
        pairs,
        second_won,
        added=Released.of(snapshot, is_fresh, second_won, pairs.quotes_in(is_fresh)),
        recognised=len(earlier),
        missing=int((matching.is_missing & ~was_forgotten).sum()),
        most_votes=int(np.unique(voters[voters != 0], return_counts=True)[1].max(initial=0)),
    )


class _Matching:
    """Pairs an export's rows off with released ones, from the surest signs to the weakest.

    A wrong match only repeats a vote that is out already. A missed one would toss a vote twice. So where several rows
    could be one released row, the others are `is_unsure`, and get no coins.
    """

    def __init__(self, now: NDArray[Any], is_candidate: Mask, then: NDArray[Any]) -> None:
        self._now, self._is_candidate, self._then = now, is_candidate, then
        self.earlier: Places = np.full(len(now), -1)
        self.is_unsure, self.is_missing = np.zeros(len(now), np.bool_), np.ones(len(then), np.bool_)
        # Only one of the two exports may say who voted.
        self._is_nameless = (then["person"] == 0) | (not now["person"].any())

    def by_ids(self) -> None:
        for names in (("id", "text"), ("id", "responses"), ("any_case_id", "text")):
            has_id = self._then[names[0]] != 0
            self._pair_off((*names, "person"), has_id)
            self._pair_off(names, has_id & self._is_nameless)

    def by_texts(self) -> None:
        self._pair_off(("time", "person", "text"), self._then["time"] != 0)
        self._pair_off(("person", "text"), True)
        self._pair_off(("text",), self._is_nameless)

    def _pair_off(self, names: tuple[str, ...], among: Mask | bool) -> None:
        then = np.flatnonzero(self.is_missing & among)
        if not len(then):
            return
        now = np.flatnonzero(self._is_candidate & (self.earlier < 0))
        (now, new_keys), (then, old_keys) = _sorted(self._now, now, names), _sorted(self._then, then, names)

        firsts, ends = np.searchsorted(old_keys, new_keys), np.searchsorted(old_keys, new_keys, side="right")
        places = firsts + np.arange(len(now)) - np.searchsorted(new_keys, new_keys)
        self.earlier[now[places < ends]] = then[places[places < ends]]
        self.is_missing[then[places[places < ends]]] = False
        self.is_unsure[now[(firsts < ends) & (places >= ends)]] = True


def _sorted(rows: NDArray[Any], places: Places, names: tuple[str, ...]) -> tuple[Places, Keys]:
    keys = joint_keys(*(rows[name][places] for name in names))
    order = np.argsort(keys, kind="stable")
    return places[order], keys[order]


def released_columns(snapshot: Snapshot, chosen: Mask, second_won: Mask, quotes: Keys) -> dict[str, Any]:
    """Give the fields of a `Released`. The large ones come in parts, or ten million rows would take 1.2 GB more."""

    def rows_in(part: slice) -> NDArray[Any]:
        rows = np.empty(len(chosen[part]), ROW)
        rows[list(KEYS.names or ())], rows["exchanges"] = snapshot.keys[part], snapshot.index["exchanges"][part]
        return rows[chosen[part]]

    return vars(Released()) | {
        "rows": InParts(ROW, int(chosen.sum()), map(rows_in, _parts(len(chosen)))),
        "second_won": (second_won ^ snapshot.keys["is_swapped"])[chosen],
        "quotes": quotes,
        "needles": _needles_of(snapshot.needles, chosen),
    }


def _needles_of(needles: NDArray[Any], chosen: Mask) -> InParts:
    """Keep the needles of the chosen rows, and number their slots among those."""
    is_kept, left_out_before = chosen[needles["slot"] // 2], np.cumsum(~chosen, dtype=np.uint32)

    def kept_in(part: slice) -> NDArray[Any]:
        kept = needles[part][is_kept[part]]
        kept["slot"] -= 2 * left_out_before[kept["slot"] // 2]
        return kept

    return InParts(NEEDLE, int(is_kept.sum()), map(kept_in, _parts(len(needles))))


def _parts(count: int) -> list[slice]:
    return [slice(start, start + _ROWS_A_PART) for start in range(0, count, _ROWS_A_PART)]


def _has_distinct_ids(rows: NDArray[Any]) -> bool:
    # Version 1 of the index has no id's exact spelling.
    ids = np.where(rows["id"] == 0, rows["any_case_id"], rows["id"])
    return bool(ids.all()) and len(distinct(ids)) == len(ids)


def _require_unedited(unmatched: NDArray[Any], released: NDArray[Any]) -> None:
    is_edited = is_among(unmatched["id"], released["id"]) & (unmatched["id"] != 0)
    is_edited |= is_among(unmatched["any_case_id"], released["any_case_id"][released["id"] == 0])
    if changed := int(is_edited.sum()):
        raise InputError(
            f"{changed:,} released ids now have another text or annotator. A vote must keep its id, its responses and "
            "its annotator, so leave such rows out of the export. If each export numbers its rows anew, give "
            "--id-column none"
        )


def _changed_rows(
    keys: NDArray[Any], looks_new: Mask, missing: NDArray[Any], past: NDArray[Any], *, ids_hold: bool
) -> Mask:
    """Mark the rows that look new, while a released row much like them has gone from the export.

    With the same responses and annotator, that is what an edited prompt looks like. With the same text, it is what a
    new name looks like, if the one person has gone and the other is a stranger. Then all the stranger's rows are
    suspect, as the cap may be spent.
    """
    reworded = looks_new & is_among(keys["responses"] ^ keys["person"], missing["responses"] ^ missing["person"])
    # Under ids that have held, a renamed person's rows were refused already.
    vanished = missing[:0] if ids_hold else missing[~is_among(missing["person"], keys["person"])]
    renamed = looks_new & is_among(keys["responses"], vanished["responses"]) & ~is_among(keys["person"], past["person"])

    suspected = int(is_among(missing["responses"], keys["responses"][reworded | renamed]).sum())
    if 2 * suspected > len(past):
        raise InputError(
            f"{suspected:,} released rows seem to have new prompts or annotator names in this export, and would be "
            "randomized twice. Export the rows as they were released, or pay again with --fresh-coins"
        )
    return reworded | is_among(keys["person"], keys["person"][renamed & (keys["person"] != 0)])


def history_of_a_sum(snapshot: Snapshot, past: Released) -> History:
    """Tell the guards what earlier editions of a noisy sum have published.

    Each edition pays for all its rows anew, so a row that is not recognised costs no privacy.
    """
    now, then = (joint_keys(rows["text"], rows["person"]) for rows in (snapshot.keys, past.rows))
    is_missing = ~is_among(then, now)
    return History(
        released=is_among(now, then),
        votes_cast=np.zeros(len(now), np.int64),
        exchanges=past.rows["exchanges"][is_missing],
        needles=_needles_of(past.needles, is_missing).whole(),
        quotes=past.quotes,
        left_out={FORGOTTEN: is_among(snapshot.keys["person"], past.forgotten_people)},
    )
