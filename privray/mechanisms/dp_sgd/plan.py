"""DP-SGD's plan: its Poisson batches, the noise that meets an ε, and what the receipt says of it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.privacy.accounting import Gaussian, calibrate, default_delta
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee, Unit, as_typed

DEFAULT_EPOCHS = 3
DEFAULT_CLIP_NORM = 0.1


def default_batch_size(records: int) -> int:
    """Large, since the noise on a step's sum does not grow with it."""
    return min(records, max(16, min(4096, records // 10)))


def record_guarantee(epsilon: float, delta: float, by_annotator: bool) -> Guarantee:
    return Guarantee(Unit.ANNOTATOR_RECORDS if by_annotator else Unit.RECORD, as_typed(epsilon), as_typed(delta))


def record_claim(epsilon: float, delta: float, by_annotator: bool) -> str:
    subject = "All that each annotator gave: their" if by_annotator else "Each record: its"
    return (
        f"{subject} prompts, responses and votes. Someone who knows the rest of the data cannot shift the odds that "
        f"{'a person' if by_annotator else 'a record'} was used by more than a factor of e^{epsilon:g} = "
        f"{math.exp(epsilon):.3g}, except with a chance of about δ = {delta:.3g}."
    )


def record_limits(records: int, by_annotator: bool) -> list[str]:
    if by_annotator:
        return [
            f"The number of annotators, {records:,}, which is taken as public.",
            "Text that was shown to several annotators: k people together are protected at k times ε.",
        ]
    return [
        f"The number of records, {records:,}, which is taken as public.",
        "A person, or a text, that is in several records: k records together are protected at k times ε.",
    ]


@dataclass(frozen=True)
class DpSgdPlan:
    """The one description that the sampling, the noise and the receipt are made from.

    `records` counts annotators if `by_annotator`. `steps` covers all stages.
    """

    epsilon: float
    delta: float
    noise_multiplier: float
    sampling_rate: float
    steps: int
    clip_norm: float
    records: int
    by_annotator: bool

    @staticmethod
    def calibrated(
        epsilon: float,
        delta: float | None,
        *,
        records: int,
        batch_size: int,
        steps: int,
        clip_norm: float = DEFAULT_CLIP_NORM,
        by_annotator: bool = False,
    ) -> "DpSgdPlan":
        delta, rate = delta or default_delta(records), batch_size / records
        multiplier = calibrate(lambda multiplier: [Gaussian(multiplier, rate, steps)], epsilon, delta)
        return DpSgdPlan(epsilon, delta, multiplier, rate, steps, clip_norm, records, by_annotator)

    @property
    def guarantee(self) -> Guarantee:
        return record_guarantee(self.epsilon, self.delta, self.by_annotator)

    @property
    def events(self) -> list[Gaussian]:
        return [Gaussian(self.noise_multiplier, self.sampling_rate, self.steps)]

    def parameters(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("epsilon", "delta")}

    def protected(self) -> str:
        return record_claim(self.epsilon, self.delta, self.by_annotator)

    def not_protected(self) -> list[str]:
        return [
            *record_limits(self.records, self.by_annotator),
            "Anything from those who ran the training: its machines held the data, and could see how long it took.",
        ]


class PoissonBatches:
    """Each step's rows: a secret function of the key and the step, so that they can be known ahead.

    `owners` says whose each row is. Each owner joins a batch by a coin of their own, with one of their rows.
    """

    def __init__(self, owners: NDArray[np.integer], sampling_rate: float, coins: Coins) -> None:
        self._rows = np.argsort(owners, kind="stable")
        _, self._starts, self._counts = np.unique(owners[self._rows], return_index=True, return_counts=True)
        self._rate, self._coins = sampling_rate, coins

    def __call__(self, step: int) -> NDArray[np.int64]:
        # Here, so that clipping can be imported and tested on a machine that lacks `cryptography`.
        from privray.privacy.noise import Noise

        noise = Noise(self._coins, f"batch/{step}")
        taken = np.flatnonzero(noise.uniform(len(self._starts)) <= self._rate)
        which = np.ceil(noise.uniform(len(taken)) * self._counts[taken]).astype(np.int64) - 1
        return self._rows[self._starts[taken] + which]
