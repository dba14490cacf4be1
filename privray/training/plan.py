"""Everything a worker needs to know, fixed before the first step. Plain data, which Ray ships."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from privray.models.source import ModelSource

Objective = Literal["sft-both", "sft-chosen", "dpo", "unbiased", "likelihood"]


@dataclass(frozen=True)
class Stage:
    """One optimisation, from the weights in `start`, which are also its reference, to `output`."""

    objective: Objective
    start: ModelSource
    output: Path
    steps: int
    steps_before: int
    learning_rate: float
    reference_cache: Path

    @property
    def name(self) -> str:
        return "sft" if self.objective.startswith("sft") else "dpo"


@dataclass(frozen=True)
class TrainingPlan:
    stages: tuple[Stage, ...]
    train_tokens: tuple[Path, ...]
    validation_tokens: tuple[Path, ...]
    out: Path
    progress_file: Path
    batch_size: int
    beta: float
    flip_probability: float
    seed: int
    lora_rank: int | None
    packed: bool
    precision: str
    row_tokens: int
    activation_checkpointing: bool
    checkpoint_every: int | None

    @property
    def metrics_file(self) -> Path:
        return self.out / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"
