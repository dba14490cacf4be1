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
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.privacy.receipt import (
    RANDOMIZED_RESPONSE,
    Kind,
    Receipt,
    has_receipt,
    read_receipt,
    require_unedited,
)
from privray.reward.linear import REWARDS
from privray.runtime.arrays import load_array
from privray.runtime.errors import InputError
from privray.runtime.locations import as_place, copy_file, locate
from privray.runtime.storage import copy_folder, is_partial

PAIR_FILES = f"{PAIRS}/"
SOFT_LABELS = "soft_labels.npy"


@dataclass(frozen=True)
class Release:
    """Released pairs or rewards, whose files match their receipt. Using them costs nothing.

    `open` gives the subclass for the folder's kind. These defaults are for votes that were never flipped.
    """

    folder: Path
    receipt: Receipt

    @staticmethod
    def open(folder: Path, needed: str = PAIR_FILES) -> "Release":
        """`needed` is the start of the files' names: those of the pairs, or of the rewards."""
        outer = read_receipt(folder)
        if not any(name.startswith(needed) for name in outer.files):
            if REWARDS in outer.files:
                raise InputError(f"{folder} has no pairs yet; repeat its `privray synth` to finish it")
            if needed == PAIR_FILES:
                raise InputError(f"{folder} holds no released pairs")
            model = outer.facts.reward_model
            cure = model.name if model else "a central release, a folder that `synth` wrote, or a `fit-reward` run"
            raise InputError(f"{folder} holds no rewards; give {cure}")
        # A run's own receipt is for its model. What it trained on came under its first parent's.
        receipt = outer.parents[0] if outer.base_model and outer.parents else outer
        if receipt.kind not in _RELEASES:
            raise InputError(f"{folder} holds no released pairs")
        _require_unchanged(folder, needed)
        release = _RELEASES[receipt.kind](folder, receipt)
        for one in release.parts:
            if abs(one.flip_probability - (one.receipt.facts.flip_probability or 0)) > 1e-12:
                raise InputError(f"{folder} has a receipt whose ε is not that of its flip rate")
        require_unedited(folder)
        return release

    @property
    def pairs(self) -> Path:
        return self.folder / PAIRS

    @property
    def count(self) -> int:
        return self.receipt.facts.pairs or 0

    @property
    def parts(self) -> list["Release"]:
        """The releases whose rows it holds, side by side."""
        return [self]

    @property
    def flip_probability(self) -> float:
        return 0.0

    def flip_probabilities(self) -> NDArray[np.float64]:
        """Give each row's flip probability."""
        return np.repeat([one.flip_probability for one in self.parts], [one.count for one in self.parts])

    def as_votes(self, action: str) -> "VoteRelease":
        """Refuse an `action`, such as "extended", that only one release of flipped votes allows."""
        raise InputError(f"{self.folder} cannot be {action}, because it holds synthetic pairs")

    @property
    def is_thumbs(self) -> bool:
        return holds_thumbs(self.pairs)

    def role_orders(self) -> set[tuple[str, ...]]:
        """Give the orders of roles that its first file has."""
        return {layout for text, _ in read_part(part_files(self.pairs)[0]) for layout in text.layouts()}

    def copy_to(self, stage: Path) -> None:
        """Copy the pairs, and whatever else was paid for with them."""
        copy_folder(self.pairs, stage / PAIRS)
        for name in {REWARDS, SOFT_LABELS}.intersection(read_receipt(self.folder).files):
            _require_unchanged(self.folder, name)
            copy_file(self.folder / name, stage / name)


class VoteRelease(Release):
    """Votes that were flipped at one rate."""

    @property
    def plan(self) -> VotePlan:
        return VotePlan.of(self.receipt)

    @property
    def flip_probability(self) -> float:
        return self.plan.flip_probability

    def as_votes(self, action: str) -> "VoteRelease":
        return self


class Mixture(Release):
    """What a run on several releases of votes holds."""

    @property
    def parts(self) -> list[Release]:
        return [VoteRelease(self.folder, one) for one in self.receipt.parents]

    @property
    def flip_probability(self) -> float:
        return float(self.flip_probabilities().mean())

    def as_votes(self, action: str) -> VoteRelease:
        raise InputError(
            f"{self.folder} mixes several releases, so it has no single ε; use each of those releases instead"
        )


class PredictedRelease(Release):
    """The data's own pairs, with the votes that a private mechanism predicts, as `central`'s reward does."""

    def as_votes(self, action: str) -> VoteRelease:
        raise InputError(
            f"{self.folder} cannot be {action}, because it was made by --method {self.receipt.mechanism}, in which "
            "every person affects every row; pay for a new release from the private data"
        )

    def soft_labels(self) -> NDArray[np.float64]:
        """Give each row's probability that `chosen` wins."""
        if SOFT_LABELS not in read_receipt(self.folder).files:
            return np.ones(self.count)
        _require_unchanged(self.folder, SOFT_LABELS)
        return np.array(load_array(self.folder / SOFT_LABELS), np.float64)


class SyntheticSet(Release):
    """Private rewards, and once its job has finished, the pairs that those ranked."""


_RELEASES: dict[Kind, type[Release]] = {
    Kind.VOTES: VoteRelease,
    Kind.MIXTURE: Mixture,
    Kind.PREDICTED: PredictedRelease,
    Kind.REWARDS: SyntheticSet,
    Kind.SYNTHETIC: SyntheticSet,
}


def _require_unchanged(folder: Path, under: str) -> None:
    if problems := read_receipt(folder).file_problems(folder, under=under):
        raise InputError(f"{folder} does not match its receipt: {problems[0]}")


def holds_pairs(folder: Path) -> bool:
    """Say whether a folder has released pairs, which a run on true votes lacks."""
    return any(name.startswith(PAIR_FILES) for name in read_receipt(folder).files)


def are_several_releases(locations: list[str]) -> bool:
    return len(set(locations)) > 1 and all(find_release([location]) for location in locations)


def find_release(locations: list[str], needed: str = PAIR_FILES) -> Release | None:
    folders = list(filter(None, map(as_place, locations)))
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
    return {"out": str(out), "pairs": receipt.facts.pairs, **fields}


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
