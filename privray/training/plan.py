"""Everything a worker needs to know, fixed before the first step. It is plain data, which Ray ships.

Each kind of training data has a type, so that no default can train on true votes without noise.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.models.lora import Lora
from privray.models.source import ModelSource
from privray.objectives import Objective
from privray.privacy.coins import Coins
from privray.runtime.storage import is_occupied
from privray.training.kinds import MODEL_KINDS, POLICY, ModelKind


@dataclass(frozen=True)
class ReleasedVotes:
    """Paid for already. `flips` has each row's flip probability, which is zero where a reward cast the vote."""

    pairs: Path
    flips: NDArray[np.float64]


@dataclass(frozen=True)
class StepBudget:
    """Where a run leases its steps, and where the metrics go that have no noise."""

    ledger: str = field(repr=False)
    charge_id: str
    owner_metrics: Path
    token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class PrivateVotes:
    """True votes, which only a step with `mechanism`'s noise may read. `annotators` says whose each row is.

    Without `test_coins`, workers take their keys from the operating system, and none passes through Ray.
    """

    pairs: Path
    mechanism: DpSgdPlan | CoefficientPlan
    budget: StepBudget
    annotators: Path
    only_opacus: bool = False
    test_coins: Coins | None = None

    @property
    def has_secret_text(self) -> bool:
        return isinstance(self.mechanism, DpSgdPlan)


@dataclass(frozen=True)
class UnprotectedVotes:
    """True votes, in a run that claims nothing."""

    pairs: Path


TrainingData = ReleasedVotes | PrivateVotes | UnprotectedVotes


if TYPE_CHECKING:
    from privray.reward.teacher import Described

Sft = Literal["sft-both", "sft-chosen"]


@dataclass(frozen=True)
class Stage:
    """One optimisation, from the weights in `start`, which are also its reference, to `output`.

    `objective` is an `Sft`, or one of the model kind's `objectives`. `correction` is a name in `CORRECTIONS`.
    """

    objective: str
    start: ModelSource
    output: Path
    steps: int
    steps_before: int
    learning_rate: float
    reference_cache: Path | None
    correction: str | None = None
    # A teacher labels its pairs, and it keeps its best checkpoint.
    denoise: bool = False

    @property
    def name(self) -> str:
        """The stage's name in checkpoints and metrics. Every preference stage is "dpo", whatever its objective."""
        return "sft" if self.objective in get_args(Sft) else "dpo"


@dataclass(frozen=True)
class TrainingPlan:
    """The token files hold the `train_rows` and the `validation_rows` of `data`, in rising order."""

    data: TrainingData
    train_rows: NDArray[np.int64]
    validation_rows: NDArray[np.int64]
    stages: tuple[Stage, ...]
    train_tokens: tuple[Path, ...]
    validation_tokens: tuple[Path, ...]
    out: Path
    progress_file: Path
    batch_size: int
    beta: float
    max_length: int
    seed: int
    lora: Lora | None
    packed: bool
    precision: str
    row_tokens: int
    activation_checkpointing: bool
    checkpoint_every: int | None
    # Not in a shared log, where the text is secret: a bar gives counts away, and the time that each step took.
    shows_progress: bool = True
    model_kind: str = POLICY.name
    quantize: str | None = None
    related_batches: bool = False
    # What a GPU has left beside the largest pass. DP-SGD uses it to move less between workers.
    spare_bytes: int = 0
    # A number for each validation row's prompt, if whole prompts were held out.
    validation_prompts: NDArray[np.int64] | None = None
    # What the teacher reads beside the base model's states.
    described: "Described | None" = None

    @property
    def kind(self) -> ModelKind:
        return MODEL_KINDS[self.model_kind]

    def objective(self, stage: Stage) -> Objective:
        return self.kind.objective(stage.objective)

    def private_votes(self, stage: Stage) -> PrivateVotes | None:
        """The data, if this stage's steps must draw noise. SFT on both responses reads no vote, but reads text."""
        if isinstance(self.data, PrivateVotes) and (self.data.has_secret_text or stage.objective != "sft-both"):
            return self.data
        return None

    @property
    def has_secret_text(self) -> bool:
        return isinstance(self.data, PrivateVotes) and self.data.has_secret_text

    def flips(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.data.flips[rows] if isinstance(self.data, ReleasedVotes) else np.zeros(len(rows))

    def stages_left(self) -> list[Stage]:
        return [stage for stage in self.stages if not is_occupied(stage.output)]

    @property
    def metrics_file(self) -> Path:
        return self.out / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"
