"""Embedded private pairs on disk, in shards that each hold all the rows of their contributors.

A contributor is what a guarantee protects: one record, or one annotator.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.reward.linear import unit
from privray.runtime.arrays import load_array, save_array
from privray.runtime.shards import map_shards

Vectors = NDArray[np.float64]
SHARD_ROWS = 1 << 15
# So few are summed, one after another, before Ray's workers could start.
DIRECT_SHARDS = 4


@dataclass(frozen=True)
class Contributors:
    """`differences` has a row for each pair, chosen less rejected. Contributor g has `counts[g]` rows in a run.

    `prompts` has each row's embedded prompt, or else no columns.
    """

    differences: NDArray[np.floating]
    prompts: NDArray[np.floating]
    counts: NDArray[np.int64]

    @cached_property
    def directions(self) -> Vectors:
        """The differences at unit length."""
        return unit(self.differences)

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.counts) - self.counts

    @property
    def is_odd(self) -> NDArray[np.bool_]:
        """Every second row of each contributor, as a column."""
        return (np.arange(len(self.differences)) - np.repeat(self.starts, self.counts))[:, None] % 2 == 1

    def sums(self, rows: Vectors) -> Vectors:
        """Add up each contributor's rows."""
        return np.add.reduceat(rows, self.starts) if len(rows) > len(self.counts) else rows

    def only(self, taken: NDArray[np.bool_]) -> "Contributors":
        rows = np.repeat(taken, self.counts)
        return Contributors(self.differences[rows], self.prompts[rows], self.counts[taken])


@dataclass(frozen=True)
class _Shard:
    path: Path
    counts: NDArray[np.int64]
    held: NDArray[Any] | None = None

    def measure(self, statistic: Callable[[Contributors], Vectors], taken: NDArray[np.bool_] | None) -> Vectors:
        rows = self.held if self.held is not None else load_array(self.path)
        contributors = Contributors(rows["difference"], rows["prompt"], self.counts)
        return statistic(contributors if taken is None else contributors.only(taken))


class ShardedContributors:
    """Only sums come back from the shards, so no process holds more than one of them."""

    def __init__(
        self, parts: Sequence[Path], owners: NDArray[np.integer], second_won: NDArray[np.bool_], folder: Path
    ) -> None:
        """`parts` hold rows of a `row_type`, first response less second. `owners` says whose each of those is."""
        order = np.argsort(owners, kind="stable")
        _, starts, counts = np.unique(owners[order], return_index=True, return_counts=True)
        first_contributors = np.unique(starts // SHARD_ROWS, return_index=True)[1][1:]
        self._shards = [
            _Shard(folder / f"shard-{n}.npy", c) for n, c in enumerate(np.split(counts, first_contributors))
        ]
        self._first_contributors, self._on_ray, self.count = (
            first_contributors,
            len(self._shards) > DIRECT_SHARDS,
            len(counts),
        )
        rows = np.split(order, starts[first_contributors])
        jobs = [(shard.path, own, second_won[own]) for shard, own in zip(self._shards, rows, strict=True)]
        edges = np.cumsum([0, *(len(load_array(part)) for part in parts)])
        list(map_shards(partial(_gather, parts, edges), jobs, on_ray=self._on_ray))
        if not self._on_ray:
            # From a store, each sum would download them again.
            self._shards = [replace(shard, held=load_array(shard.path)) for shard in self._shards]

    def total(self, statistic: Callable[[Contributors], Vectors], taken: NDArray[np.bool_] | None = None) -> Vectors:
        """The statistic's sum over all contributors, or over those `taken`. It has no noise yet."""
        shares = [None] * len(self._shards) if taken is None else np.split(taken, self._first_contributors)
        jobs = list(zip(self._shards, shares, strict=True))
        return sum(map_shards(lambda job: job[0].measure(statistic, job[1]), jobs, on_ray=self._on_ray), np.zeros(()))


def _gather(
    parts: Sequence[Path], edges: NDArray[np.int64], job: tuple[Path, NDArray[np.int64], NDArray[np.bool_]]
) -> None:
    target, wanted, second_won = job
    rows, sources = np.empty(len(wanted), load_array(parts[0]).dtype), np.searchsorted(edges, wanted, "right") - 1
    for number in np.unique(sources):
        rows[sources == number] = load_array(parts[number])[wanted[sources == number] - edges[number]]
    rows["difference"][second_won] *= -1
    save_array(target, rows)
