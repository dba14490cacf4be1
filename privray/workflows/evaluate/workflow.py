"""`privray evaluate`: how often models side with held-out votes, how far they have moved, and whether they win."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.releases import PredictedRelease, SyntheticSet, find_release
from privray.data.pair_files import PAIRS
from privray.evaluation import comparison, utility
from privray.evaluation.comparison import Measured
from privray.evaluation.samples import Sample, all_of
from privray.evaluation.subjects import Trained, answer_with, rewards_of
from privray.models.source import find_model
from privray.privacy.estimates import agreement
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.workflows.evaluate.runs import Run, open_runs, require_runs
from privray.workflows.inputs import PrivateData, require_pairs
from privray.workflows.measuring.findings import save_findings
from privray.workflows.measuring.judging import find_judge, sampling_of, write_opponent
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
        contests = _contests(runs, options, whole, temporary) if options.judge else {}
        rows = list(map(partial(_measure, options, whole, sample, flip_probability), runs))
        baseline = comparison.longer_wins(sample, flip_probability)
        samples = _example_answers(runs, options, whole, temporary)
    for row in (row for row in rows if row.label in contests):
        row.figures |= contests[row.label].figures
        row.outcomes["win_rate"] = contests[row.label].wins
    result = {
        **{name: value for name, value in rows[0].figures.items() if not name.startswith(("perplexity", "likelihood"))},
        "votes": ("synthetic" if isinstance(release, SyntheticSet | PredictedRelease) else "released")
        if release
        else "true",
    }
    for row, one in zip(rows, runs, strict=True):
        row.figures |= one.description
    result |= comparison.side_by_side(rows, baseline)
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


def _shared(run: Run, whole: Sample) -> int | None:
    """A run on true votes keeps no pairs to compare with."""
    pairs: Path | None = run.folder and run.folder / PAIRS
    if not (pairs and pairs.is_dir()):
        return None
    if shared := int(np.isin(whole.keys(), all_of(pairs).keys()).sum()):
        warn(f"{shared:,} of these pairs are in the run's own data, so the figures may flatter {run.label}.")
    return shared


_SAMPLE_TOKENS = 64


def _contests(runs: list[Run], options: EvaluateOptions, whole: Sample, folder: Path) -> dict[str, utility.Contest]:
    """Measure each run's win rate, by its label. All meet one opponent, so that their rates compare."""
    if not (policies := [run for run in runs if not run.rewards]):
        raise InputError("--judge needs a RUN that writes answers, and a reward model writes none")
    judge, sampling, against, first = find_judge(options), sampling_of(options), options.against, policies[0].subject
    sample, theirs = whole.one_for_each_prompt().at_most(options.judged_prompts), folder / "theirs.json"
    if against in getattr(first, "models", ()):
        first.answer(sample, sampling, theirs, against)
    else:
        opponent = None if against == "chosen" else find_model(against) if against else first.reference
        against = write_opponent(opponent, sample, sampling, theirs)
    found = {}
    for run in policies:
        figures, wins = utility.contest(run.subject, judge, sample, sampling, folder / "ours.json", theirs)
        found[run.label] = utility.Contest({"judge": options.judge, "against": against, **figures}, wins)
    return found


def _example_answers(runs: list[Run], options: EvaluateOptions, whole: Sample, folder: Path) -> list[dict[str, Any]]:
    """The prompts are private, and an answer may repeat one, so these go to the owner's page and nowhere else."""
    policies = [run for run in runs if run.folder and not run.rewards]
    if not (policies and options.samples):
        return []
    sample, file = whole.one_for_each_prompt().at_most(options.samples), folder / "samples.json"
    writers = {run.label: run.subject.policy for run in policies}
    writers |= {run.base_label: run.subject.base_as_prompted for run in policies}
    room = min(_SAMPLE_TOKENS, *(run.subject.max_length // 2 for run in policies))
    sampling, written = sampling_of(options)._replace(max_new_tokens=options.max_new_tokens or room), {}
    for label, source in writers.items():
        answer_with(source, None, sample, sampling, file)
        written[label] = json.loads(file.read_bytes())
    return [
        {"prompt": text.prompt[-1][1], "answers": {label: own[number] for label, own in written.items()}}
        for number, text in enumerate(sample)
    ]
