"""What the measuring commands share: reading pairs to measure on, finding a judge, and saving the findings."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from privray.evaluation.judges import Judge, RewardJudge, ServerJudge, SyntheticJudge
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import answer_with
from privray.models.rewards import REWARDS, Rewards
from privray.models.source import ModelSource, find_model
from privray.privacy.coins import Coins
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder
from privray.runtime.locations import is_url, make_folder
from privray.runtime.storage import write_atomically
from privray.synthesis.generators import Sampling
from privray.workflows.evidence_options import JudgingOptions
from privray.workflows.inputs import PrivateData, find_release
from privray.workflows.options import ReadingOptions


def read_sample(data: PrivateData, folder: Path, tie_coins: Coins | None = None, *, drop_ties: bool = False) -> Sample:
    make_folder(folder)
    return Sample.write(data.read(folder, drop_ties=drop_ties), folder, tie_coins)


def read_held_out(locations: list[str], like: ReadingOptions, folder: Path) -> Sample:
    """True votes, in the columns of the data that they were held out from."""
    if release := find_release(locations):
        raise InputError(f"--held-out needs true votes, but {release.folder} is a release")
    options = ReadingOptions.parse(columns=like.columns, vote_values=like.vote_values)
    return read_sample(PrivateData.open(locations, options), folder, drop_ties=True)


def find_judge(options: JudgingOptions) -> Judge:
    assert options.judge
    if is_url(options.judge):
        (server := ServerJudge(options.judge, options.judge_model)).connect()
        warn("the held-out prompts will be sent to --judge.")
        return server
    if options.judge_model:
        raise InputError("--judge-model is only for a --judge that is a URL")
    if release := find_release([options.judge], REWARDS):
        return SyntheticJudge(Rewards.load(release.folder), release.encoder(None))
    source = find_model(options.judge)

    from privray.evaluation.classifier import require_reward_model

    require_reward_model(source)
    return RewardJudge(source)


def sampling_of(options: JudgingOptions) -> Sampling:
    return Sampling(1, options.max_new_tokens or 0, 1 if options.temperature is None else options.temperature)


def write_opponent(against: ModelSource | None, sample: Sample, sampling: Sampling, file: Path) -> str:
    """A model's answers, or else the data's own winners. Gives the opponent's name."""
    if against is None:
        file.write_text(json.dumps(sample.side(winners=True)))
        return "the chosen responses"
    answer_with(against, None, sample, sampling, file)
    return against.name


def save(
    command: str,
    result: dict[str, Any],
    *,
    report_key: str = "report",
    page_only: dict[str, Any] | None = None,
    **private: Any,
) -> dict[str, Any]:
    """Keep the findings, and a page of them, in the owner's folder. Results get printed, so text is `page_only`."""
    from privray.reports.evidence import write_findings

    saved = owner_folder("evaluations") / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.json"
    result = result | {report_key: str(saved.with_suffix(".html"))}
    write_atomically(saved, json.dumps({"format_version": 1, **private, **result}, indent=2))
    write_findings(saved.with_suffix(".html"), command, result | (page_only or {}), is_private=True)
    return result | {"saved": str(saved)}
