"""What the loop trains on. Each kind has a type, so no default can train on true votes without noise.

`pairs` is a folder of pair files.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.privacy.coins import Coins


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
