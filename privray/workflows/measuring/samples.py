"""The pairs that a command measures on: those that a run was made from, and like ones that it never saw."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.releases import find_release, holds_pairs
from privray.artifacts.specs import CONFIG, OWNER, began_in_first_formats, private_paths, read_spec
from privray.data.pair_files import PAIRS
from privray.evaluation.samples import Sample, all_of
from privray.methods import DPPREFSYN
from privray.objectives.losses import SFT
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Unit
from privray.privacy.receipt import read_receipt
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.locations import locate, make_folder
from privray.workflows.align.options import RUN_OPTIONS
from privray.workflows.align.splitting import split_rows
from privray.workflows.inputs import PrivateData
from privray.workflows.options import ReadingOptions, UnitOptions


def read_sample(data: PrivateData, folder: Path, tie_coins: Coins | None = None, *, drop_ties: bool = False) -> Sample:
    make_folder(folder)
    return Sample.write(data.read(folder, drop_ties=drop_ties), folder, tie_coins)


class _HeldOut(ReadingOptions):
    @property
    def takes_conversations(self) -> bool:
        return True


def read_held_out(locations: list[str], like: ReadingOptions, folder: Path, feedback: str = "pairs") -> Sample:
    """Read true votes, in the columns of the data that they were held out from."""
    if release := find_release(locations):
        raise InputError(f"--held-out needs true votes, but {release.folder} is a release")
    options = _HeldOut.parse(columns=like.columns, vote_values=like.vote_values, good_from=like.good_from)
    if (data := PrivateData.open(locations, options)).reader.shape.feedback != feedback:
        raise InputError(f"--held-out should have {feedback}, as the training data has")
    return read_sample(data, folder, drop_ties=True)


class _AsPaidFor(UnitOptions):
    """The reading options of a finished run, whose `unit` stands in for its method's rules."""

    unit: Unit
    method: str | None = None
    objective: str | None = None

    @property
    def takes_conversations(self) -> bool:
        return self.objective == SFT

    @property
    def is_private(self) -> bool:
        return self.unit != Unit.NONE

    @property
    def protects_text(self) -> bool:
        return self.unit in (Unit.RECORD, Unit.ANNOTATOR_RECORDS)


def data_behind(folder: Path, locations: list[str] | None, given: ReadingOptions) -> PrivateData:
    """Unless told otherwise, read from where and as the command that paid for `folder` read it."""
    values: dict[str, Any] = {"data": str(folder)}
    seen, first_formats = set(), False
    while isinstance(data := values.get("data"), str) and not data.startswith(OWNER) and data not in seen:
        seen.add(data)
        if not (config := locate(data) / CONFIG).exists():
            break
        values, first_formats = read_spec(config)[1], began_in_first_formats(config.parent)
    try:
        locations = locations or (private_paths(data) if str(data).startswith(OWNER) else None)
    except InputError:
        locations = None
    if not locations or find_release(locations):
        raise InputError(f"give --data, the private data with true votes that {folder} was made from")
    reading = {name: value for name, value in values.items() if name in _AsPaidFor.model_fields}
    reading |= given.model_dump(include=set(given.given(*ReadingOptions.model_fields)))
    return PrivateData.open(
        locations, _AsPaidFor.parse(**reading, unit=read_receipt(folder).unit), first_formats=first_formats
    )


def split_by_use(folder: Path, whole: Sample, held_out: Sample | None, most: int) -> tuple[Sample, Sample]:
    """Members and non-members, less ties. Without `held_out`, the latter are the rows that training left out."""
    if not (folder / CONFIG).exists():
        raise InputError(
            f"{folder} has no {CONFIG} to say what it was trained on; give the --out of `align` or `synth`"
        )
    keys = used = whole.keys()
    if read_receipt(folder).mechanism != DPPREFSYN.name:
        own = all_of(folder / PAIRS) if holds_pairs(folder) else whole
        command, values = read_spec(folder / CONFIG)
        if command not in RUN_OPTIONS:
            raise InputError(f"{folder} was written by `privray {command}`; give the run that it was made from")
        options, first_formats = RUN_OPTIONS[command].parse(**values), began_in_first_formats(folder)
        # The reward that rounds train on was fitted to every row.
        rows = own.rows if options.rounds else split_rows(options, own.pairs, first_formats=first_formats).train
        used = replace(own, rows=np.sort(rows)).keys()
    members, others = whole.where(np.isin(keys, used)).decided(), held_out or whole
    is_unseen = ~np.isin(others.keys(), used)
    if held_out and not is_unseen.all():
        say(f"Left out {int((~is_unseen).sum()):,} held-out pairs that are in the training data too.")
    others = others.where(is_unseen).decided()
    if len(members) < 2:
        raise InputError(f"{folder} was not trained on this data")
    if len(others) < 2:
        raise InputError(f"give --held-out, pairs like its data that {folder} never saw")
    return members.at_most(most), others.at_most(most)


def read_both(
    folder: Path, data: PrivateData, held_out: list[str] | None, most: int, temporary: Path
) -> tuple[Sample, Sample]:
    folder_for_unseen = temporary / "held-out"
    unseen = read_held_out(held_out, data.options, folder_for_unseen, data.reader.shape.feedback) if held_out else None
    return split_by_use(folder, read_sample(data, temporary / "data"), unseen, most)
