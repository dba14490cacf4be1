"""Choose which pairs to keep, for a first release and for an extension alike.

Under the vote units only `--ties drop` looks at a vote here, and it comes last, so that it changes no other choice.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.exposure import QUOTED, WAYS, Patterns
from privray.data.pairs import Vote
from privray.data.quotations import NEEDLE, needle_keys
from privray.data.snapshot import Keys, Mask, Snapshot, is_among, repeated
from privray.runtime.errors import InputError

FORGOTTEN = "the annotator was forgotten"
REPEATED = "no id, person or time tells the row from an earlier one"
PAST_THE_CAP = "the annotator is past --max-per-annotator"


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The rules for keeping a row. With `by_record`, whether a row is kept depends on no other person's rows.

    With `first_formats`, they are the rules under which a stored run began, which has to go on with the same rows.
    """

    guards_text: bool = False
    repeats_once: bool = False
    max_per_annotator: int | None = None
    drop_ties: bool = False
    by_record: bool = False
    first_formats: bool = False


@dataclass(frozen=True)
class History:
    """What earlier editions have published. `released`, `votes_cast` and `left_out` go by the snapshot's rows.

    `votes_cast` counts the released votes of each row's annotator. `exchanges` and `needles` are those of the released
    rows that the snapshot lacks, and `quotes` has what any released prompt quotes.
    """

    released: Mask
    votes_cast: NDArray[np.int64]
    exchanges: Keys = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    needles: NDArray[Any] = field(default_factory=lambda: np.empty(0, NEEDLE))
    quotes: Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    left_out: dict[str, Mask] = field(default_factory=dict)

    @staticmethod
    def none(rows: int) -> "History":
        return History(np.zeros(rows, np.bool_), np.zeros(rows, np.int64))


@dataclass(frozen=True)
class TellingText:
    """What a snapshot's text tells of votes. Each part is worked out when it is first needed."""

    snapshot: Snapshot
    history: History

    @cached_property
    def patterns(self) -> Patterns:
        return Patterns.of(self.snapshot)

    @cached_property
    def quotes(self) -> NDArray[Any]:
        of_released = self.snapshot.find(self.history.needles)
        return np.concatenate([self.snapshot.quotes, of_released]) if len(of_released) else self.snapshot.quotes

    def quoting_rows(self, quotes: NDArray[Any]) -> Mask:
        """Mark the rows whose prompt quotes a response that is here, or was released."""
        rows = np.zeros(len(self.snapshot.index), np.bool_)
        if len(quotes):
            # The kinds of key take turns, since each has two for every row, and is copied to be sorted.
            for exchanges in (self.snapshot.index["exchanges"], self.history.exchanges):
                rows[quotes["position"][is_among(quotes["key"], exchanges)]] = True
            for needles in (self.snapshot.needles, self.history.needles):
                rows[quotes["position"][is_among(quotes["key"], needle_keys(needles))]] = True
        return rows


@dataclass(frozen=True)
class PrivatePairs:
    """Comparisons with their true votes. Only a mechanism may turn these into something to publish."""

    snapshot: Snapshot
    kept: Mask
    dropped: dict[str, int]
    telling: TellingText
    rules: Selection

    def __len__(self) -> int:
        return int(self.kept.sum())

    @property
    def left_out(self) -> dict[str, int]:
        """How many rows were skipped or dropped, by reason."""
        return dict(self.snapshot.skipped) | self.dropped

    def quotes_in(self, rows: Mask) -> Keys:
        quotes = self.telling.quotes
        return quotes["key"][rows[quotes["position"]]]

    @cached_property
    def singled_out(self) -> dict[str, Mask]:
        """For each way of exposing a vote, the responses that the kept text singles out, as [all rows, 2].

        A prompt gives away the vote of the row that it quotes, even if that row was dropped.
        """
        published = np.concatenate([self.quotes_in(self.kept), self.telling.history.quotes])
        return {QUOTED: self.snapshot.quoted(published)} | self.telling.patterns.shown_by(self.kept)

    def exposed_rows(self) -> dict[str, int]:
        """Count either response, so that this says nothing of the votes and may go on a receipt."""
        counts = {way: int(sides.any(axis=1).sum()) for way, sides in self.singled_out.items()}
        # Rows that this export lacks were released all the same.
        history, published = self.telling.history, self.quotes_in(self.kept)
        is_quoted = is_among(history.exchanges[:, 0], published) | is_among(history.exchanges[:, 1], published)
        is_quoted[history.needles["slot"][is_among(needle_keys(history.needles), published)] // 2] = True
        counts[QUOTED] += int(is_quoted.sum())
        return {way: count for way, count in counts.items() if count}

    def votes_by_person(self) -> NDArray[np.int64]:
        """Count the kept votes of each person who is named."""
        people = self.snapshot.keys["person"][self.kept]
        return np.unique(people[people != 0], return_counts=True)[1]


def select(snapshot: Snapshot, rules: Selection, history: History | None = None) -> PrivatePairs:
    history = history or History.none(len(snapshot.index))
    telling, is_new = TellingText(snapshot, history), ~history.released
    kept = np.ones(len(snapshot.index), np.bool_)
    dropped: dict[str, int] = {}

    def drop(reason: str, rows: NDArray[Any]) -> None:
        before = kept.sum()
        kept[rows] = False
        if count := int(before - kept.sum()):
            dropped[reason] = count

    drop(FORGOTTEN, snapshot.traits["forgotten"])
    for reason, rows in (second_copies(snapshot, rules) | history.left_out).items():
        drop(reason, rows)

    is_quoting = np.zeros(len(kept), np.bool_)
    if not rules.by_record and (rules.guards_text or rules.max_per_annotator):
        is_quoting = telling.quoting_rows(snapshot.turn_quotes if rules.first_formats else telling.quotes)
    if rules.guards_text:
        drop("the prompt quotes another row's response", is_quoting)
    if rules.guards_text and not rules.first_formats:
        drop("a released prompt quotes its response", is_new & snapshot.quoted(history.quotes).any(axis=1))
        for way in telling.patterns.sides:
            drop(f"the row has {WAYS[way]}", telling.patterns.removable(way, kept, history.released))

    if rules.max_per_annotator is not None:
        room = rules.max_per_annotator - history.votes_cast
        drop(PAST_THE_CAP, _past_cap(snapshot.index, kept & is_new, is_quoting, room))
    if rules.drop_ties:
        drop("the vote is a tie", is_new & (snapshot.index["vote"] == Vote.TIE))

    if not kept.any():
        reasons = "; ".join(f"{count} because {reason}" for reason, count in dropped.items())
        is_guarded = any(reason.startswith(("the row has", "the prompt quotes")) for reason in dropped)
        cure = (
            ". Such text gives its votes away; mend the export, or protect it with --method dp-sgd"
            if is_guarded
            else ""
        )
        raise InputError(f"no comparison is left: dropped {reasons}{cure}")
    return PrivatePairs(snapshot, kept, dropped, telling, rules)


def second_copies(snapshot: Snapshot, rules: Selection) -> dict[str, Mask]:
    """Mark, by reason, the rows that hold a vote which an earlier row holds too."""
    keys, index, copies = snapshot.keys, snapshot.index, snapshot.copies
    has_id, repeats = keys["id"] != 0, np.zeros(len(copies), np.bool_)
    if rules.by_record:
        # Only an exact copy may go. If it differed, removing the first would let another record in, and move the sum
        # by twice what the noise covers.
        if rules.repeats_once:
            repeats = repeated(~has_id, index["high"], index["low"], index["vote"], keys["person"], keys["time"])
    elif not rules.first_formats:
        copies = copies | _edited_copies(keys)
        if rules.repeats_once:
            repeats = repeated(~has_id, keys["text"], keys["person"], keys["time"])
            with_ids = keys["text"][has_id] ^ keys["person"][has_id]
            repeats |= ~has_id & is_among(keys["text"] ^ keys["person"], with_ids)
    return {"the row is there twice under one id": copies, REPEATED: repeats}


def _edited_copies(keys: NDArray[Any]) -> Mask:
    """Mark the rows with an earlier row's id and person, unless ids are too often shared to be those of votes."""
    has_id = keys["id"] != 0
    alike = repeated(has_id, keys["id"], keys["person"], keys["responses"])
    unlike = repeated(has_id & ~alike, keys["id"], keys["person"])
    return alike | unlike if 20 * unlike.sum() <= has_id.sum() else alike


def _past_cap(index: NDArray[Any], candidates: Mask, is_quoting: Mask, room: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each person keeps rows that quote nothing first, in a shuffle set by the text and their id alone."""
    positions = np.flatnonzero(candidates)
    people = index["annotator"][positions]
    shuffle = index["low"][positions] ^ people
    order = np.lexsort((index["high"][positions], shuffle, is_quoting[positions], people))
    positions, people = positions[order], people[order]
    rank = np.arange(len(people)) - np.searchsorted(people, people)
    return positions[rank >= room[positions]]
