"""`align --rounds`: the model answers prompts, the private reward votes, and the one loop trains on those votes.

`rounds/` is a stored format, which an unfinished run keeps its work in. Each round has a folder with its `pairs/`, its
`model/`, and last `answers.json`, which holds what that model then wrote. Round 0 has only the base's answers.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.data.pair_files import PAIRS, count_rows, part_files
from privray.data.prompts import Prompts
from privray.evaluation.inference import score_answers_given
from privray.evaluation.subjects import placed_for
from privray.generation.local import LocalGenerator, engine_for
from privray.generation.protocols import Candidate, ResponseSettings
from privray.models.source import ModelSource, find_model
from privray.runtime.capacity import find_capacity
from privray.runtime.console import hushed, say, warn
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.locations import make_folder, remove_folder
from privray.runtime.placement import Workers, size_pools
from privray.runtime.storage import copy_folder, is_occupied, staged, write_atomically
from privray.synthesis.output import write_ranked
from privray.synthesis.pools import Work, stream
from privray.synthesis.steering import Answered, Change, score_answers, steered_pairs
from privray.training.plan import ReleasedVotes, TrainingPlan
from privray.training.progress import read_metrics
from privray.workflows.align.options import AlignOptions
from privray.workflows.align.rewarding import Judge
from privray.workflows.align.training_plan import CheckedModel, make_plan

ROUNDS, _ANSWERS, FORMAT_VERSION = "rounds", "answers.json", 1
_PROMPTS_A_SHARD = 64
# A round that ends this near to the KL target is the last, and one that ends this far past it is undone.
_NEAR, _PAST = 0.9, 1.5
_MOST_UNDONE = 2


@dataclass(frozen=True)
class Point:
    """A model that a round ended with. `kl` and `loss_a_token` are of its answers, as the base reads them."""

    number: int
    answers: list[Answered]
    kl: float
    loss_a_token: float
    learning_rate: float


def generator_for(source: ModelSource, options: AlignOptions, candidates: int | None = None) -> LocalGenerator:
    """It samples at temperature 1, so that the answers measure the model's own KL."""
    sampling = ResponseSettings(candidates or options.candidates or 2, options.max_new_tokens or 0, 1.0)
    return LocalGenerator.of(source, engine_for(source, options.engine), sampling)


@dataclass(frozen=True)
class Rounds:
    """`options` has its defaults. What is stored decides each step, so a resumed run retraces them."""

    options: AlignOptions
    model: CheckedModel
    workers: Workers
    judge: Judge
    prompts: Prompts
    out: Path
    scratch: Path
    train: Callable[[TrainingPlan], None]

    def run(self) -> None:
        """Leave the model in `out`, and every step's metrics."""
        options, rows, undone = self.options, list[dict[str, Any]](), 0
        assert options.rounds and options.kl and options.learning_rate
        base = kept = self._point(0, None, None, rate := options.learning_rate)
        for number in range(1, options.rounds + 1):
            point = self._point(number, kept, Change.between(base.answers, kept.answers), rate)
            change = Change.between(base.answers, point.answers)
            perplexity_ratio = math.exp(min(20, point.loss_a_token - base.loss_a_token))
            problem = change.gaming(perplexity_ratio)
            if point.kl > _PAST * options.kl:
                problem = f"it went {point.kl:.1f} nats from the base"
            rows += self._metrics(point, change, rows, is_kept=problem is None)
            self._write_metrics(rows)
            say(
                f"Round {number} of {options.rounds}: the reward is up {change.reward_gain:.1f} standard errors, at "
                f"{point.kl:.1f} nats, {change.length_ratio:.0%} of the length "
                f"and {change.variety_ratio:.0%} of the variety."
            )
            if problem:
                warn(f"round {number} is undone, because {problem}.")
                remove_folder(self._folder(number) / "model")
                rate, undone = rate / 3, undone + 1
                if undone >= _MOST_UNDONE and kept is not base:
                    break
                continue
            rate = _next_rate(kept, point, options.kl, options.rounds - number)
            remove_folder(self._folder(kept.number) / "model")
            if (kept := point).kl >= _NEAR * options.kl:
                break
        if kept is base:
            raise PrivRayError(
                "every round was undone; at no new cost, train on this folder with a lower --learning-rate"
            )
        if kept.number != rows[-1]["round"]:
            rows[-1]["kept_step"] = max(row["step"] for row in rows if row["round"] == kept.number)
            self._write_metrics(rows)
        with staged(self.out / "model") as stage:
            copy_folder(self._folder(kept.number) / "model", stage)

    def _write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.out / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def _folder(self, number: int) -> Path:
        return self.out / ROUNDS / f"{number:03d}"

    def _source(self, number: int) -> ModelSource:
        return find_model(str(self._folder(number) / "model")) if number else self.model.source

    def _point(self, number: int, start: Point | None, change: Change | None, rate: float) -> Point:
        file = self._folder(number) / _ANSWERS
        if not file.exists():
            make_folder(file.parent)
            if start and change:
                self._train(number, start, change, rate)
            answers = self._answer(number)
            kl, loss = self._measure(number, answers)
            stored: dict[str, Any] = {
                "format_version": FORMAT_VERSION,
                "prompts": self.prompts.digest,
                "answers": answers,
            }
            write_atomically(file, json.dumps(stored | {"kl": kl, "loss_a_token": loss}))
        stored = json.loads(file.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(f"{file} has format version {stored['format_version']}; upgrade PrivRay to read it")
        if stored["prompts"] != self.prompts.digest:
            raise InputError(f"--prompts has changed since the run in {self.out} began, so it cannot be resumed")
        answers = [
            Answered(tuple(map(tuple, prompt)), Candidate(*own), *rest) for prompt, own, *rest in stored["answers"]
        ]
        return Point(number, answers, stored["kl"], stored["loss_a_token"], rate)

    def _train(self, number: int, start: Point, change: Change, rate: float) -> None:
        folder = self._folder(number)
        if not is_occupied(folder / PAIRS):
            if not (pairs := list(steered_pairs(start.answers, change))):
                raise PrivRayError(
                    "no prompt gave two answers that the reward could tell apart; raise --max-new-tokens"
                )
            with staged(folder / PAIRS) as stage:
                write_ranked(iter(pairs), stage)
        data = ReleasedVotes(folder / PAIRS, np.zeros(sum(map(count_rows, part_files(folder / PAIRS)))))
        options = self.options.model_copy(update={"learning_rate": rate, "seed": (self.options.seed + number) % 2**32})
        make_folder(scratch := self.scratch / f"round-{number}")
        model = replace(self.model, source=self._source(start.number))
        with hushed():
            plan = make_plan(options, model, self.workers, data, out=folder, state=scratch, scratch=scratch)
        # A round's start is never met again, so its scores are not worth keeping.
        self.train(replace(plan, stages=tuple(replace(stage, reference_cache=None) for stage in plan.stages)))
        remove_folder(plan.checkpoints)
        remove_folder(scratch)

    def _answer(self, number: int) -> list[Answered]:
        """Each round has the next stretch of the prompts. After the last, one answer each is enough to measure by."""
        options, count = self.options, self.options.round_prompts or 1
        generator = generator_for(self._source(number), options, 1 if number == options.rounds else None)
        work, position = list[Work](), number * count
        while (left := (number + 1) * count - position) > 0:
            start = position % len(self.prompts)
            size = min(left, _PROMPTS_A_SHARD, len(self.prompts) - start)
            seed = (options.seed * 1_000_003 + position * (options.candidates or 1)) % 2**30
            work.append(Work(len(work), self.prompts.stretch(start, start + size), seed))
            position += size
        # vLLM gives a GPU back only when its process ends, so it always runs in an actor.
        is_here = self.workers.in_this_process and generator.engine != "vllm"
        pools = None if is_here else size_pools(find_capacity(), generator.engine, 1, None, 1, self.judge.weight_bytes)
        scorer = partial(self.judge.scorer, may_use_gpu=pools is None or pools[1].gpus > 0)
        done = sorted(stream(work, generator, scorer, pools, score_answers), key=lambda shard: shard.number)
        if not (answers := [one for shard in done for one in shard.outcomes]):
            raise PrivRayError("no prompt of this round leaves room for --max-new-tokens")
        return answers

    def _measure(self, number: int, answers: list[Answered]) -> tuple[float, float]:
        """Give the KL from the base, and the base's loss a token on these answers."""
        given = [(one.prompt, one.sample) for one in answers]

        def scores(source: ModelSource) -> Any:
            call = partial(score_answers_given, source, self.model.source, given, self.model.encoder.max_length)
            return placed_for(source, [call])[0]

        base, tokens = scores(self.model.source)
        kl = float(np.mean(scores(self._source(number))[0] - base)) if number else 0.0
        return kl, float(-base.sum() / tokens.sum())

    def _metrics(self, point: Point, change: Change, before: list[dict[str, Any]], *, is_kept: bool) -> list[Any]:
        rows = read_metrics(self._folder(point.number) / "metrics.jsonl")
        rows = [row | {"step": len(before) + row["step"], "round": point.number} for row in rows]
        # The loop measures ordinary text against where each round began.
        earlier = next((row["perplexity_ratio"] for row in reversed(before) if row.get("is_kept")), 1.0)
        rows[-1] |= change._asdict() | {"kl": point.kl, "held_out_signal": change.reward_gain, "is_kept": is_kept}
        rows[-1]["perplexity_ratio"] *= earlier
        return rows


def _next_rate(before: Point, after: Point, target: float, rounds_left: int) -> float:
    """A model's distance from its base, which is the root of its KL, grows about in step with the learning rate."""
    reached = math.sqrt(max(after.kl, 0))
    moved, wanted = reached - math.sqrt(max(before.kl, 0)), (math.sqrt(target) - reached) / max(1, rounds_left)
    # One round's move is a noisy measure, and to overshoot costs more than to fall short.
    return after.learning_rate * min(max(wanted / max(moved, 1e-6), 0.5), 1.3)
