"""A trained model to measure, from its folder."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from privray.data.pairs import Comparison
from privray.evaluation.samples import Sample, towards_winner
from privray.generation.protocols import ResponseSettings
from privray.models.source import ModelSource, find_model
from privray.privacy.facts import Training
from privray.privacy.receipt import TRAINED_ELSEWHERE, UNNAMED_BASE, Receipt, read_receipt
from privray.reward.linear import StartScorer
from privray.runtime.capacity import find_capacity
from privray.runtime.errors import InputError
from privray.runtime.placement import gpus_for, is_on_cluster
from privray.runtime.tasks import placed
from privray.training.kinds import implicit_rewards

_PAIRS_A_TASK = 4096
# A sweep's runs have one base, and are measured on the same pairs.
_known: dict[tuple[object, ...], NDArray[np.float64]] = {}


class Scores(NamedTuple):
    """Log-probabilities, and the rewards of the run's own objective, as [pairs, 2] with the winner's first.

    Thumbs have one column, and no `margins`.
    """

    policy: NDArray[np.float64]
    reference: NDArray[np.float64]
    rewards: NDArray[np.float64]

    @property
    def ratios(self) -> NDArray[np.float64]:
        return self.policy - self.reference

    @property
    def margins(self) -> NDArray[np.float64]:
        return self.rewards[:, 0] - self.rewards[:, 1]


@dataclass(frozen=True)
class Trained:
    """`reference` is what it was trained from, and `base` what its run began with."""

    policy: ModelSource
    reference: ModelSource
    base: ModelSource
    max_length: int
    precision: str
    training: Training

    @staticmethod
    def open(folder: Path) -> "Trained":
        """A run, its `model/`, or its `reference/`, which is the model after SFT."""
        receipt = read_receipt(folder)
        if receipt.base_model is None:
            raise InputError(f"{folder} is not a finished run: give the --out of `privray align` or `fit-reward`")
        if receipt.base_model == UNNAMED_BASE:
            raise InputError(f"{folder} does not say what it was trained from; seal the model again, with --base")
        settings, policy = settings_of(receipt), find_model(str(folder))
        reference = base = find_model(receipt.base_model.name, receipt.base_model.revision)
        if settings.sft and policy.place.name != "reference":
            if not (tuned := policy.place.parent / "reference").is_dir():
                raise InputError(f"{folder} was trained from {tuned}, which is not there")
            reference = find_model(str(tuned))
        return Trained(policy, reference, base, settings.max_length, settings.precision, settings)

    def scores(self, sample: Sample) -> Scores:
        (own, tokens), (reference, _) = (self.log_probs(source, sample) for source in (self.policy, self.reference))
        return Scores(own, reference, implicit_rewards(self.training, own, reference, tokens))

    def margins(self, sample: Sample) -> NDArray[np.float64]:
        """Give margins that are positive where the model sides with the vote.

        A thumb's reward is set against the sample's median, since training may move all the rewards one way.
        """
        scores = self.scores(sample)
        if not sample.is_thumbs:
            return scores.margins
        return np.where(sample.second_won, -1, 1) * (scores.rewards[:, 0] - np.median(scores.rewards))

    def log_probs(self, source: ModelSource, sample: Sample) -> list[NDArray[np.float64]]:
        """The responses' log-probabilities and their counts of tokens, each with the winner's first."""
        # Importing torch takes seconds, so it waits until the quick checks have passed.
        from privray.evaluation.inference import score_sample

        rows = hashlib.sha256(sample.rows.tobytes()).digest()
        key = (source.identity, self._template, str(sample.pairs), rows, self.max_length, self.precision)
        if key not in _known:
            parts = _for_each_task(sample)
            calls = [partial(score_sample, source, self.policy, p, self.max_length, self.precision) for p in parts]
            _known[key] = np.concatenate(placed_for(source, calls, self.precision), axis=1)
        _known[key] = found = _known.pop(key)
        if len(_known) > 16:
            del _known[next(iter(_known))]
        return [towards_winner(half, sample.second_won) for half in found]

    @property
    def base_setting(self) -> tuple[object, ...]:
        """Runs that agree in this get the same scores from their base."""
        return self.base.identity, self._template, self.max_length, self.precision

    @property
    def base_as_prompted(self) -> ModelSource:
        """The base model, with the chat template that the run was trained under."""
        return replace(self.base, chat_template=self._template.decode() or None)

    @property
    def untrained(self) -> "Trained":
        return replace(self, policy=self.base_as_prompted, reference=self.base_as_prompted)

    @property
    def _template(self) -> bytes:
        file = self.policy.tokenizer_folder / "chat_template.jinja"
        return file.read_bytes() if file.exists() else b""

    def answer(self, sample: Sample, sampling: ResponseSettings, file: Path) -> NDArray[np.float64] | None:
        """Give the answers' log-ratios to the reference, if they were drawn from the model's own distribution."""
        return answer_with(self.policy, self.reference if sampling.temperature == 1 else None, sample, sampling, file)


@dataclass(frozen=True)
class BestOf:
    """A model that writes `count` answers, and keeps the one that a reward likes best."""

    model: Trained
    count: int
    scorer: StartScorer

    def answer(self, sample: Sample, sampling: ResponseSettings, file: Path) -> NDArray[np.float64] | None:
        """Choosing adds at most log n − (n − 1)/n nats (Beirami et al., 2024), which the log-ratios include."""
        ratios = self.model.answer(sample, sampling._replace(candidates=self.count), file)
        answers, prompts = json.loads(file.read_bytes()), [text.prompt for text in sample for _ in range(self.count)]
        rewards = placed([partial(_scores, self.scorer, prompts, answers)])[0].reshape(-1, self.count)
        best = self.count * np.arange(len(sample)) + rewards.argmax(axis=1)
        file.write_text(json.dumps([answers[number] for number in best]))
        return None if ratios is None else ratios[best] + math.log(self.count) - 1 + 1 / self.count


def _scores(scorer: StartScorer, prompts: list[Any], answers: list[str]) -> NDArray[np.float64]:
    return scorer().scores(prompts, answers)[0]


def settings_of(receipt: Receipt) -> Training:
    """Another trainer's settings are not known, so its model is read as DPO's, whose accuracy no β changes."""
    if receipt.mechanism == TRAINED_ELSEWHERE:
        return Training(sft=False, lora=False, beta=0.1, max_length=1024, precision="fp32")
    return receipt.training


def _for_each_task(sample: Sample) -> list[Sample]:
    step = _PAIRS_A_TASK if is_on_cluster() else len(sample)
    return [sample.where(slice(start, start + step)) for start in range(0, len(sample), step)]


def rewards_of(scorer: StartScorer, sample: Sample, model: ModelSource | None = None) -> NDArray[np.float64]:
    """[examples, responses], with the winner's first."""
    return np.concatenate(placed_for(model, [partial(_rewards, scorer, part) for part in _for_each_task(sample)]))


def _rewards(scorer: StartScorer, sample: Sample) -> NDArray[np.float64]:
    prompts, responses = zip(*((text.prompt, one) for text in sample for one in text.responses), strict=True)
    return towards_winner(scorer().scores(prompts, responses)[0].reshape(len(sample), -1), sample.second_won)


def answer_with(
    source: ModelSource,
    reference: ModelSource | None,
    sample: Iterable[Comparison],
    sampling: ResponseSettings,
    file: Path,
) -> NDArray[np.float64] | None:
    from privray.evaluation.inference import answer_sample

    return placed_for(source, [partial(answer_sample, source, reference, sample, sampling, 1024, file)])[0]


Result = TypeVar("Result")

_VALUE_BYTES = {"bf16": 2, "fp32": 4}


def placed_for(
    source: ModelSource | None, calls: Sequence[Callable[[], Result]], precision: str | None = None
) -> list[Result]:
    """With no `precision`, the weights are held as they are stored. On one machine, a call sees all its GPUs."""
    if source is None or not is_on_cluster() or not find_capacity().largest("GPU"):
        return placed(calls)
    return placed(calls, gpus_for(source.name, weight_bytes(source, precision)))


def weight_bytes(source: ModelSource, precision: str | None) -> float:
    folder, stored = source.weights.folder, source.weight_bytes
    if precision is None:
        return stored
    config = json.loads((folder / "config.json").read_bytes())
    is_fp32 = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return stored * _VALUE_BYTES[precision] / (4 if is_fp32 else 2)
