"""Embed the rows of a `pairs/` folder into the owner's scratch folder. The votes are not looked at."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from privray.data.pair_files import PAIRS, holds_thumbs, metadata, part_files, read_part, write_pairs
from privray.data.selection import PrivatePairs
from privray.reward.basis import Basis
from privray.reward.encoder import Describers, Encoder
from privray.reward.linear import Features, row_type
from privray.runtime.arrays import load_array, save_array
from privray.runtime.capacity import find_capacity
from privray.runtime.cluster import has_callers_cluster
from privray.runtime.console import is_log_shared
from privray.runtime.home import scratch
from privray.runtime.placement import Pool
from privray.runtime.shards import map_shards

# Two texts with the same tokens differ by rounding alone, which depends on the other texts in their
# batches. Scaled to unit length, such a difference would let one record steer another's.
_ROUNDING = 1e-3
# So many are embedded in this process before Ray could start.
FEW_PAIRS = 4096
_PAIRS_A_JOB = 512


class _Job(NamedTuple):
    """`rows` count from the start of the part's row group."""

    part: Path
    group: int
    rows: NDArray[np.int64]
    target: Path


@dataclass
class Embedder:
    """It writes files of a `row_type`, whose differences are first less second. A thumb has only a first response.

    Text that is `public` runs in batches.
    """

    models: Describers
    features: Features
    with_prompts: bool
    public: bool
    on_gpus: bool = False

    def embed_pairs(self, pairs: PrivatePairs, folder: Path) -> tuple[list[Path], NDArray[np.int64]]:
        """Give the files, and each of their rows' position in the snapshot."""
        positions = write_pairs(pairs, np.zeros(len(pairs.kept), np.bool_), folder / PAIRS, None)
        return self.embed_rows(folder / PAIRS, np.arange(len(positions)), folder), positions

    def embed_rows(self, pairs: Path, rows: NDArray[np.int64], folder: Path) -> list[Path]:
        """Embed some `rows`, in rising order, of a folder of pair files."""
        jobs, is_large = list(_jobs(pairs, rows, folder)), len(rows) > FEW_PAIRS
        # A GPU goes only to actors, which give it back.
        self.on_gpus = (is_large or has_callers_cluster()) and find_capacity().total("GPU") > 0
        pool = Pool(1, len(jobs), 1, int(self.on_gpus))
        # In a shared log, the time that secret text takes would tell of its length.
        is_hidden = is_log_shared() and not self.public
        with tqdm(desc="Embedding", total=len(rows), mininterval=5, delay=2, disable=is_hidden) as bar:
            for count in map_shards(self, jobs, on_ray=self.on_gpus or is_large, pool=pool):
                bar.update(count)
        vars(self).pop("_encoder", None)
        return [job.target for job in jobs]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.models, self.features, may_use_gpu=self.on_gpus, public=self.public)

    def __call__(self, job: _Job) -> int:
        texts = [text for text, _ in read_part(job.part, [job.group])]
        prompts, firsts, seconds, _ = zip(*(texts[row] for row in job.rows), strict=True)
        if holds_thumbs(job.part.parent):
            differences = self._encoder.responses(prompts, firsts)
        else:
            differences = np.subtract(*np.split(self._encoder.responses(prompts * 2, firsts + seconds), 2))
            differences[np.linalg.norm(differences, axis=1) < _ROUNDING] = 0
        topics = self._encoder.prompts(prompts) if self.with_prompts else np.empty((len(prompts), 0))
        rows: NDArray[Any] = np.empty(len(prompts), row_type(differences.shape[1], topics.shape[1]))
        rows["difference"], rows["prompt"] = differences, topics
        save_array(job.target, rows)
        return len(rows)


def write_features(
    models: Describers,
    pairs: Path,
    rows: NDArray[np.int64],
    affordable: float,
    file: IO[bytes],
    repeats: NDArray[np.int64] | None = None,
) -> Basis:
    """Find the basis for some `rows` of public pairs, and write their features. `repeats` counts each row's votes."""
    embedder = Embedder(models, models.default_features(), with_prompts=True, public=True)
    with scratch() as folder:
        embedded = partial(map, load_array, embedder.embed_rows(pairs, rows, folder))
        votes = np.ones_like(rows) if repeats is None else repeats
        basis = Basis.of(embedded, votes, affordable, embedder.features.plain_count, is_thumbs=holds_thumbs(pairs))
        basis.write_features(embedded, file)
    return basis


def _jobs(pairs: Path, rows: NDArray[np.int64], folder: Path) -> Iterator[_Job]:
    before = 0
    for part in part_files(pairs):
        groups = metadata(part)
        for group in range(groups.num_row_groups):
            size = groups.row_group(group).num_rows
            own = rows[slice(*np.searchsorted(rows, [before, before + size]))]
            for start in range(0, len(own), _PAIRS_A_JOB):
                target = folder / f"embedded-{own[start]}.npy"
                yield _Job(part, group, own[start : start + _PAIRS_A_JOB] - before, target)
            before += size
