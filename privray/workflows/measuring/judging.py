"""Set up a win rate: its judge, its sampling and its opponent."""

import json
from functools import partial
from pathlib import Path

from privray.artifacts.lineage import inherited_receipts
from privray.artifacts.releases import find_release
from privray.artifacts.rewards import LinearRewards, RewardRun
from privray.evaluation.judges import Judge, RewardJudge, ServerJudge
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import answer_with
from privray.generation.protocols import ResponseSettings
from privray.models.source import ModelSource, find_model
from privray.privacy.receipt import Receipt
from privray.reward.linear import REWARDS
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.locations import is_url
from privray.workflows.measuring.options import JudgingOptions


def find_judge(options: JudgingOptions) -> Judge:
    assert options.judge
    if is_url(options.judge):
        server = ServerJudge.check(options.judge, options.judge_model)
        warn("the held-out prompts will be sent to --judge.")
        return server
    if options.judge_model:
        raise InputError("--judge-model is only for a --judge that is a URL")
    if run := RewardRun.find(options.judge):
        return RewardJudge(run.scorer(), run.model)
    if release := find_release([options.judge], REWARDS):
        return RewardJudge(LinearRewards.of(release, None).scorer())
    source = find_model(options.judge)

    from privray.models.classifier import Classifier, require_reward_model

    require_reward_model(source)
    return RewardJudge(partial(Classifier, source), source)


def dependence(options: JudgingOptions, receipts: list[Receipt]) -> str | None:
    """Say why the judge would favour a model with these receipts, whatever it wrote. None if it would not."""
    if not options.judge or is_url(options.judge):
        return None
    lineage = [entry for receipt in receipts for entry in receipt.lineage()]
    release = None if RewardRun.find(options.judge) else find_release([options.judge], REWARDS)
    model = None if release else find_model(options.judge)
    own = [release.receipt] if release else inherited_receipts(model) if model else []
    if {entry.account for one in own for entry in one.lineage()} & {entry.account for entry in lineage}:
        return "the judge was made from the same data as the model, so they share their mistakes"
    if model and any(entry.facts.prior and entry.facts.prior.revision == model.revision for entry in lineage):
        return "the judge is the prior of the reward that the model learnt from"
    return None


def sampling_of(options: JudgingOptions) -> ResponseSettings:
    return ResponseSettings(1, options.max_new_tokens or 0, 1 if options.temperature is None else options.temperature)


def write_opponent(against: ModelSource | None, sample: Sample, sampling: ResponseSettings, file: Path) -> str:
    """A model's answers, or else the data's own winners. Gives the opponent's name."""
    if against is None:
        file.write_text(json.dumps(sample.side(winners=True)))
        return "the chosen responses"
    answer_with(against, None, sample, sampling, file)
    return against.name
