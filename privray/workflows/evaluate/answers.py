"""What the runs of `privray evaluate` write: win rates under a judge, and answers to show beside the figures."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.publishing import private_questions
from privray.artifacts.rewards import open_rewards
from privray.data.identity import question_keys
from privray.data.pairs import Comparison
from privray.evaluation import utility
from privray.evaluation.comparison import Measured
from privray.evaluation.judges import Judge, RewardJudge
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import BestOf, answer_with
from privray.evaluation.word_judge import FEWEST_VOTES, fit_word_judge
from privray.models.source import find_model
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.locations import make_folder
from privray.workflows.evaluate.runs import Run
from privray.workflows.measuring.judging import dependence, find_judge, sampling_of, write_opponent
from privray.workflows.measuring.options import NO_JUDGE, EvaluateOptions
from privray.workflows.public_prompts import read_public, require_public

_TOKENS, _SHARED_PROMPTS = 64, 12


def contests(
    runs: list[Run], options: EvaluateOptions, whole: Sample, folder: Path, *, is_true: bool
) -> list[Measured]:
    """Measure each run's win rate. All meet one opponent, so that their rates compare."""
    policies = [run for run in runs if not run.rewards]
    if options.judge == NO_JUDGE or not (policies or options.judge or options.best_of):
        return []
    if not policies:
        raise InputError("a win rate needs a RUN that writes answers, and a reward model writes none")
    if not (found := _judge(options, whole, is_true=is_true)):
        return []
    (judge, judge_name), entrants = found, list(_entrants(policies, options))
    sampling, against, first = sampling_of(options), options.against, policies[0].subject
    sample, theirs = whole.one_for_each_prompt().at_most(options.judged_prompts), folder / "theirs.json"
    if against in getattr(first, "models", ()):
        first.answer(sample, sampling, theirs, against)
    else:
        opponent = None if against == "chosen" else find_model(against) if against else first.reference
        against = write_opponent(opponent, sample, sampling, theirs)
    rows = []
    for label, subject, receipts in entrants:
        say(f"Judging {len(sample):,} answers of {label}.")
        figures, wins = utility.contest(subject, judge, sample, sampling, folder / "ours.json", theirs)
        about = {"judge": judge_name, "against": against, "no_evidence_because": dependence(options, receipts)}
        rows.append(Measured(label, about | figures, {"win_rate": wins}))
    if not options.against and len({run.base_label for run in policies}) == 1:
        utility.add_win_rates_at_equal_kl([row.figures for row in rows])
    return rows


def _judge(options: EvaluateOptions, whole: Sample, *, is_true: bool) -> tuple[Judge, str] | None:
    if options.judge:
        return find_judge(options), options.judge
    if scorer := fit_word_judge(whole) if is_true else None:
        name = f"a fit to the held-out votes' words, which agrees with {scorer.agreement:.0%} of them"
        return RewardJudge(partial(_itself, scorer)), name
    why = f"a judge is fitted only to {FEWEST_VOTES} true votes or more, and only if their words explain them"
    if options.given("against", "best_of", "judged_prompts"):
        raise InputError(f"a win rate needs --judge here, since {why}")
    say(f"There is no win rate, since {why}. Give --judge for one.")
    return None


def _itself(scorer: Any) -> Any:
    return scorer


def _entrants(policies: list[Run], options: EvaluateOptions) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yield each one's label, what writes its answers, and the receipts of all that shaped them."""
    yield from ((run.label, run.subject, [run.receipt]) for run in policies)
    if options.best_of and options.reward:
        paid = open_rewards(options.reward, None)
        writers = {run.label: (run.subject, [run.receipt]) for run in policies}
        writers |= {run.base_label: (run.subject.untrained, []) for run in policies}
        for label, (subject, receipts) in writers.items():
            best = BestOf(subject, options.best_of, paid.scorer())
            yield f"{label}, best of {options.best_of}", best, [*receipts, paid.receipt]


def policies_of(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.folder and not run.rewards]


def public_prompts(runs: list[Run], options: EvaluateOptions, whole: Sample, folder: Path) -> list[Comparison]:
    """Read `--prompts`. They may be neither held-out prompts nor those that a run keeps secret."""
    if not options.prompts:
        return []
    if not policies_of(runs):
        raise InputError("--prompts needs a RUN that is the folder of a model that writes answers")
    make_folder(folder)
    prompts = read_public(options.prompts, _SHARED_PROMPTS, folder)
    secret = [private_questions(entry.charge_id) for run in runs for entry in run.receipt.lineage()]
    held_out = question_keys(said for text in whole for role, said in text.prompt if role == "user")["key"]
    require_public(prompts, np.unique(np.concatenate([held_out, *secret])), is_allowed=options.allow_shared_prompts)
    return [Comparison(prompt, "", "", False) for prompt in prompts.stretch(0, len(prompts))]


def example_answers(runs: list[Run], options: EvaluateOptions, asked: list[Comparison], folder: Path) -> list[Any]:
    if not ((policies := policies_of(runs)) and asked):
        return []
    writers = {run.base_label: run.subject.base_as_prompted for run in policies}
    writers |= {run.label: run.subject.policy for run in policies}
    room, file = min(_TOKENS, *(run.subject.max_length // 2 for run in policies)), folder / "samples.json"
    sampling, written = sampling_of(options)._replace(max_new_tokens=options.max_new_tokens or room), {}
    for label, source in writers.items():
        answer_with(source, None, asked, sampling, file)
        written[label] = json.loads(file.read_bytes())
    return [
        {"prompt": text.prompt[-1][1], "answers": {label: own[number] for label, own in written.items()}}
        for number, text in enumerate(asked)
    ]
