"""Open DATA, which is either private pairs or a release."""

from dataclasses import dataclass
from pathlib import Path

from privray.data.pair_files import PAIRS
from privray.data.reader import Reader
from privray.data.selection import PrivatePairs, select
from privray.data.snapshot import take_snapshot
from privray.data.sources import Shard, absolute, find_files
from privray.mechanisms.votes import MECHANISM, VotePlan
from privray.privacy.receipt import Receipt, has_receipt, read_receipt
from privray.runtime.errors import InputError
from privray.workflows.options import ReadingOptions, SpendingOptions, flag


@dataclass(frozen=True)
class PrivateData:
    """Files whose first row has been read, so that a wrong shape or column is known at once."""

    locations: list[str]
    files: list[Shard]
    reader: Reader
    options: ReadingOptions

    @staticmethod
    def open(locations: list[str], options: ReadingOptions) -> "PrivateData":
        files = find_files(locations)
        reader = Reader.detect(
            files,
            columns=options.columns,
            vote_values=options.vote_values,
            id_column=options.id_column,
            annotator_column=options.annotator_column,
        )
        return PrivateData([absolute(location) for location in locations], files, reader, options)

    def read(self, scratch: Path | None, *, drop_ties: bool = False) -> PrivatePairs:
        return select(
            take_snapshot(self.files, self.reader, scratch),
            drop_quoting_rows=self.options.drop_quoting_rows,
            max_per_annotator=self.options.annotator_cap,
            drop_ties=drop_ties or self.options.ties == "drop",
        )


@dataclass(frozen=True)
class Release:
    """Released pairs, whose files match their receipt. Training on them costs nothing."""

    folder: Path
    receipt: Receipt

    @staticmethod
    def open(folder: Path) -> "Release":
        outer = read_receipt(folder)
        # A run's own receipt is for its model. Its pairs came under its first parent's.
        receipt = next((r for r in (outer, *outer.parents[:1]) if r.mechanism == MECHANISM), None)
        if receipt is None or not any(name.startswith(f"{PAIRS}/") for name in outer.files):
            raise InputError(f"{folder} holds no released pairs")
        if problems := outer.file_problems(folder, under=f"{PAIRS}/"):
            raise InputError(f"{folder} does not match its receipt: {problems[0]}")
        release = Release(folder, receipt)
        if abs(release.plan.flip_probability - receipt.parameters["flip_probability"]) > 1e-12:
            raise InputError(f"{folder} has a receipt whose ε is not that of its flip rate")
        return release

    @property
    def pairs(self) -> Path:
        return self.folder / PAIRS

    @property
    def plan(self) -> VotePlan:
        return VotePlan.from_parameters(self.receipt.epsilon or 0, self.receipt.parameters)


def find_release(locations: list[str]) -> Release | None:
    folders = [Path(absolute(location)) for location in locations if "://" not in location]
    if not any(map(has_receipt, folders)):
        return None
    if len(locations) > 1:
        raise InputError("give one release on its own, not together with other data")
    return Release.open(folders[0])


def open_input(options: SpendingOptions) -> PrivateData | Release:
    release = find_release(options.data)
    if release is None:
        data = PrivateData.open(options.data, options)
        for pairs in {Path(file.uri).parent for file in data.files}:
            if pairs.name == PAIRS and has_receipt(pairs.parent):
                raise InputError(f"{pairs} is released already; give {pairs.parent}, which costs nothing")
        return data
    if unusable := options.given(*ReadingOptions.model_fields):
        raise InputError(f"{flag(unusable[0])} is for private data, but {release.folder} is a release")
    if options.account not in (None, release.receipt.account):
        raise InputError(f"{release.folder} was charged to account {release.receipt.account!r} and stays there")
    if options.epsilon and options.epsilon > release.plan.epsilon:
        raise InputError(
            f"{release.folder} was released at ε = {release.plan.epsilon:g}; a larger ε is a new release "
            "from the private data, paid in full"
        )
    return release
