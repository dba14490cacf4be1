"""`privray evaluate`: how often models side with held-out votes, how far they have moved, and whether they win."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.releases import PredictedRelease, SyntheticSet, find_release
from privray.data.pair_files import PAIRS
from privray.evaluation import comparison, utility
from privray.evaluation.comparison import Measured
from privray.evaluation.samples import Sample, all_of
from privray.evaluation.subjects import Trained, rewards_of
from privray.ledger.opening import open_ledger
from privray.privacy.estimates import agreement
from privray.reports.pages import save_findings
from privray.reports.sign_off import before_and_after
from privray.runtime.console import warn
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.home import new_owner_file, scratch
from privray.runtime.storage import write_atomically
from privray.workflows.evaluate.answers import contests, example_answers, policies_of, public_prompts
from privray.workflows.evaluate.runs import Run, open_runs, require_runs
from privray.workflows.inputs import PrivateData, require_pairs
from privray.workflows.measuring.options import EvaluateOptions


def run(options: EvaluateOptions) -> dict[str, Any]:
    require_runs(options)
    release = find_release(options.data)
    # The groups travel with the rows as their ids do.
    reading = options.model_copy(update={"id_column": options.group_column or options.id_column})
    data = PrivateData.open([str(release.pairs)] if release else options.data, reading)
    if options.group_column or options.against == "chosen":
        require_pairs(data, "--group-column" if options.group_column else "--against chosen")
    flip_probability = release.flip_probability if release else 0.0
    with scratch() as temporary:
        snapshot = data.snapshot(temporary)
        if options.group_column:
            # Rows that share a group are no copies of each other.
            snapshot.keys["id"] = 0
        whole = Sample.write(data.select(snapshot, drop_ties=True), temporary)
        sample, runs = whole.at_most(options.max_pairs), open_runs(options)
        public = public_prompts(runs, options, whole, temporary / "prompts")
        is_true = data.has_votes and not release
        judged = {row.label: row for row in contests(runs, options, whole, temporary, is_true=is_true)}
        if data.has_votes:
            rows = list(map(partial(_measure, options, whole, sample, flip_probability), runs))
            baseline = comparison.longer_wins(sample, flip_probability)
        else:
            rows, baseline = [_measure_loss(sample, run) for run in runs], None
        # The held-out prompts are private, and an answer may repeat one, so these go to the owner's page alone.
        samples = example_answers(runs, options, list(whole.one_for_each_prompt().at_most(options.samples)), temporary)
        shown = example_answers(runs, options, public, temporary)
    for row in (row for row in rows if row.label in judged):
        row.figures |= judged[row.label].figures
        row.outcomes |= judged.pop(row.label).outcomes
    result = {name: own for name, own in rows[0].figures.items() if not name.startswith(("perplexity", "likelihood"))}
    if release:
        result["votes"] = "synthetic" if isinstance(release, SyntheticSet | PredictedRelease) else "released"
    else:
        result["votes"] = "true" if data.has_votes else "none"
    for row, one in zip(rows, runs, strict=True):
        row.figures |= one.description
    for row in judged.values():
        row.figures["role"] = "best-of"
    result |= comparison.side_by_side([*rows, *judged.values()], baseline)
    result["conclusion"] = comparison.conclude(result["compared"], result["differences"], result["votes"])
    if shown:
        result["shareable_page"] = _share(runs, shown)
    return save_findings("evaluate", result, page_only={"samples": samples}, data=data.locations)


def _measure(options: EvaluateOptions, whole: Sample, sample: Sample, flip_probability: float, run: Run) -> Measured:
    row, model = Measured(run.label, {"run": run.name}), run.subject
    if run.rewards:
        rewards, drift = rewards_of(run.rewards.scorer(), sample, run.rewards.model), {}
    else:
        scores = model.scores(sample)
        rewards, drift = scores.rewards, utility.drift(scores)
    if sample.is_thumbs:
        row.figures["thumbs"] = len(sample)
    else:
        row.figures |= agreement(margins := rewards[:, 0] - rewards[:, 1], flip_probability)
        if options.group_column:
            row.figures |= utility.by_group(margins, sample.column("row_id"), flip_probability)
    row.add_agreement("reward", rewards, sample, flip_probability)
    row.figures |= {"pairs_in_training_data": _shared(run, whole)} | drift
    # A server gives no counts of tokens, and need not hold the base.
    if isinstance(model, Trained):
        base, tokens = model.log_probs(model.base, sample)
        row.base = Measured(run.base_label, {"role": "base", "model": model.base.name})
        row.base.add_likelihood(base, tokens, sample, flip_probability)
        if not run.rewards:
            row.add_likelihood(scores.policy, tokens, sample, flip_probability)
            row.figures |= comparison.perplexity_ratio(scores.policy, base, tokens)
    return row


def _measure_loss(sample: Sample, run: Run) -> Measured:
    if run.rewards or not isinstance(model := run.subject, Trained):
        raise InputError(f"conversations measure the folder of a model that writes, and {run.label} is none")
    (own, tokens), (base, _) = (model.log_probs(source, sample) for source in (model.policy, model.base))
    row = Measured(run.label, {"run": run.name, "conversations": len(sample), "pairs_in_training_data": None})
    row.figures |= comparison.per_token("loss", -own, tokens) | comparison.per_token("loss_change", base - own, tokens)
    row.base = Measured(run.base_label, {"role": "base", "model": model.base.name})
    row.base.figures |= comparison.per_token("loss", -base, tokens)
    return row


def _shared(run: Run, whole: Sample) -> int | None:
    """A run on true votes keeps no pairs to compare with."""
    pairs: Path | None = run.folder and run.folder / PAIRS
    if not (pairs and pairs.is_dir()):
        return None
    if shared := int(np.isin(whole.keys(), all_of(pairs).keys()).sum()):
        warn(f"{shared:,} of these pairs are in the run's own data, so the figures may flatter {run.label}.")
    return shared


def _share(runs: list[Run], answers: list[Any]) -> str:
    try:
        ledger = open_ledger(None, create=False)
    except PrivRayError:
        ledger = None
    page = new_owner_file("evaluations", "-to-share.html")
    write_atomically(page, before_and_after({run.label: run.receipt for run in policies_of(runs)}, answers, ledger))
    return str(page)
