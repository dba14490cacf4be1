"""Which rows of its pairs a run trains on, and which it holds out."""

from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from privray.data.identity import folded, letters
from privray.data.pair_files import count_rows, first_questions, part_files, read_part
from privray.workflows.align.options import AlignOptions

Rows = NDArray[np.int64]

# Where rows can be spared, so many prompts are held out even if fewer would fill the validation set.
_PROMPTS_WANTED = 10


@dataclass(frozen=True)
class Split:
    """`available` counts the rows that `train` was drawn from. `prompts` numbers each `validation` row's prompt."""

    train: Rows
    available: int
    validation: Rows
    prompts: NDArray[np.int64] | None


def split_rows(options: AlignOptions, pairs: Path, *, first_formats: bool = False) -> Split:
    """Hold out whole prompts, chosen by their text alone. `options` has its defaults.

    A run that began in the `first_formats` goes on with the rows that it had, whatever prompts those share.
    """
    assert options.batch_size
    parts, wanted, prompts = part_files(pairs), options.validation_pairs or 0, None
    if first_formats or not wanted:
        validation = np.flatnonzero(is_held := _last_rows(parts, wanted))
    else:
        # A conversation's later turns repeat its first question, so they count as that prompt.
        keys = np.array([crc32(letters(folded(asked))) for part in parts for asked in first_questions(part)])
        if (is_held := _whole_prompts(keys, wanted)).any():
            held = np.flatnonzero(is_held)
            validation = held[np.linspace(0, len(held), min(wanted, len(held)), endpoint=False, dtype=np.int64)]
            prompts = np.unique(keys[validation], return_inverse=True)[1]
        else:
            # No prompt can be spared. These rows still show damage, but count as one prompt, which proves nothing.
            validation = np.flatnonzero(is_held := _last_rows(parts, wanted))
            prompts = np.zeros(len(validation), np.int64)

    train = available = np.flatnonzero(~is_held)
    # Poisson batches may take any row.
    if not options.protects_text:
        order = np.random.default_rng(options.seed).permutation(len(available))
        steps = options.privacy_method.rules.steps_per_stage(options.schedule, len(available))
        train = available[order[: steps * options.batch_size]]
    return Split(train, len(available), validation, prompts)


def _whole_prompts(keys: NDArray[np.int64], wanted: int) -> NDArray[np.bool_]:
    prompts, sizes = np.unique(keys, return_counts=True)
    spare = len(keys) // 10
    most = min(max(2 * wanted, spare), len(keys) - 1)
    chosen, total = list[int](), 0
    for place in np.random.default_rng(0).permutation(len(prompts)).tolist():
        if total >= wanted and (len(chosen) >= _PROMPTS_WANTED or total >= spare):
            break
        if total + sizes[place] <= (most if total < wanted else spare):
            chosen.append(place)
            total += int(sizes[place])
    return np.isin(keys, prompts[chosen])


def _last_rows(parts: list[Path], wanted: int) -> NDArray[np.bool_]:
    """Rows are in the order of their text's hash, so the last ones are a random sample that no vote chose."""
    # In a mixture, each release's files start with its number, and each holds out its share.
    groups = [list(own) for _, own in groupby(parts, lambda part: part.name.partition("part-")[0])]
    sizes = [sum(map(count_rows, own)) for own in groups]
    cuts = [_start_of_tail(own, wanted * size // sum(sizes)) for own, size in zip(groups, sizes, strict=True)]
    return np.concatenate([np.arange(size) >= cut for size, cut in zip(sizes, cuts, strict=True)])


def _start_of_tail(parts: list[Path], wanted: int) -> int:
    """The tail grows to take in all the repeats of its first text."""
    sizes = [count_rows(part) for part in parts]
    cut, before = sum(sizes) - wanted, 0
    for part, size in zip(parts, sizes, strict=True):
        if cut < before + size:
            texts = [comparison for comparison, _ in islice(read_part(part), cut - before + 1)]
            return before + texts.index(texts[-1]) or sum(sizes)
        before += size
    return cut
