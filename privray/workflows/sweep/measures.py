"""`sweep --held-out`: measure each run on true votes, for the owner."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privray.auditing import attacks
from privray.data.files.sources import find_files, stamp
from privray.evaluation import utility
from privray.evaluation.judges import Judge, RewardJudge
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import Trained, placed_for
from privray.models.source import ModelSource, find_model
from privray.privacy.estimates import agreement
from privray.runtime.storage import file_digest, write_atomically
from privray.workflows.measuring.judging import find_judge, sampling_of, write_opponent
from privray.workflows.measuring.options import JudgingOptions
from privray.workflows.measuring.samples import read_held_out, split_by_use
from privray.workflows.sweep.options import SweepOptions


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
