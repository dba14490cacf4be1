"""What each kind of data adds to the one loop: which rows a step takes, its gradient, and which metrics may go out."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from privray.ledger.opening import open_ledger
from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.dp_sgd.gradient import Losses, PrivateGradient
from privray.mechanisms.dp_sgd.plan import DpSgdPlan, PoissonBatches
from privray.models.packing import TokenPair
from privray.models.sharding import ShardedModel, local, whole
from privray.objectives import Outcomes, find_correction
from privray.privacy.coins import Coins
from privray.privacy.estimates import up_share
from privray.privacy.noise import Noise
from privray.runtime.arrays import load_array
from privray.runtime.errors import PrivRayError
from privray.training.plan import PrivateVotes, Stage, TrainingPlan
from privray.training.sampling import ShuffledBatches, steps_per_epoch

MAX_GRADIENT_NORM = 1.0


class Steps:
    """Shuffled batches and plain gradients, for data that needs no more noise or is given no privacy."""

    # `None` lets every metric out.
    publishable: ClassVar[set[str] | None] = None
    # Whether an example's loss may depend on other examples. Where noise is scaled to one example, it may not.
    may_tie_examples: ClassVar[bool] = True

    def __init__(self, plan: TrainingPlan, stage: Stage, model: ShardedModel, rows: int) -> None:
        self.plan, self.stage, self.model, self.rows = plan, stage, model, rows
        self.batch: Callable[[int], NDArray[np.int64]] = ShuffledBatches(rows, plan.batch_size, plan.seed)
        # From a teacher: the chance that each row's first response truly won.
        self.labels: NDArray[np.float64] | None = None

    def first_visits(self) -> Iterator[NDArray[np.int64]]:
        """Every row that the stage trains on, once, in the batch that first takes it."""
        return map(self.batch, range(1, steps_per_epoch(self.rows, self.plan.batch_size) + 1))

    def up_share(self, is_down: NDArray[np.bool_]) -> float:
        """What thumbs are weighted by. With no correction, the recorded ones are taken as true here too."""
        return up_share(is_down, self._flips * (self.stage.correction is not None))

    def preference_losses(self, outcomes: Outcomes, second_won: Tensor, rows: NDArray[np.int64]) -> Tensor:
        h = outcomes.h
        if self.labels is not None:
            first_won = torch.as_tensor(self.labels[rows], device=h.device).to(h)
            return outcomes.weighted(torch.where(second_won, 1 - first_won, first_won))
        if self.stage.correction is None:
            return outcomes.if_true
        correction = find_correction(self.stage.correction)
        p = torch.as_tensor(self._flips[rows], dtype=torch.float64, device=h.device)
        losses = correction.loss(outcomes, p)
        if not correction.amplifies_noise:
            return losses
        # Each row of a mixture is weighted by the information that it keeps.
        return losses * ((1 - 2 * p) ** 2 / self._mean_information).to(h)

    @cached_property
    def _flips(self) -> NDArray[np.float64]:
        return self.plan.flips(self.plan.train_rows)

    @cached_property
    def _mean_information(self) -> float:
        return float(np.mean((1 - 2 * self._flips) ** 2))

    def set_gradient(self, step: int, pairs: Sequence[TokenPair], losses: Losses) -> dict[str, float]:
        total = torch.zeros((), device=self.model.device)
        for indexes, log_probs in self.model.passes(pairs):
            loss = losses(indexes, log_probs).sum()
            # FSDP averages over workers, and the mean wanted is over the batch's pairs.
            (loss * self.model.workers / len(pairs)).backward()
            total += loss.detach()
        dist.all_reduce(total)
        norm = float(whole(torch.nn.utils.clip_grad_norm_(self.model.trainable.values(), MAX_GRADIENT_NORM)))
        if not math.isfinite(norm):
            raise PrivRayError(f"training diverged at {self.stage.name} step {step}; lower --learning-rate")
        return {"loss": float(total) / len(pairs), "gradient_norm": norm}


class NoisySteps(Steps):
    may_tie_examples = False

    def __init__(self, plan: TrainingPlan, stage: Stage, model: ShardedModel, rows: int) -> None:
        super().__init__(plan, stage, model, rows)
        assert isinstance(plan.data, PrivateVotes)
        self.data = plan.data

    def up_share(self, is_down: NDArray[np.bool_]) -> float:
        """A count of true thumbs would let each of them change every other one's gradient."""
        return 0.5

    def _noise(self, purpose: str) -> Noise:
        """Each worker's is its own, under a key that is never stored or sent."""
        return Noise(self.data.test_coins or Coins(), f"{purpose}/{self.model.rank}")


class PerturbedCoefficients(NoisySteps):
    """Duchi or Piecewise. The text is public, so sizes and timings are too."""

    publishable: ClassVar = {"learning_rate", "pairs_per_second", "peak_memory_bytes", "reference_seconds"}

    def set_gradient(self, step: int, pairs: Sequence[TokenPair], losses: Losses) -> dict[str, float]:
        self._draws = self._noise(f"coefficients/{step}")
        return super().set_gradient(step, pairs, losses)

    def preference_losses(self, outcomes: Outcomes, second_won: Tensor, rows: NDArray[np.int64]) -> Tensor:
        """Give DPO's loss, but with the perturbed coefficient for its slope along the text-ordered margin."""
        assert isinstance(self.data.mechanism, CoefficientPlan) and self.plan.objective(self.stage).has_dpo_slope
        h, sign = outcomes.h, torch.where(second_won, -1.0, 1.0)
        slopes = (-sign * torch.sigmoid(-h.detach())).double().cpu().numpy()
        perturbed = torch.from_numpy(self.data.mechanism.perturb(slopes, self._draws)).to(h)
        return outcomes.if_true.detach() + perturbed * sign * (h - h.detach())


class DpSgd(NoisySteps):
    """Poisson batches, clipped pairs and Gaussian noise. Even a batch's size and its timing are secret."""

    publishable: ClassVar = {"learning_rate"}

    def __init__(self, plan: TrainingPlan, stage: Stage, model: ShardedModel, rows: int) -> None:
        super().__init__(plan, stage, model, rows)
        assert isinstance(self.data.mechanism, DpSgdPlan)
        self.mechanism = self.data.mechanism
        self.gradient = PrivateGradient(
            model,
            self.mechanism.clip_norm,
            self.mechanism.noise_multiplier,
            only_opacus=self.data.only_opacus,
            spare_bytes=plan.spare_bytes,
        )
        owners = load_array(self.data.annotators) if self.mechanism.by_annotator else np.arange(rows)
        assert len(owners) == rows
        # Every worker must draw the same batches, so all take the first one's key.
        key = torch.tensor(list((self.data.test_coins or Coins()).key + stage.name.encode()), device=model.device)
        dist.broadcast(key, src=0)
        self.batch = PoissonBatches(owners, self.mechanism.sampling_rate, Coins(bytes(key.tolist())))

    def first_visits(self) -> Iterator[NDArray[np.int64]]:
        seen = np.zeros(self.rows, np.bool_)
        for rows in map(self.batch, range(1, self.stage.steps + 1)):
            if len(new := rows[~seen[rows]]):
                seen[new] = True
                yield new
            if seen.all():
                return

    def set_gradient(self, step: int, pairs: Sequence[TokenPair], losses: Losses) -> dict[str, float]:
        noise = self._noise(f"gradient/{self.stage.name}/{step}")
        if self.model.device.type != "cpu":
            noise.draw_ahead(map(local, self.model.trainable.values()), torch.get_num_threads())
        loss, norms = self.gradient.set(pairs, losses, noise, self.plan.batch_size)
        finite = norms.isfinite()
        clipped = norms[finite] > self.mechanism.clip_norm
        sums = torch.stack([part.double().sum() for part in (finite, loss[finite], norms[finite], clipped)])
        dist.all_reduce(sums)
        count, *totals = sums.tolist()
        means = zip(("loss", "mean_pair_norm", "clipped_share"), totals, strict=True)
        sizes = {"batch_size": len(pairs), "non_finite_pairs": len(pairs) - int(count)}
        return sizes | {name: total / count for name, total in means if count}


def steps_for(plan: TrainingPlan, stage: Stage, model: ShardedModel, rows: int) -> Steps:
    data = plan.private_votes(stage)
    kind = {DpSgdPlan: DpSgd, CoefficientPlan: PerturbedCoefficients}[type(data.mechanism)] if data else Steps
    return kind(plan, stage, model, rows)


def steps_to_take(plan: TrainingPlan, stage: Stage, done: int, device: torch.device) -> Iterator[int]:
    """The stage's steps after its checkpoint at `done`, counting from 1. No leased step is ever given twice."""
    if (data := plan.private_votes(stage)) is None:
        yield from range(done + 1, stage.steps + 1)
        return
    before = sum(other.steps for other in plan.stages[: plan.stages.index(stage)] if plan.private_votes(other))
    ledger = None
    if dist.get_rank() == 0:
        ledger = open_ledger(data.budget.ledger, create=False, token=data.budget.token, lasting=True)
    while True:
        lease = ledger and ledger.lease_step(data.budget.charge_id, before + stage.steps)
        shared = torch.tensor(lease or 0, device=device)
        dist.broadcast(shared, src=0)
        if not shared:
            return
        if int(shared) - before <= done:
            raise PrivRayError("the ledger has fewer steps on record than this run has taken; is it an old copy?")
        done = int(shared) - before
        yield done
