"""Tokenize the rows of a `pairs/` folder that will be used."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from privray.data.pair_files import count_rows, part_files, read_part
from privray.models.source import ModelSource
from privray.models.token_store import write_tokens
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.runtime.console import tell_owner
from privray.runtime.shards import map_shards

# Fewer than these are tokenised before Ray's workers could import a tokenizer.
DIRECT_PAIRS = 20_000


@dataclass(frozen=True)
class _Job:
    part: Path
    rows: NDArray[np.int64]
    target: Path


def tokenize(
    pairs: Path,
    sets: dict[str, NDArray[np.int64]],
    model: ModelSource,
    max_length: int,
    folder: Path,
    tell: Callable[[str], None] = tell_owner,
) -> dict[str, tuple[Path, ...]]:
    """Token files for each named set of rows, in the order that they have in `pairs`. `tell` is given counts."""
    jobs: dict[str, list[_Job]] = {name: [] for name in sets}
    before = 0
    for part in part_files(pairs):
        size = count_rows(part)
        for name, rows in sets.items():
            inside = rows[(before <= rows) & (rows < before + size)] - before
            if len(inside):
                jobs[name].append(_Job(part, inside, folder / f"{name}-{part.stem}.arrow"))
        before += size
    every = [job for listed in jobs.values() for job in listed]
    total = sum(len(job.rows) for job in every)
    on_ray = total > DIRECT_PAIRS and len(every) > len(sets)
    counts = list(map_shards(partial(_tokenize, model, max_length), every, on_ray=on_ray))
    truncated, with_control_text = np.sum(counts, axis=0)
    if truncated:
        tell(f"{truncated:,} of {total:,} rows were cut to --max-length {max_length}.")
    if with_control_text:
        tell(
            f"WARNING: {with_control_text:,} pairs spell out one of the model's control tokens; "
            "it is read as plain text."
        )
    return {name: tuple(job.target for job in listed) for name, listed in jobs.items()}


def _tokenize(model: ModelSource, max_length: int, job: _Job) -> tuple[int, int]:
    encoder, wanted = PairEncoder(load_tokenizer(model), max_length), set(job.rows.tolist())
    rows = (row for number, row in enumerate(read_part(job.part)) if number in wanted)
    write_tokens(job.target, ((encoder.encode(comparison), won) for comparison, won in rows))
    return encoder.truncated, encoder.with_control_text
