"""Open DATA, which is either private pairs or a release."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from privray.artifacts.charging import earlier_charges
from privray.artifacts.erasure import forgotten_in
from privray.artifacts.publishing import PrivateInput
from privray.artifacts.releases import PAIR_FILES, PredictedRelease, Release, SyntheticSet, find_release
from privray.artifacts.vote_index import IndexSettings
from privray.data.files.sources import Shard, absolute, list_files
from privray.data.identity import Forgotten
from privray.data.pair_files import PAIRS
from privray.data.reader import TRIMMED, Reader
from privray.data.scanning import take_snapshot
from privray.data.selection import PrivatePairs, Selection, select
from privray.data.snapshot import Snapshot
from privray.ledger.opening import AnyLedger
from privray.methods import METHODS, Votes
from privray.runtime.console import say, tell_owner
from privray.runtime.errors import InputError
from privray.workflows import questions
from privray.workflows.options import NO_COLUMN, ReadingOptions, SpendingOptions, UnitOptions, flag

Reading = TypeVar("Reading", bound=ReadingOptions)


@dataclass(frozen=True)
class PrivateData(Generic[Reading]):
    """Files whose first rows have been read, so that a wrong shape or column is known at once.

    `options` name the columns that were found, and `given` are the options as they came. With `first_formats`, the
    data is read as it was for a stored run that began before columns were found and text was guarded by default.
    """

    locations: list[str]
    files: list[Shard]
    reader: Reader
    options: Reading
    given: Reading
    ignored: list[str]
    first_formats: bool = False

    @staticmethod
    def open(locations: list[str], options: Reading, *, first_formats: bool = False) -> "PrivateData[Reading]":
        files, ignored = list_files(locations)
        reader = Reader.detect(
            files,
            columns=options.columns,
            vote_values=options.vote_values,
            good_from=options.good_from,
            id_column=_column(options.id_column),
            annotator_column=_column(options.annotator_column),
        )
        reader.reading.first_formats = first_formats
        if not (reader.shape.has_votes or options.takes_conversations):
            raise _no_votes(files[0], reader, options)
        found = _find_columns(reader, files, options) if options.finds_columns and not first_formats else options
        if not reader.annotator_column and (needy := options.needing_people()):
            raise InputError(f"{needy} needs a column that says who voted; name it with --annotator-column")

        reader.needs_every_name = found.by_person
        reader.one_pair_a_row = found.protects_text and not found.by_person
        reader.trims = found.guards_text and not first_formats
        locations = [absolute(location) for location in locations]
        return PrivateData(locations, files, reader, found, options, ignored, first_formats)

    @property
    def is_thumbs(self) -> bool:
        return self.reader.shape.is_thumbs

    @property
    def has_votes(self) -> bool:
        return self.reader.shape.has_votes

    @property
    def rules(self) -> Selection:
        options = self.options
        return Selection(
            guards_text=options.guards_text,
            repeats_once=options.keeps_repeats_once and not self.first_formats,
            max_per_annotator=options.annotator_cap,
            drop_ties=options.ties == "drop",
            by_record=options.protects_text,
            first_formats=self.first_formats,
        )

    @property
    def index_settings(self) -> IndexSettings:
        return IndexSettings.of(self.options.model_dump() | {"annotator_column": self.reader.annotator_column})

    def as_input(self, pairs: PrivatePairs, digest: str | None = None) -> PrivateInput:
        has_names = bool(self.reader.id_column or self.reader.annotator_column)
        return PrivateInput(pairs, self.locations, self.index_settings, has_names, digest)

    def without(self, forgotten: Forgotten) -> "PrivateData[Reading]":
        return replace(self, reader=replace(self.reader, forgotten=forgotten))

    def snapshot(self, scratch: Path) -> Snapshot:
        snapshot = take_snapshot(self.files, self.reader, scratch)
        snapshot.ignored_files = self.ignored
        return snapshot

    def snapshot_without_forgotten(self, ledger: AnyLedger, account: str | None, scratch: Path) -> Snapshot:
        """Erasures count if they are on the named account, or on any that has paid for some of this data."""
        erasures = [charge for charge, _ in ledger.erasures()]
        forgotten = forgotten_in(erasure for erasure in erasures if erasure.account == account)
        snapshot = self.without(forgotten).snapshot(scratch)

        if any(erasure.account != account for erasure in erasures):
            accounts = {charge.account for charge in earlier_charges(ledger, snapshot, with_people=account is None)}
            if others := [erasure for erasure in erasures if erasure.account in accounts - {account}]:
                return self.without(forgotten | forgotten_in(others)).snapshot(scratch)
        return snapshot

    def read(self, scratch: Path, *, drop_ties: bool = False) -> PrivatePairs:
        return self.select(self.snapshot(scratch), drop_ties=drop_ties)

    def select(self, snapshot: Snapshot, *, drop_ties: bool = False) -> PrivatePairs:
        return select(snapshot, replace(self.rules, drop_ties=True) if drop_ties else self.rules)

    def settle_doubts(self, pairs: PrivatePairs, *, is_paying: bool = True) -> None:
        """Stop to ask about whatever the defaults may have got wrong. It comes before any coin is tossed."""
        given, options = self.given, self.options
        assert isinstance(given, UnitOptions) and isinstance(options, UnitOptions)
        if not options.is_private:
            return
        if self.reader.id_column and not given.id_column:
            questions.require_ids_of_votes(pairs.snapshot, self.reader.id_column)
        questions.require_few_repeats(pairs, options)
        if is_paying and options.by_person and not given.given("protect", "annotator_column", "max_per_annotator"):
            questions.require_enough_people(pairs, options)


def _no_votes(file: Shard, reader: Reader, options: ReadingOptions) -> InputError:
    cause = f"{file.uri} holds conversations with no votes (its shape is {reader.name})"
    why = (
        "A guarantee for votes would protect nothing in them"
        if isinstance(options, UnitOptions)
        else "This needs votes"
    )
    return InputError(
        f"{cause}. {why}: fine-tune on them with `privray align --objective sft`, which protects the text. "
        "If a column holds a rating or a second response, name it with --columns"
    )


def _column(name: str | None) -> str | None:
    return None if name == NO_COLUMN else name


def _find_columns(reader: Reader, files: list[Shard], options: Reading) -> Reading:
    """Give the reader the columns that were not named. Under a guarantee, the options get them too."""
    found = reader.key_columns(files)
    reader.time_column = found.time
    if options.id_column is None:
        reader.id_column = found.id
    if options.annotator_column is None:
        reader.annotator_column = found.person
    if not isinstance(options, UnitOptions):
        return options

    changes: dict[str, Any] = {"id_column": options.id_column or found.id}
    if options.annotator_column is None:
        protects_people = options.is_private and options.protect != "row"
        if protects_people and found.in_doubt:
            raise questions.who_voted(found.in_doubt)
        reader.watches_for_people = protects_people and not found.person
        changes |= {"annotator_column": found.person} | ({} if options.is_private else {"protect": "row"})
    return options.model_copy(update=changes)


Spending = TypeVar("Spending", bound=SpendingOptions)


def open_input(options: Spending, needed: str = PAIR_FILES) -> PrivateData[Spending] | Release:
    release = find_release(options.data, needed)
    if release is None:
        data = PrivateData.open(options.data, options)
        for folder, _, name in {file.uri.rpartition("/")[0].rpartition("/") for file in data.files}:
            if name == PAIRS and find_release([folder or "/"]):
                raise InputError(f"{folder}/{name} is released already; give {folder}, which costs nothing")
        return data

    if unusable := options.given(*options.private_only()):
        raise InputError(f"{flag(unusable[0])} is for private data, but {release.folder} is a release")
    if options.account not in (None, release.receipt.account):
        raise InputError(f"{release.folder} was charged to account {release.receipt.account!r} and stays there")
    _require_derivable(options, release)
    return release


def require_pairs(source: PrivateData[Any] | Release, what: str) -> None:
    if source.is_thumbs:
        has = "thumbs" if isinstance(source, Release) or source.has_votes else "no votes"
        raise InputError(f"{what} needs pairs of responses, and this data has {has}")


def _require_derivable(options: SpendingOptions, release: Release) -> None:
    receipt, method = release.receipt, options.privacy_method
    if receipt.mechanism not in METHODS and isinstance(release, PredictedRelease):
        raise InputError(f"{release.folder} was made by {receipt.mechanism!r}, which this PrivRay does not know")
    if method.trains_on is Votes.PREDICTED and method.name != receipt.mechanism:
        raise InputError(f"--method {method.name} needs true votes, but {release.folder} is a release")
    if isinstance(release, PredictedRelease):
        encoder, prior = receipt.facts.encoder, receipt.facts.prior
        for name, value in (
            ("epsilon", receipt.epsilon),
            ("delta", receipt.delta),
            ("encoder", encoder and encoder.name),
            ("prior", prior and prior.name),
            ("editions", receipt.facts.editions),
        ):
            if getattr(options, name, None) not in (None, value):
                release.as_votes(f"derived from with another {flag(name)}")
    elif isinstance(release, SyntheticSet):
        if options.epsilon not in (None, receipt.epsilon):
            raise InputError(f"{release.folder} was made at {receipt.guarantee} for good; leave out --epsilon")
    elif options.epsilon and options.epsilon > release.as_votes("derived from").plan.epsilon:
        raise InputError(
            f"{release.folder} was released at ε = {receipt.epsilon:g}; a larger ε is a new release "
            "from the private data, paid in full with --fresh-coins"
        )


def report_selection(pairs: PrivatePairs, *, is_public: bool = False) -> None:
    """Under a guarantee for votes the counts follow from the text, which is public."""
    tell, snapshot = say if is_public else tell_owner, pairs.snapshot
    read = len(snapshot.index) + snapshot.skipped.total()
    what = "conversations" if not snapshot.has_votes else "thumbs" if snapshot.is_thumbs else "pairs"
    people = f", from {count:,} people" if (count := len(pairs.votes_by_person())) else ""
    tell(f"Read {read:,} {what}{'' if read == len(pairs) else f', and kept {len(pairs):,}'}{people}.")
    for warning in snapshot.warnings():
        tell_owner(f"WARNING: {warning}")
    if trimmed := snapshot.notices[TRIMMED]:
        tell(f"  In {trimmed:,}, {TRIMMED}.")
    for reason, count in pairs.left_out.items():
        tell(f"  Left out {count:,} because {reason}.")
