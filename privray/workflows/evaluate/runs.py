"""The runs that `privray evaluate` is given: open each, and name it for the tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privray.artifacts.rewards import RewardRun
from privray.evaluation.subjects import Trained, settings_of
from privray.privacy.receipt import Receipt, read_receipt
from privray.runtime.errors import InputError
from privray.runtime.locations import is_url, locate
from privray.training.kinds import trained_as
from privray.workflows.measuring.options import EvaluateOptions


@dataclass(frozen=True)
class Run:
    """`subject` is `Trained`, or `Served` if there is no `folder`. Only a reward model has `rewards`."""

    name: str
    label: str
    base_label: str
    folder: Path | None
    subject: Any
    receipt: Receipt
    rewards: RewardRun | None

    @property
    def description(self) -> dict[str, Any]:
        claim = self.receipt.model_dump(mode="json", include={"mechanism", "unit", "epsilon", "delta", "totals"})
        kind = trained_as(settings_of(self.receipt))[0]
        return {"role": kind.name, "created": self.receipt.created, **claim}


def require_runs(options: EvaluateOptions) -> None:
    """What can be refused before the data is read."""
    for place in (place for place in options.run if not is_url(place)):
        read_receipt(locate(place))
    if options.best_of and any(map(is_url, options.run)):
        raise InputError("--best-of needs each RUN to be a folder")
    if options.served_model and not any(map(is_url, options.run)):
        raise InputError("--served-model is only for a RUN that is a URL")


def open_runs(options: EvaluateOptions) -> list[Run]:
    subjects: dict[str, tuple[Path | None, Any]] = {}
    for place in options.run:
        if is_url(place):
            from privray.evaluation.served import Served

            served = Served(place, options.served_model)
            subjects[served.name] = None, served
        else:
            subjects[str(locate(place))] = locate(place), Trained.open(locate(place))
    labels = _short_names([name for name, (folder, _) in subjects.items() if folder])
    # One base gives other figures under another chat template, length or precision.
    bases = list(dict.fromkeys(subject.base_setting for folder, subject in subjects.values() if folder))
    runs = []
    for name, (folder, subject) in subjects.items():
        if folder is None:
            runs.append(Run(name, name, "", None, subject, subject.receipt, None))
            continue
        base = f"base {bases.index(subject.base_setting) + 1}" if len(bases) > 1 else "base"
        base_label = f"{base} ({Path(subject.base.name).name})"
        runs.append(Run(name, labels[name], base_label, folder, subject, read_receipt(folder), RewardRun.find(name)))
    return runs


def _short_names(folders: list[str]) -> dict[str, str]:
    """Name each folder by as few of its last parts as tell them all apart."""
    depth = 1
    while len({tuple(folder.split("/")[-depth:]) for folder in folders}) < len(folders):
        depth += 1
    return {folder: "/".join(folder.split("/")[-depth:]) for folder in folders}
