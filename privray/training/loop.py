"""The training loop. It needs an initialised process group, and knows nothing of Ray."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from privray.models.loading import DTYPES, add_lora, load_model
from privray.models.packing import TokenPair
from privray.models.scorer import Scorer
from privray.models.token_store import TokenStore
from privray.models.tokenizing import load_tokenizer
from privray.privacy.estimates import agreement
from privray.runtime.errors import PrivRayError
from privray.training import checkpoints, metrics, objectives
from privray.training.export import export
from privray.training.plan import Stage, TrainingPlan
from privray.training.progress import Progress
from privray.training.reference import Reference
from privray.training.sampling import in_batches, shuffled_batches, steps_per_epoch
from privray.training.sharding import ShardedModel, whole

CHECKPOINT_SECONDS = 600
MAX_GRADIENT_NORM = 1.0


def train(plan: TrainingPlan, device: torch.device) -> None:
    """Run each stage that has no output yet, from its latest checkpoint."""
    for stage in [stage for stage in plan.stages if not stage.output.exists()]:
        _StageRun(plan, stage, device).run()
        # A model's hooks form cycles, which would keep it in memory beside the next stage's.
        gc.collect()


def learning_rate_at(step: int, stage: Stage) -> float:
    """Up over the first tenth of the steps, then down towards zero. Steps count from 1."""
    warmup = math.ceil(stage.steps / 10)
    return stage.learning_rate * min(step / warmup, (stage.steps - step + 1) / (stage.steps - warmup + 1))


class _StageRun:
    def __init__(self, plan: TrainingPlan, stage: Stage, device: torch.device) -> None:
        self.plan, self.stage, self.device = plan, stage, device
        self.progress = Progress(plan.progress_file if dist.get_rank() == 0 else None)
        self.train_set, self.validation_set = TokenStore(plan.train_tokens), TokenStore(plan.validation_tokens)
        self.model = self._load()
        self.optimizer = torch.optim.AdamW(self.model.trainable.values(), weight_decay=0.0, fused=True)
        self.first_step_notes: dict[str, float] = {}
        if stage.name == "dpo":
            started = time.perf_counter()
            self._score_reference()
            self.first_step_notes["reference_seconds"] = time.perf_counter() - started

    def _load(self) -> ShardedModel:
        plan, start = self.plan, self.stage.start
        dtype = DTYPES[plan.precision]
        torch.manual_seed(plan.seed)
        # An architecture that we have not checked may fix constants in the precision that it loads in.
        model = load_model(start, "auto" if plan.packed else dtype)
        if plan.lora_rank and start.base is None:
            model = add_lora(model, start, plan.lora_rank)
        scorer = Scorer(model, packed=plan.packed)
        return ShardedModel(scorer, self.device, dtype, plan.row_tokens, plan.activation_checkpointing)

    def _batches(self) -> Iterator[NDArray[np.int64]]:
        return shuffled_batches(len(self.train_set), self.plan.batch_size, self.plan.seed)

    def _validation_batches(self) -> Iterator[NDArray[np.int64]]:
        return in_batches(np.arange(len(self.validation_set)), max(self.plan.batch_size, 64))

    def _score_reference(self) -> None:
        epoch = islice(self._batches(), steps_per_epoch(len(self.train_set), self.plan.batch_size))
        stage = self.stage
        with closing(Reference(self.model, stage.start.identity, stage.reference_cache, self.progress)) as scorer:
            self.reference = scorer.scores(self.train_set, epoch, "reference")
            self.validation_reference = scorer.scores(
                self.validation_set, self._validation_batches(), "reference, held out"
            )

    def run(self) -> None:
        plan, stage = self.plan, self.stage
        done = checkpoints.restore(plan.checkpoints, stage.name, self.model, self.optimizer)
        if self.model.rank == 0:
            metrics.rewind(plan.metrics_file, stage.steps_before + done)
        self.progress.report(stage.name, done, stage.steps)
        # Often enough for a curve, but never more than about a tenth of the time.
        validate_every = max(stage.steps // 8, math.ceil(3 * len(self.validation_set) / plan.batch_size))
        saved_at = time.monotonic()
        for step, rows in enumerate(islice(self._batches(), done, stage.steps), start=done + 1):
            row = {"step": stage.steps_before + step, "stage": stage.name, **self._step(step, rows)}
            row |= self.first_step_notes if step == done + 1 else {}
            if stage.name == "dpo" and len(self.validation_set):
                is_due = step % validate_every == 0 and stage.steps - step >= validate_every // 2
                if is_due or step == stage.steps:
                    row |= self._validate()
            if self.model.rank == 0:
                metrics.append(plan.metrics_file, row)
            self.progress.report(stage.name, step, stage.steps, f"loss {row['loss']:.3f}")
            if step < stage.steps and self._checkpoint_is_due(step, saved_at):
                checkpoints.save(plan.checkpoints, stage.name, step, self.model, self.optimizer)
                saved_at = time.monotonic()
        export(self.model, load_tokenizer(stage.start), stage.output)

    def _checkpoint_is_due(self, step: int, saved_at: float) -> bool:
        if self.plan.checkpoint_every:
            return step % self.plan.checkpoint_every == 0
        # Workers' clocks differ, so the first one decides for all.
        due = torch.tensor(int(time.monotonic() - saved_at > CHECKPOINT_SECONDS), device=self.device)
        dist.broadcast(due, src=0)
        return bool(due)

    def _step(self, step: int, rows: NDArray[np.int64]) -> dict[str, float]:
        started = time.perf_counter()
        pairs, second_won = self.train_set.pairs(rows), self.train_set.second_won[rows]
        if self.stage.objective == "sft-chosen":
            pairs = [TokenPair(p.prompt, (p.responses[int(won)],)) for p, won in zip(pairs, second_won, strict=True)]
        total = torch.zeros((), device=self.device)
        for indexes, log_probs in self.model.rows(pairs):
            loss = self._losses(log_probs, rows[indexes], [pairs[index] for index in indexes]).sum()
            # FSDP averages over workers, and the mean wanted is over the batch's pairs.
            (loss * self.model.workers / len(rows)).backward()
            total += loss.detach()
        dist.all_reduce(total)
        norm = torch.nn.utils.clip_grad_norm_(self.model.trainable.values(), MAX_GRADIENT_NORM)
        gradient_norm = float(whole(norm))
        if not math.isfinite(gradient_norm):
            raise PrivRayError(f"training diverged at {self.stage.name} step {step}; lower --learning-rate")
        learning_rate = self.optimizer.param_groups[0]["lr"] = learning_rate_at(step, self.stage)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            "loss": float(total) / len(rows),
            "gradient_norm": gradient_norm,
            "learning_rate": learning_rate,
            "pairs_per_second": len(rows) / (time.perf_counter() - started),
            "peak_memory_bytes": metrics.peak_memory(self.device.type == "cuda"),
        }

    def _losses(self, log_probs: Tensor, rows: NDArray[np.int64], pairs: list[TokenPair]) -> Tensor:
        if not pairs:
            return log_probs.sum(dim=1)
        if self.stage.name == "sft":
            lengths = [[len(response) for response in pair.responses] for pair in pairs]
            return objectives.sft_loss(log_probs, torch.tensor(lengths, device=self.device))
        h = self._margins(log_probs, self.reference[rows], self.train_set.second_won[rows])
        if self.stage.objective == "dpo":
            return objectives.dpo_loss(h)
        loss = objectives.unbiased_loss if self.stage.objective == "unbiased" else objectives.likelihood_loss
        return loss(h, self.plan.flip_probability)

    def _margins(self, log_probs: Tensor, reference: Tensor, second_won: NDArray[np.bool_]) -> Tensor:
        return objectives.margins(log_probs, reference, torch.tensor(second_won, device=self.device), self.plan.beta)

    def _validate(self) -> dict[str, Any]:
        held_out = self.validation_set
        log_probs = torch.cat([self.model.score(held_out.pairs(rows)) for rows in self._validation_batches()])
        h = self._margins(log_probs, self.validation_reference, held_out.second_won)
        estimates = agreement(h.cpu().numpy(), self.plan.flip_probability)
        return {f"validation_{name}": value for name, value in estimates.items()}
