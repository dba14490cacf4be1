"""Pairs to measure on. They stay in the owner's scratch folder, and only their place is passed around."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from privray.data.cells import label
from privray.data.pair_files import PAIRS, holds_thumbs, part_files, read_parquet, read_part, write_pairs
from privray.data.pairs import Comparison, Vote
from privray.data.selection import PrivatePairs
from privray.mechanisms.votes.randomized_response import break_ties
from privray.privacy.coins import Coins
from privray.runtime.locations import make_folder

_IDS = "ids"


@dataclass(frozen=True)
class Sample:
    """Some `rows`, in rising order, of a `pairs/` folder. `votes` has every row's."""

    pairs: Path
    rows: NDArray[np.int64]
    votes: NDArray[np.int8]

    @staticmethod
    def write(pairs: PrivatePairs, folder: Path, tie_coins: Coins | None = None) -> "Sample":
        votes = pairs.snapshot.index["vote"]
        votes = break_ties(votes, tie_coins).astype(np.int8) if tie_coins else votes
        make_folder(folder / _IDS)
        positions = write_pairs(pairs, votes == Vote.SECOND, folder / PAIRS, folder / _IDS)
        return Sample(folder / PAIRS, np.arange(len(positions)), votes[positions])

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Comparison]:
        wanted = set(self.rows.tolist())
        every = (text for part in part_files(self.pairs) for text, _ in read_part(part))
        return (text for number, text in enumerate(every) if number in wanted)

    @property
    def second_won(self) -> NDArray[np.bool_]:
        return self.votes[self.rows] == Vote.SECOND

    @property
    def is_thumbs(self) -> bool:
        return holds_thumbs(self.pairs)

    def where(self, chosen: NDArray[np.bool_] | NDArray[np.int64] | slice) -> "Sample":
        return replace(self, rows=np.sort(self.rows[chosen]))

    def decided(self) -> "Sample":
        return self.where(self.votes[self.rows] != Vote.TIE)

    def at_most(self, count: int | None) -> "Sample":
        return self.where(np.random.default_rng(0).permutation(len(self))[:count])

    def one_for_each_prompt(self) -> "Sample":
        """Answers to one prompt are not independent."""
        return self.where(np.unique([hash(text.prompt) for text in self], return_index=True)[1])

    def side(self, *, winners: bool) -> list[str]:
        return [text.second if won == winners else text.first for text, won in zip(self, self.second_won, strict=True)]

    def keys(self) -> NDArray[np.int64]:
        """Give a number for each row, which is equal for equal texts within this process."""
        return np.fromiter((hash(text[:3]) for text in self), np.int64)

    def column(self, name: str) -> list[str]:
        """Each row's `row_id` or `annotator`, in one spelling."""
        files = part_files(self.pairs.parent / _IDS)
        values = [value for file in files for value in read_parquet(file)[name].to_pylist()]
        return [label(values[row] or "") for row in self.rows]


def all_of(pairs: Path) -> Sample:
    """Give all the rows of a release as a sample."""
    votes = np.fromiter((won for part in part_files(pairs) for _, won in read_part(part)), np.int8)
    return Sample(pairs, np.arange(len(votes)), votes)


def towards_winner(scores: NDArray[np.floating], second_won: NDArray[np.bool_]) -> NDArray[np.float64]:
    """[pairs, 2] in text order, put as the winner's and then the loser's. A thumb's one column stays as it is."""
    return np.where(second_won[:, None], scores[:, ::-1], scores).astype(np.float64)
