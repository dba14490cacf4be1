"""Batch size, epochs and steps, as `align` fixes them and `plan` foresees them."""

from itertools import groupby
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from privray.data.pair_files import count_rows, part_files
from privray.mechanisms import dp_sgd
from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.votes import VotePlan
from privray.runtime.console import warn
from privray.training.sampling import steps_per_epoch
from privray.workflows.options import AlignOptions, ScheduleOptions

Scheduled = TypeVar("Scheduled", bound=ScheduleOptions)


def with_schedule(options: Scheduled, rows: int) -> Scheduled:
    """Under DP-SGD, `rows` is the public count of records or annotators."""
    if options.method == dp_sgd.MECHANISM:
        batch_size, epochs = min(rows, options.batch_size or dp_sgd.default_batch_size(rows)), dp_sgd.DEFAULT_EPOCHS
    else:
        batch_size, epochs = options.batch_size or min(64, max(4, rows // 64)), 1
    return options.model_copy(
        update={"batch_size": batch_size, "epochs": options.epochs or (None if options.max_steps else epochs)}
    )


def steps_per_stage(options: ScheduleOptions, rows: int) -> int:
    assert options.batch_size
    epochs = options.epochs or 0
    if options.method == dp_sgd.MECHANISM:
        # Poisson batches have no last, short one.
        by_epochs = steps_per_epoch(epochs * rows, options.batch_size)
    else:
        by_epochs = epochs * steps_per_epoch(rows, options.batch_size)
    return min(limit for limit in (by_epochs, options.max_steps) if limit)


def split_rows(options: AlignOptions, pairs: Path) -> dict[str, NDArray[np.int64]]:
    """The rows of `pairs` that a run may train on, and those that it holds out. `options` has its defaults."""
    from privray.training.preparation import hold_out_from

    assert options.batch_size
    # In a mixture, each release's files start with its number, and each holds out its share.
    groups = [list(own) for _, own in groupby(part_files(pairs), lambda part: part.name.partition("part-")[0])]
    sizes, wanted = [sum(map(count_rows, parts)) for parts in groups], options.validation_pairs or 0
    cuts = [hold_out_from(parts, wanted * size // sum(sizes)) for parts, size in zip(groups, sizes, strict=True)]
    is_held = np.concatenate([np.arange(size) >= cut for size, cut in zip(sizes, cuts, strict=True)])
    used = np.flatnonzero(~is_held)
    if options.method != dp_sgd.MECHANISM:
        order = np.random.default_rng(options.seed).permutation(len(used))
        used = used[order[: steps_per_stage(options, len(used)) * options.batch_size]]
    return {"train": used, "validation": np.flatnonzero(is_held)}


def dp_sgd_plan(
    options: ScheduleOptions, epsilon: float, records: int, by_annotator: bool, clip_norm: float | None = None
) -> dp_sgd.DpSgdPlan:
    """With `--sft`, one noise multiplier covers both stages."""
    assert options.batch_size
    warn_of_large_delta(options.delta, records)
    return dp_sgd.DpSgdPlan.calibrated(
        epsilon,
        options.delta,
        records=records,
        batch_size=options.batch_size,
        steps=steps_per_stage(options, records) * (2 if options.sft else 1),
        clip_norm=clip_norm or dp_sgd.DEFAULT_CLIP_NORM,
        by_annotator=by_annotator,
    )


def warn_of_large_delta(delta: float | None, records: int) -> None:
    if delta and delta * records >= 1:
        warn(f"--delta {delta:g} is at least 1/{records:,}, which would allow publishing a whole record outright.")


def coefficient_plan(options: ScheduleOptions, votes: VotePlan, pairs: int) -> CoefficientPlan:
    assert options.batch_size
    steps = steps_per_stage(options, pairs)
    return CoefficientPlan(options.method, votes, -(-steps // steps_per_epoch(pairs, options.batch_size)), steps)
