"""Measure a sweep's finished runs, choose the best of them, and give the curve that they make."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from privray.auditing import attacks
from privray.data.files.sources import find_files, stamp
from privray.evaluation import utility
from privray.evaluation.judges import Judge, RewardJudge
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import Trained, placed_for
from privray.models.source import ModelSource, find_model
from privray.privacy.estimates import agreement, mean
from privray.runtime.storage import file_digest, write_atomically
from privray.training.verdict import DAMAGED
from privray.workflows.measuring.judging import find_judge, sampling_of, write_opponent
from privray.workflows.measuring.options import JudgingOptions
from privray.workflows.measuring.samples import read_held_out, split_by_use
from privray.workflows.sweep.grid import ON_PREDICTIONS, ON_RELEASES, ON_SETS
from privray.workflows.sweep.options import SweepOptions

Row = dict[str, Any]


@dataclass(frozen=True)
class Measures:
    """`whole` is the training data, unless the sweep began from a release. `state` keeps what has been measured."""

    options: SweepOptions
    whole: Sample | None
    held_out: Sample
    judge: Judge | None
    settings: str
    state: Path
    scratch: Path

    @staticmethod
    def check(options: SweepOptions, whole: Sample | None, state: Path, scratch: Path) -> "Measures":
        assert options.held_out
        held_out = read_held_out(options.held_out, options, scratch / "held-out")
        settings = options.model_dump_json(include={*JudgingOptions.model_fields, "max_pairs"})
        settings += "".join(map(stamp, find_files(options.held_out)))
        judge = find_judge(options) if options.judge else None
        # A server was tried as it was found. A model that does not load must show now too, before anything is paid.
        if isinstance(judge, RewardJudge):
            placed_for(judge.source, [judge.try_out])
        return Measures(options, whole, held_out, judge, settings, state, scratch)

    def write_opponent(self, base: ModelSource) -> str:
        """Write one opponent's answers for all the runs, so that their win rates compare."""
        against = self.options.against
        opponent = None if against == "chosen" else find_model(against) if against else base
        return write_opponent(opponent, self._judged, sampling_of(self.options), self._theirs)

    @property
    def _judged(self) -> Sample:
        return self.held_out.one_for_each_prompt().at_most(self.options.judged_prompts)

    @property
    def _theirs(self) -> Path:
        return self.scratch / "theirs.json"

    def of(self, run: Path) -> dict[str, Any]:
        key = hashlib.sha256(f"{self.settings}{file_digest(run / 'receipt.json')}".encode()).hexdigest()[:32]
        if not (record := self.state / f"measured-{key}.json").exists():
            write_atomically(record, json.dumps({"format_version": 1, "figures": self._measure(run)}))
        return json.loads(record.read_bytes())["figures"]

    def _measure(self, run: Path) -> dict[str, Any]:
        model, found = Trained.open(run), {}
        unseen = self.held_out.at_most(self.options.max_pairs)
        if self.whole:
            seen, unseen = split_by_use(run, self.whole, self.held_out, self.options.max_pairs)
            inside, outside = (attacks.model_signals(model, sample) for sample in (seen, unseen))
            found = attacks.memorization(inside["margin"], outside["margin"])
            for name in inside:
                attack = attacks.attack(inside[name], outside[name])
                found |= {f"{name}_{key}": attack[key] for key in ("auc", "auc_interval")}
        scores = model.scores(unseen)
        found |= agreement(scores.margins) | utility.drift(scores)
        if self.judge:
            ours, sampling = self.scratch / f"{run.name}.json", sampling_of(self.options)
            found |= utility.contest(model, self.judge, self._judged, sampling, ours, self._theirs).figures
            if self.options.sft:
                tuned = Trained.open(run / "reference")
                after_sft = utility.contest(tuned, self.judge, self._judged, sampling, ours, self._theirs).figures
                found |= {f"sft_{key}": after_sft[key] for key in ("win_rate", "win_rate_interval")}
        return found


def _grouped(runs: list[Row], key: Callable[[Row], Any]) -> list[list[Row]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _best(runs: list[Row]) -> Row:
    """Choose by accuracy, since margins grow with β and the learning rate whether or not a model is right."""
    sound = [run for run in runs if run.get("verdict") != DAMAGED]
    return max(
        sound or runs, key=lambda run: (run["validation"]["reward_accuracy"], run["validation"]["reward_margin"])
    )


def best_on_each_release(runs: list[Row]) -> list[Row]:
    """Choose each release's best run by its own votes, so the choice costs nothing and has that release's ε."""
    released = [run for run in runs if run["validation"] and run["method"].startswith(ON_RELEASES)]
    return [_best(own) for own in _grouped(released, lambda run: run["source"])]


def one_for_each_point(runs: list[Row]) -> list[Row]:
    """Choose the best run for each method and ε, or else the first."""
    groups = _grouped([run for run in runs if not run["error"]], lambda run: (run["method"], run["epsilon"]))
    return [_best(own) if own[0]["validation"] else own[0] for own in groups]


def curve(runs: list[Row], figures: str) -> list[Row]:
    """The mean over seeds of the runs' `figures`, for each method and ε.

    Each seed's best settings stand for it. A method with no free figures to choose by gets a point for each setting.
    """

    def point(run: Row) -> tuple[Any, ...]:
        return (
            run["method"],
            run["epsilon"],
            *([None] * 2 if run["validation"] else [run["learning_rate"], run["beta"]]),
        )

    # A private reward's own votes say nothing of people's.
    left_out = (*ON_SETS, *ON_PREDICTIONS) if figures == "validation" else ()
    usable = [run for run in runs if run.get(figures) and run["method"] not in left_out]
    points = []
    for own in _grouped(usable, point):
        seeds = [
            (_best(tried) if len(tried) > 1 else tried[0])[figures] for tried in _grouped(own, lambda run: run["seed"])
        ]
        is_one_of_several = len({point(run) for run in usable if point(run)[:2] == point(own[0])[:2]}) > 1
        settings = {name: own[0][name] if is_one_of_several else None for name in ("learning_rate", "beta")}
        row = {
            "method": own[0]["method"],
            "epsilon": own[0]["epsilon"],
            "unit": own[0]["unit"],
            **settings,
            "seeds": len(seeds),
        }
        for name in (name for name, value in seeds[0].items() if f"{name}_interval" in seeds[0] and value is not None):
            row |= _over_seeds(name, seeds)
        points.append(row)
    return points


def _over_seeds(name: str, seeds: list[Row]) -> Row:
    """Average over seeds. The interval counts their spread, and the luck of the pairs that they all share."""
    intervals = [seed[f"{name}_interval"] or [0, 0] for seed in seeds]
    centre, spread = mean(name, [seed[name] for seed in seeds]).values()
    if spread is None:
        return {name: centre, f"{name}_interval": seeds[0][f"{name}_interval"]}
    reach = math.hypot(spread[1] - centre, fmean((high - low) / 2 for low, high in intervals))
    return {name: centre, f"{name}_interval": [centre - reach, centre + reach]}
