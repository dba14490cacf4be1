"""`privray audit instances`: how much less than the worst case particular records leak under DP-SGD."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.artifacts.releases import find_release
from privray.auditing.attacks import composed, log_moment, weighted_moments
from privray.auditing.canaries import sample_rows, write_rows
from privray.data.cells import label
from privray.evaluation.samples import Sample
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.privacy.coins import Coins
from privray.privacy.estimates import middle_range, resampled
from privray.privacy.receipt import Receipt, read_receipt
from privray.reports.pages import save_findings
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import remove_folder
from privray.runtime.process import CPU_ALLOCATOR
from privray.runtime.tasks import in_order
from privray.training.launch import train_here
from privray.workflows.align.options import AlignOptions
from privray.workflows.audit import trials
from privray.workflows.audit.options import InstanceAuditOptions
from privray.workflows.inputs import PrivateData, require_pairs
from privray.workflows.measuring.samples import read_sample
from privray.workflows.model_config import slots_for


def run(options: InstanceAuditOptions) -> dict[str, Any]:
    if release := find_release(options.data):
        raise InputError(f"this audit needs private data, but {release.folder} is a release or a run")
    private = PrivateData.open(options.data, options)
    require_pairs(private, "`privray audit instances`")
    with scratch() as temporary:
        # Ties fall once, so that a record is the same in every run.
        whole = read_sample(private, temporary / "data", Coins())
        followed, file = _choose(whole, options), write_rows(temporary / "data.jsonl", sample_rows(whole))
        training = AlignOptions.parse(**trials.training_values(options), **trials.AS_WRITTEN, data=file, out="-")
        calls = [
            partial(_watch, training, followed.rows, number < options.runs, temporary / f"run-{number}")
            for number in range(2 * options.runs)
        ]
        slots = slots_for(training, len(calls), options.parallel)
        say(f"Following {len(followed)} records through {len(calls)} runs. Nothing is charged, or kept.")
        norms, receipts = zip(*in_order(calls, slots, CPU_ALLOCATOR), strict=True)
        names = followed.column("row_id") if options.id_column else [f"pick {n + 1}" for n in range(len(followed))]
        prompts = {name: text.prompt[-1][1].strip()[:200] for name, text in zip(names, followed, strict=True)}
    by_direction = np.reshape(norms, (2, options.runs, *norms[0].shape))
    found = {"runs": options.runs, **_divergences(by_direction, receipts[0], options.alpha, names)}
    return save_findings("audit instances", found, page_only={"prompts": prompts}, data=private.locations)


def _choose(whole: Sample, options: InstanceAuditOptions) -> Sample:
    if not options.ids:
        return whole.at_most(options.points)
    ids, wanted = np.array(whole.column("row_id")), [label(name) for name in options.ids]
    for place, name in enumerate(wanted, start=1):
        if (count := int((ids == name).sum())) != 1:
            raise InputError(f"--ids: number {place} names {count} usable rows, and should name one")
    return whole.where(np.isin(ids, wanted))


def _watch(options: AlignOptions, rows: NDArray[np.int64], included: bool, folder: Path) -> tuple[Any, Receipt]:
    """Give the norms as [records, steps]."""
    from privray.auditing.watching import WatchedRun

    norms: list[NDArray[np.float64]] = []
    remove_folder(folder)
    trainer = partial(train_here, kind=partial(WatchedRun, rows, included, norms))
    trials.train(options.model_copy(update={"out": str(folder / "out")}), folder, trainer=trainer)
    receipt = read_receipt(folder / "out")
    remove_folder(folder)
    return np.transpose(norms), receipt


def _divergences(norms: NDArray[np.float64], receipt: Receipt, alpha: float, names: list[str]) -> dict[str, Any]:
    """`norms` is [directions, runs, records, steps]."""
    plan = receipt.plan(DpSgdPlan)
    noise, rate, steps, clip = plan.noise_multiplier, plan.sampling_rate, plan.steps, plan.clip_norm
    multipliers = noise * clip / norms.clip(clip * 1e-9, clip)
    worst = float(log_moment(alpha, rate, np.array(noise))) / (alpha - 1)
    exponents, weights = weighted_moments(alpha, rate, multipliers)

    def total(runs: Any) -> NDArray[np.float64]:
        # Hölder's inequality has slack, and the worst case holds for every record anyway.
        return np.minimum(composed(alpha, exponents[:, runs], weights), steps * worst)

    totals, draws = total(slice(None)), resampled(total, norms.shape[1])
    by_step = log_moment(alpha, rate, multipliers).mean(axis=1).max(axis=0) / (alpha - 1)
    records = [
        {
            "record": name,
            "divergence": float(totals[n]),
            "divergence_interval": middle_range(draws[:, n]) if norms.shape[1] > 1 else None,
            "share_of_worst_case": float(totals[n] / (steps * worst)),
            "median_norm": float(np.median(norms[:, :, n])),
            "clipped_share": float(np.mean(norms[:, :, n] >= clip)),
            "by_step": by_step[n].tolist(),
        }
        for n, name in enumerate(names)
    ]
    return {
        **receipt.model_dump(mode="json", include={"mechanism", "unit", "epsilon", "delta"}),
        **{name: getattr(plan, name) for name in ("noise_multiplier", "sampling_rate", "steps", "clip_norm")},
        "alpha": alpha,
        "worst_case": steps * worst,
        "worst_case_by_step": worst,
        "records": sorted(records, key=lambda record: -record["divergence"]),
    }
