"""Open a release, once sure that it is what its receipt says."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.pair_files import PAIRS, holds_thumbs, part_files, read_part
from privray.ledger.accounts import Charge
from privray.ledger.opening import AnyLedger
from privray.mechanisms.central.plan import MECHANISM as CENTRAL
from privray.mechanisms.dpprefsyn.plan import MECHANISM as DPPREFSYN
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.models.rewards import BY_REWARD_MODEL, REWARDS
from privray.models.source import ModelSource, find_model
from privray.privacy.receipt import RANDOMIZED_RESPONSE, Receipt, has_receipt, read_receipt, require_unedited
from privray.runtime.arrays import load_array
from privray.runtime.errors import InputError
from privray.runtime.locations import is_s3, locate
from privray.runtime.storage import is_partial

PAIR_FILES = f"{PAIRS}/"
SOFT_LABELS = "soft_labels.npy"


@dataclass(frozen=True)
class Release:
    """Released pairs or rewards, whose files match their receipt. Using them costs nothing."""

    folder: Path
    receipt: Receipt

    @staticmethod
    def open(folder: Path, needed: str = PAIR_FILES) -> "Release":
        """`needed` is the start of the files' names: those of the pairs, or of the rewards."""
        outer = read_receipt(folder)
        if not any(name.startswith(needed) for name in outer.files):
            if REWARDS in outer.files:
                raise InputError(f"{folder} has no pairs yet; repeat its `privray synth` to finish it")
            what = "released pairs"
            if needed != PAIR_FILES:
                named = outer.parameters.get("reward_model", {}).get("name")
                what = f"rewards; give {named or 'a folder that `privray synth` wrote, or a finished `fit-reward` run'}"
            raise InputError(f"{folder} holds no {what}")
        # A run's own receipt is for its model. What it trained on came under its first parent's.
        receipt = outer.parents[0] if outer.base_model and outer.parents else outer
        if receipt.mechanism not in (RANDOMIZED_RESPONSE, CENTRAL, DPPREFSYN, BY_REWARD_MODEL):
            raise InputError(f"{folder} holds no released pairs")
        if problems := outer.file_problems(folder, under=needed):
            raise InputError(f"{folder} does not match its receipt: {problems[0]}")
        release = Release(folder, receipt)
        for one in release.mixed or [release]:
            if abs(one.flip_probability - one.receipt.parameters.get("flip_probability", 0)) > 1e-12:
                raise InputError(f"{folder} has a receipt whose ε is not that of its flip rate")
        require_unedited(folder)
        return release

    @property
    def pairs(self) -> Path:
        return self.folder / PAIRS

    @property
    def is_synthetic(self) -> bool:
        return self.receipt.mechanism in (DPPREFSYN, BY_REWARD_MODEL)

    @property
    def is_central(self) -> bool:
        return self.receipt.mechanism == CENTRAL

    def refuse_if_central(self, action: str, cure: str = "pay for a new release from the private data") -> None:
        if self.is_central:
            raise InputError(
                f"{self.folder} cannot be {action}, because it was made by --method central, in which every person "
                f"affects every row; {cure}"
            )

    def soft_labels(self) -> NDArray[np.float64] | None:
        """For each row of a central release, its reward's probability that `chosen` wins. Others have none."""
        if not self.is_central:
            return None
        if problems := read_receipt(self.folder).file_problems(self.folder, under=SOFT_LABELS):
            raise InputError(f"{self.folder} does not match its receipt: {problems[0]}")
        return np.array(load_array(self.folder / SOFT_LABELS), np.float64)

    @property
    def mixed(self) -> list["Release"]:
        """The releases that a run on several has side by side."""
        return [Release(self.folder, one) for one in self.receipt.parents if "releases" in self.receipt.parameters]

    @property
    def plan(self) -> VotePlan:
        self.refuse_if_central("derived from, reused in a sweep or mixed with another release")
        if self.mixed:
            raise InputError(
                f"{self.folder} mixes several releases, so it has no single ε; use each of those releases instead"
            )
        return VotePlan.of(self.receipt)

    @property
    def flip_probability(self) -> float:
        """A mixture's is the mean."""
        if self.mixed:
            return float(self.flip_probabilities().mean())
        return 0.0 if self.is_synthetic or self.is_central else self.plan.flip_probability

    def flip_probabilities(self) -> NDArray[np.float64]:
        """For each row."""
        parts = self.mixed or [self]
        return np.repeat([one.flip_probability for one in parts], [one.receipt.parameters["pairs"] for one in parts])

    @property
    def is_thumbs(self) -> bool:
        return holds_thumbs(self.pairs)

    def role_orders(self) -> set[tuple[str, ...]]:
        """Those of its first file."""
        return {layout for text, _ in read_part(part_files(self.pairs)[0]) for layout in text.layouts()}

    def encoder(self, moved_to: str | None) -> ModelSource:
        """The very weights that the rewards were fitted with."""
        named = self.receipt.parameters["encoder"]
        try:
            return find_model(moved_to or named["name"], named["revision"])
        except InputError as error:
            raise InputError(f"{self.folder} needs --encoder {named['name']}, as it was fitted with: {error}") from None


def holds_pairs(folder: Path) -> bool:
    """A run on true votes has none."""
    return any(name.startswith(PAIR_FILES) for name in read_receipt(folder).files)


def are_several_releases(locations: list[str]) -> bool:
    return len(set(locations)) > 1 and all(find_release([location]) for location in locations)


def find_release(locations: list[str], needed: str = PAIR_FILES) -> Release | None:
    folders = [locate(location) for location in locations if "://" not in location or is_s3(location)]
    if partial := next(filter(is_partial, folders), None):
        raise InputError(f"{partial} was never finished; repeat the command that was writing it")
    if not any(map(has_receipt, folders)):
        return None
    if len(locations) > 1:
        raise InputError(
            "give one release on its own; only `align` takes several, and no command takes a release together with "
            "private data"
        )
    return Release.open(folders[0], needed)


def summary(out: Path, receipt: Receipt) -> dict[str, Any]:
    """A receipt's headline, as the commands that write one return it."""
    fields = receipt.model_dump(mode="json", exclude={"format_version", "created", "parents", "files"})
    return {"out": str(out), "pairs": receipt.parameters.get("pairs"), **fields}


def releases_at_hand(charge: Charge, ledger: AnyLedger, needed: str = PAIR_FILES) -> list[Release]:
    """Open the folders that still hold what a charge paid for, as far as the ledger knows where those are."""
    found = []
    for place in dict.fromkeys([charge.output, *(place for _, place, _ in ledger.receipts(charge=charge.id))]):
        with suppress(InputError, OSError):
            release = Release.open(locate(place), needed)
            is_derived = release.receipt.mechanism == RANDOMIZED_RESPONSE and release.receipt.parents
            if release.receipt.charge_id == charge.id and not is_derived:
                found.append(release)
    return found
