"""Embed private pairs into the owner's scratch folder. The votes are not looked at."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from privray.data.pair_files import PAIRS, metadata, part_files, read_part, write_pairs
from privray.data.selection import PrivatePairs
from privray.models.source import ModelSource
from privray.reward.encoder import Encoder
from privray.reward.linear import Features, row_type
from privray.runtime.arrays import save_array
from privray.runtime.capacity import find_capacity
from privray.runtime.cluster import has_callers_cluster
from privray.runtime.placement import Pool
from privray.runtime.shards import map_shards

# Two texts with the same tokens differ by rounding alone, which depends on the other texts in their
# batches. Scaled to unit length, such a difference would let one record steer another's.
_ROUNDING = 1e-3
# So many are embedded in this process before Ray could start.
_FEW_PAIRS = 4096


@dataclass
class _Embedder:
    source: ModelSource
    features: Features
    with_prompts: bool
    on_gpus: bool

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.source, self.features, may_use_gpu=self.on_gpus)

    def __call__(self, job: tuple[Path, int]) -> Path:
        part, group = job
        prompts, firsts, seconds, _ = zip(*(text for text, _ in read_part(part, [group])), strict=True)
        first, second = np.split(self._encoder.responses(prompts * 2, firsts + seconds), 2)
        differences = first - second
        differences[np.linalg.norm(differences, axis=1) < _ROUNDING] = 0
        topics = self._encoder.prompts(prompts) if self.with_prompts else np.empty((len(prompts), 0))
        rows = np.empty(len(prompts), row_type(differences.shape[1], topics.shape[1]))
        rows["difference"], rows["prompt"] = differences, topics
        save_array(target := part.with_suffix(f".{group}.npy"), rows)
        return target


def embed_pairs(
    pairs: PrivatePairs, encoder: ModelSource, features: Features, folder: Path, *, with_prompts: bool
) -> tuple[list[Path], NDArray[np.int64]]:
    """Files of a `row_type`, whose differences are first less second, and each row's position in the snapshot."""
    on_gpus = (len(pairs) > _FEW_PAIRS or has_callers_cluster()) and find_capacity().total("GPU") > 0
    positions = write_pairs(pairs, np.zeros(len(pairs.kept), np.bool_), folder / PAIRS, None)
    jobs = [(part, n) for part in part_files(folder / PAIRS) for n in range(metadata(part).num_row_groups)]
    # One row group is done here before an actor could start. But a GPU goes only to actors, which give it back.
    embedder, pool = _Embedder(encoder, features, with_prompts, on_gpus), Pool(1, len(jobs), 1, int(on_gpus))
    return list(map_shards(embedder, jobs, on_ray=on_gpus or len(jobs) > 1, pool=pool)), positions
