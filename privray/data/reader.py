"""Read a shard's comparisons: one shape for the whole input, and a clear error for a row that breaks it."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from privray.data.cells import Row, at_path, is_blank, label, text
from privray.data.columns import NO_PROMPT, Paths, mapped_shape, normal_path, parse_columns
from privray.data.exports import Export, export_of
from privray.data.files.limits import MAX_FROM_ONE_ROW, TOO_DEEP, TOO_MUCH_FROM_ONE_ROW
from privray.data.files.places import Place, UnknownColumnsError, bad_row, guarded_listing, listing
from privray.data.files.rows import read_rows
from privray.data.files.sources import Shard
from privray.data.identity import Alias, Forgotten, alias_of
from privray.data.marks import trimmed
from privray.data.messages import is_given
from privray.data.pairs import NO_VOTE, Comparison, Outcome, Reading, RowError, Skip, SkipRow
from privray.data.rankings import TOO_FEW_RATED
from privray.data.shapes import HH, IMPLICIT, Shape, nearest_shape, refine, shape_of
from privray.data.voters import KeyColumns, find_key_columns, holds_a_name, is_missing, names_a_person
from privray.data.votes import parse_vote_values
from privray.runtime.errors import InputError

# `scrub` notes here the digest of the text that it read, so that its output finds the same account.
ORIGIN = "privray_origin"
# `scrub --ties drop` adds this column, so that a release can still say that ties show.
TIES_DROPPED = "privray_ties_dropped"
TRIMMED = "outer space or a control token was trimmed, as it was on one response only"
AS_RELEASED = "the text is as it was first released, without what the export adds to it"
_PROMPT_NAMES = {"prompt", "question", "instruction", "query", "input", "messages", "conversation", "conversations"}
_PART_OF_AN_EXAMPLE = {
    *("instruction", "input", "context", "contexts", "document", "documents", "passage", "history", "chat_history"),
    *("system", "system_prompt", "system_message", "tools", "rejected_tools", "functions", "image_url", "images"),
    *("reasoning", "reasoning_content", "chosen_reasoning", "rejected_reasoning", "thinking", "tool_calls"),
}
_NUMBERED_RESPONSE = re.compile(r"(answer|response|completion|output|reply|generation)_?[\da-e]")
_LOOK_AHEAD = 1000
_shape_of = lru_cache(maxsize=256)(shape_of)


class _UnknownShapeError(RowError):
    pass


class Entry(NamedTuple):
    """`legacy` is the row as the first formats read it (see `Reading`), where that is another.

    `alias` gives today's hashes of a row that an index of the first formats has.
    """

    place: Place
    outcome: Outcome
    row_id: str | None
    annotator: str | None
    time: str | None = None
    is_forgotten: bool = False
    legacy: Outcome | None = None
    notices: Collection[str] = ()
    alias: Alias | None = None


@dataclass
class Reader:
    """Made by `Reader.detect` from the first rows, then sent to each shard.

    With `one_pair_a_row`, a tree or a task gives one vote, so that one row is one record. With `watches_for_people`,
    the first rows named nobody, and it is an error if a later one does. `released` has the text hashes in an index
    that began under the first formats.
    """

    shape: Shape
    mapping: Paths | None
    reading: Reading
    id_column: str | None
    annotator_column: str | None
    time_column: str | None = None
    export: Export | None = None
    one_pair_a_row: bool = False
    trims: bool = False
    needs_every_name: bool = True
    watches_for_people: bool = False
    forgotten: Forgotten = field(default_factory=Forgotten)
    released: frozenset[int] = frozenset()
    columns: dict[str, None] = field(default_factory=dict)
    origins: set[str] = field(default_factory=set)

    @staticmethod
    def detect(
        files: list[Shard],
        *,
        columns: str | None = None,
        vote_values: str | None = None,
        good_from: float | None = None,
        id_column: str | None = None,
        annotator_column: str | None = None,
    ) -> "Reader":
        reader = Reader(
            IMPLICIT,
            parse_columns(columns) if columns else None,
            Reading(parse_vote_values(vote_values), good_from),
            id_column and normal_path(id_column),
            annotator_column and normal_path(annotator_column),
        )
        rows = ((file, *found) for file in files for found in read_rows(file, reader._is_header))
        for file, place, row in rows:
            try:
                if not reader._has_shape(row):
                    reader.export = reader.export or export_of(row)
                for vote in reader.export.votes(row)[:1] if reader.export else [row]:
                    reader._adopt(vote, (later for _, _, later in islice(rows, _LOOK_AHEAD)))
                    return reader
            except _UnknownShapeError as error:
                raise UnknownColumnsError(bad_row(file, place, str(error))) from None
            except RowError as error:
                raise bad_row(file, place, str(error)) from None
        raise InputError(f"{files[0].uri} is empty: it has no {'votes' if reader.export else 'rows'}")

    def key_columns(self, files: list[Shard]) -> KeyColumns:
        """Find the columns for the person, the id and the time, in the first rows of the first and last files."""
        rows: list[Row] = []
        for file in dict.fromkeys([files[0], files[-1]]):
            # Reading the whole file reports a bad row, at its place.
            with suppress(RowError, InputError, RecursionError):
                for _, record in islice(read_rows(file, self._is_header), _LOOK_AHEAD):
                    rows += self._votes(record) if self.export else [record]
        unused = self.shape.unused(dict.fromkeys(name for row in rows for name in row))
        return find_key_columns(rows, set(unused), self.export.voter if self.export else None)

    @property
    def name(self) -> str:
        return (self.export or self.shape).name

    def unused(self, columns: Collection[str]) -> list[str]:
        extras = {
            name for path in (self.id_column, self.annotator_column, self.time_column) if path for name in _names(path)
        }
        return [column for column in self.shape.unused(columns) if column not in {*extras, ORIGIN, TIES_DROPPED}]

    def read(self, shard: Shard) -> Iterator[Entry]:
        """Read a shard, noting in `columns` each column that it meets, and in `origins` whether all rows have one."""
        seen: tuple[str, ...] = ()
        overlooked: list[str] = []
        watched: list[str] = []
        reading = replace(self.reading, notices=set())
        for place, record in read_rows(shard, self._is_header):
            entries: list[Entry] = []
            try:
                for row in self._votes(record) if self.export else (record,):
                    if (names := tuple(row)) != seen and (unrated := self.shape.missing_votes(names)):
                        names = tuple(row := row | dict.fromkeys(unrated))
                    if names != seen:
                        self._require_same_shape(names)
                        self.columns.update(dict.fromkeys(seen := names))
                        overlooked = [name for name in self.unused(names) if name in _PART_OF_AN_EXAMPLE]
                        watched = list(filter(names_a_person, self.unused(names))) if self.watches_for_people else []
                    if watched:
                        _require_nobody(row, watched)
                    if overlooked:
                        reading.notices.update(_unused_text(row, overlooked))
                    entries += self._entries(place, row, reading)
                    if len(entries) > 1 and len(entries) * _characters(entries[-1].outcome) > MAX_FROM_ONE_ROW:
                        raise RowError(TOO_MUCH_FROM_ONE_ROW)
            except RowError as error:
                raise bad_row(shard, place, str(error)) from None
            except RecursionError:
                raise bad_row(shard, place, TOO_DEEP) from None
            if len(self.origins) < 2:
                self.origins.add(str(record.get(ORIGIN)).strip().lower())
            if self.export and not entries:
                entries = [Entry(place, NO_VOTE, None, None)]
            if self.one_pair_a_row:
                entries = [min(entries, key=lambda entry: isinstance(entry.outcome, Skip))]
            yield from entries

    def _votes(self, record: Row) -> list[Row]:
        assert self.export
        if not self.export.fits(record):
            raise RowError(f"mixed shapes: the first row is from {self.export.name}, but this one is not")
        return self.export.votes(record)

    def _entries(self, place: Place, row: Row, reading: Reading) -> list[Entry]:
        row_id = text(_cell(row, self.id_column), self.id_column) if self.id_column else None
        annotator = self._annotator(row) if self.annotator_column else None
        time = str(row.get(self.time_column) or "").strip() if self.time_column else None
        if row_id and self.export and not is_blank(row.get(self.export.voter)):
            # Several people's votes share the record's id.
            row_id = f"{row_id}/{label(row[self.export.voter])}"

        outcomes, legacy = self._outcomes(row, reading), None
        if reading.is_prompt_implicit:
            reading.is_prompt_implicit = False
            self._require_no_other_prompt(row)
        if reading.differs_from_legacy:
            reading.differs_from_legacy = False
            if self._was_released(legacy := self._legacy(row)) and not self._was_released(outcomes[0]):
                outcomes, legacy = [legacy], None
                reading.notices.add(AS_RELEASED)

        notices: Collection[str] = ()
        if reading.notices:
            notices, reading.notices = reading.notices, set()

        entries = []
        for outcome in outcomes:
            if isinstance(outcome, Skip):
                entries.append(Entry(place, outcome, row_id, annotator, time, False, legacy))
                continue
            is_forgotten, alias = False, self._alias(outcome[0]) if self.released else None
            if self.forgotten.people:
                texts = [one[0] for one in (outcome, legacy) if one and not isinstance(one, Skip)]
                is_forgotten = self.forgotten.gave(row, annotator, texts)
            entry = Entry(place, outcome, row_id, annotator, time, is_forgotten, legacy, notices, alias)
            if self.trims and (even := trimmed(*outcome)):
                entry = Entry(place, even, *entry[2:6], legacy or outcome, (*notices, TRIMMED), alias)
            entries.append(entry)
        return entries

    def _outcomes(self, row: Row, reading: Reading) -> list[Outcome]:
        if self.shape.name in (HH.name, IMPLICIT.name) and row["chosen"] and row["rejected"]:
            self._require_name(refine(IMPLICIT, row))
        try:
            return list(self.shape.read(row, reading)) or ([TOO_FEW_RATED] if self.one_pair_a_row else [])
        except SkipRow as skipped:
            return [skipped.skip]
        except RowError:
            for name, *_ in self.shape.needs:
                if not self.mapping and name in ("chosen", "rejected") and _is_list_of_text(row[name]):
                    raise RowError(
                        f"{name!r} holds a list of texts; pick one, as in --columns chosen=chosen.0,rejected=rejected.0"
                    ) from None
            raise

    def _legacy(self, row: Row) -> Outcome:
        try:
            return self._outcomes(row, replace(self.reading, legacy=True, notices=set()))[0]
        except RowError as error:
            return Skip(str(error))

    def _was_released(self, outcome: Outcome) -> bool:
        alias = alias_of(outcome[0]) if self.released and not isinstance(outcome, Skip) else None
        return alias is not None and (alias.first_text in self.released or alias.text in self.released)

    def _alias(self, comparison: Comparison) -> Alias | None:
        alias = alias_of(comparison)
        return alias if alias and alias.first_text in self.released else None

    def _annotator(self, row: Row) -> str | None:
        assert self.annotator_column
        value = _cell(row, self.annotator_column)
        if not is_missing(value):
            return label(text(value, self.annotator_column))
        if not self.needs_every_name:
            return None
        problem, cure = "is blank", ""
        if not is_blank(value):
            problem, cure = "marks a missing value", " (if it is a real id, write it in another letter case)"
        raise RowError(
            f"{self.annotator_column!r} {problem}, so the vote cannot count against its annotator{cure}; name "
            "everyone, or protect each row alone with --protect row"
        )

    def _has_shape(self, names: Collection[str]) -> bool:
        if self.mapping:
            return not mapped_shape(self.mapping, names).missing(names)
        # An export's fields may have a thumb's usual names, but its votes are elsewhere.
        return (shape := shape_of(names)) is not None and not (shape.is_thumbs and export_of(names))

    def _is_header(self, names: list[str]) -> bool:
        return self._has_shape(names) or export_of(names) is not None

    def _adopt(self, row: Row, later: Iterator[Row]) -> None:
        if (shape := self._shape_for(row)) is None or not shape.has_votes:
            # The first rows may be those that nobody rated.
            rated = (own for own in map(self._shape_for, later) if own and own.has_votes and own.missing_votes(row))
            if found := next(rated, None):
                shape, row = found, row | dict.fromkeys(found.missing_votes(row))
        if shape is None:
            raise _UnknownShapeError(self._why_unknown(row))
        for path in (self.id_column, self.annotator_column):
            if path and not any(name in row for name in _names(path)):
                raise RowError(f"there is no column {path!r}; its columns are {listing(row)}")
        self.shape = shape
        if self.mapping and "prompt" not in {*self.mapping, *row} and any("prompt" in one for one in later):
            self.shape = mapped_shape(self.mapping, row, has_late_prompts=True)
        is_rated = shape.is_thumbs and shape.has_votes
        has_votes = is_rated or {"winner", "choice"} & set(row) or "vote" in (self.mapping or {})
        if self.reading.vote_values and self.reading.good_from is not None:
            raise RowError("give --vote-values or --good-from, not both")
        if self.reading.vote_values and not has_votes:
            raise RowError("--vote-values has no vote column to apply to; name one with --columns vote=COLUMN")
        if self.reading.good_from is not None and not is_rated:
            but = "compare responses" if shape.has_votes else "have no rating; name one with --columns label=COLUMN"
            raise RowError(f"--good-from is for one rated response a row, but these rows {but}")

    def _shape_for(self, row: Row) -> Shape | None:
        shape = mapped_shape(self.mapping, row) if self.mapping else shape_of(row)
        return None if shape is None or shape.missing(row) else refine(shape, row)

    def _why_unknown(self, row: Row) -> str:
        if self.export and not self.mapping and sum(bool(_NUMBERED_RESPONSE.fullmatch(name)) for name in row) > 2:
            return "only two responses are read from an export, and this has more; give each judged pair a row"
        near, cause = mapped_shape(self.mapping, row) if self.mapping else nearest_shape(row), "not a known shape"
        if near:
            whose = "" if self.mapping else f", which the nearest shape, {near.name}, has"
            cause = f"there is no column {listing(near.missing(row))}{whose}"
        return f"{cause}; its columns are {guarded_listing(row)}; map them with --columns"

    def _require_no_other_prompt(self, row: Row) -> None:
        """Refuse to take the prompt from the responses' common start, if a column may hold it."""
        if self.mapping and self.mapping.get("prompt") == NO_PROMPT:
            return
        unused, is_confirmed = self.unused(row), self.mapping == {"chosen": ["chosen"]}
        likely = [name for name in unused if name in _PROMPT_NAMES and is_given(row[name])]
        if possible := likely or [name for name in unused if not is_confirmed and holds_prose(row[name])]:
            raise RowError(
                f"there is no prompt column, and {listing(possible)} would go unused; give --columns "
                f"prompt={listing(possible[:1]).strip(chr(39))}, or prompt=none if the responses hold the prompt"
            )

    def _require_same_shape(self, columns: tuple[str, ...]) -> None:
        other = None if self.mapping else _shape_of(columns)
        missing = self.shape.missing(columns)
        if missing and (other is None or other is IMPLICIT or not other.has_votes):
            raise RowError(f"there is no column {listing(missing)}, which earlier rows have")
        if other and other.needs != self.shape.needs:
            self._require_name(other)

    def _require_name(self, other: Shape) -> None:
        if other.name != self.shape.name:
            raise RowError(f"mixed shapes: this row is {other.name}, but the first is {self.shape.name}")


def _characters(outcome: Outcome) -> int:
    if isinstance(outcome, Skip):
        return 0
    return sum(len(said) for _, said in outcome[0].prompt) + sum(map(len, outcome[0].responses))


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, str) for item in value)


def _names(path: str) -> tuple[str, str]:
    return path, path.split(".")[0]


def _cell(row: Row, path: str) -> Any:
    """Read a column that some rows may lack."""
    return at_path(row, path) if path in row or path.partition(".")[0] in row else None


def _require_nobody(row: Row, columns: list[str]) -> None:
    if named := [column for column in columns if holds_a_name(row[column])]:
        raise RowError(
            f"{named[0]!r} says who voted here, but not in the first rows, so their votes cannot count against "
            "anyone; name everyone, or protect each row alone with --protect row"
        )


def _unused_text(row: Row, columns: list[str]) -> list[str]:
    return [
        f"the column {name!r} was not used; --columns can make it part of the prompt"
        for name in columns
        if is_given(row[name]) and row[name] != row.get("prompt")
    ]


def holds_prose(value: Any) -> bool:
    """Several words, or a script that is written with no spaces."""
    if isinstance(value, dict | list):
        return any(map(holds_prose, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return False
    return sum(any(map(str.isalpha, word)) for word in value.split()) > 1 or max(value, default="") >= "\u0e00"
