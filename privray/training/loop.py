"""The training loop. It needs an initialised process group, and knows nothing of Ray."""

import gc
import json
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from privray.mechanisms.dp_sgd.gradient import Losses
from privray.models.loading import DTYPES, with_experts_stacked
from privray.models.lora import Lora
from privray.models.packing import TokenPair, related_order
from privray.models.sharding import ShardedModel
from privray.models.token_store import TokenStore
from privray.models.tokenizing import load_tokenizer
from privray.objectives import sft_loss
from privray.reward.teacher import feature_count, folds_of, teach
from privray.runtime.locations import Journal
from privray.runtime.process import release_gpu_memory
from privray.training import checkpoints, progress
from privray.training.drift import Drift, public_pairs
from privray.training.export import export
from privray.training.kinds import POLICY, ModelKind
from privray.training.plan import PrivateVotes, Stage, TrainingPlan
from privray.training.progress import Progress
from privray.training.reference import Mismatched, Reference, in_related_parts, score_sharing
from privray.training.sampling import RelatedBatches
from privray.training.steps import Steps, steps_for, steps_to_take
from privray.training.verdict import is_worth_keeping, thumb_metrics, validation_metrics

CHECKPOINT_SECONDS = 600
# A leased step cannot be taken again, so those runs save as often as this share of their time allows.
LEASED_CHECKPOINT_SHARE = 0.05


def train(plan: TrainingPlan, device: torch.device, kind: "Callable[..., StageRun] | None" = None) -> None:
    """Run each stage that has no output yet, from its latest checkpoint. An audit gives its own `kind` of run."""
    for stage in plan.stages_left():
        (kind or StageRun)(plan, stage, device).run()
        # A model's hooks form cycles, which would keep it in memory beside the next stage's.
        gc.collect()
        release_gpu_memory()


def learning_rate_at(step: int, stage: Stage) -> float:
    """Raise the rate over the first tenth of the steps, and then lower it towards zero. Steps count from 1."""
    warmup = math.ceil(stage.steps / 10)
    return stage.learning_rate * min(step / warmup, (stage.steps - step + 1) / (stage.steps - warmup + 1))


class StageRun:
    def __init__(self, plan: TrainingPlan, stage: Stage, device: torch.device) -> None:
        self.plan, self.stage, self.device = plan, stage, device
        self.progress = Progress(plan.progress_file if dist.get_rank() == 0 else None)
        self.public_metrics = Journal(plan.metrics_file)
        self.owner_metrics = Journal(plan.data.budget.owner_metrics) if isinstance(plan.data, PrivateVotes) else None
        self.published: list[dict[str, Any]] = []
        self.uploads = checkpoints.Uploads()
        self.is_leased = plan.private_votes(stage) is not None
        self.train_set, self.validation_set = TokenStore(plan.train_tokens), TokenStore(plan.validation_tokens)
        self.model = self._load(plan.kind, plan.lora)
        # DP-SGD fine-tunes in a few large steps, and the usual momentum would lag by a third of them.
        momentum = 0.5 if plan.has_secret_text and stage.name == "sft" else 0.9
        weights = self.model.trainable.values()
        self.optimizer = torch.optim.AdamW(weights, betas=(momentum, 0.999), weight_decay=0.0, fused=True)
        self.method = self._method()
        # DP-SGD's bound rests on its own Poisson batches.
        if plan.related_batches and not plan.has_secret_text:
            related = related_order(self.train_set.pairs([row])[0] for row in range(len(self.train_set)))
            self.method.batch = RelatedBatches(related, plan.batch_size, plan.seed)
        public = public_pairs(load_tokenizer(stage.start), plan.max_length) if plan.kind.writes_text else None
        self.drift = Drift(self.model, public) if public else None
        self.first_step_notes: dict[str, float] = {}
        if stage.name == "dpo":
            self.objective = plan.objective(stage)
            self.up_share = self.method.up_share(self.train_set.second_won) if self.objective.takes_thumbs else 0.5
            has_point = self.objective.has_reference_point and self.method.may_tie_examples
            self.mismatched = Mismatched(self.train_set, plan.max_length) if has_point else None
            started = time.perf_counter()
            self._score_reference()
            release_gpu_memory()
            # With no reference, a language model has margins before it has learnt anything.
            has_margins = plan.kind.writes_text and not self.objective.needs_reference and len(self.validation_set)
            self.margins_at_start = self._held_out_margins() if has_margins else np.zeros(len(self.validation_set))
            self.first_step_notes["reference_seconds"] = time.perf_counter() - started

    def _load(self, kind: ModelKind, lora: Lora | None) -> ShardedModel:
        plan, start = self.plan, self.stage.start
        start = with_experts_stacked(start) if dist.get_world_size() > 1 else start
        dtype = DTYPES[plan.precision]
        torch.manual_seed(plan.seed)
        module = kind.start(start, "auto" if plan.packed else dtype, lora, packed=plan.packed)
        # Some architectures fix constants in the precision that they load in, as Gemma does its embeddings' scale.
        if any(own.is_floating_point() and own.dtype not in (dtype, torch.float32) for own in module.buffers()):
            torch.manual_seed(plan.seed)
            module = kind.start(start, dtype, lora, packed=plan.packed)
        return ShardedModel(module, self.device, dtype, plan.row_tokens, plan.activation_checkpointing, plan.quantize)

    def _method(self) -> Steps:
        return steps_for(self.plan, self.stage, self.model, len(self.train_set))

    def _score_reference(self) -> None:
        stage, needs_reference = self.stage, self.objective.needs_reference
        responses = 1 if self.objective.takes_thumbs else 2
        self.reference = torch.zeros(len(self.train_set), responses, device=self.device)
        self.validation_reference = torch.zeros(len(self.validation_set), responses, device=self.device)
        if not (needs_reference or stage.denoise):
            return
        # The teacher reads a language model, whatever is trained.
        model = self.model if self.plan.kind.writes_text else self._load(POLICY, None)
        with (
            closing(
                Reference(model, stage.start.identity, stage.reference_cache, self.progress, responses)
            ) as reference,
            tempfile.TemporaryFile() as file,
        ):
            shape = (len(self.train_set), feature_count(model))
            features = np.memmap(file, np.float32, "w+", shape=shape) if stage.denoise else None
            scores = reference.scores(self.train_set, self.method.first_visits(), "reference", features)
            if features is not None:
                votes = (self.train_set.second_won, self.plan.flips(self.plan.train_rows))
                self.method.labels = teach(features, *votes, folds_of(self.train_set), self.plan.described).labels
            if needs_reference:
                held_out = reference.scores(
                    self.validation_set, [np.arange(len(self.validation_set))], "reference, held out"
                )
                self.reference, self.validation_reference = scores, held_out
            if self.mismatched:
                visits = self.method.first_visits()
                self.mismatched_reference = reference.scores(self.mismatched, visits, "reference, mismatched")

    def run(self) -> None:
        try:
            self._take_steps()
            export(self.model, self.plan.kind.tokenizer(self.stage.start), self.stage.output)
        finally:
            # A checkpoint that is on its way is worth most if training has failed.
            self.uploads.wait()
            self.progress.close()
            self._flush_later()()

    def _take_steps(self) -> None:
        plan, stage = self.plan, self.stage
        done = checkpoints.restore(plan.checkpoints, stage.name, self.model, self.optimizer)
        if self.model.rank == 0:
            self.published = progress.rewind(plan.metrics_file, stage.steps_before + done)
        self.progress.report(stage.name, done, stage.steps)
        # Often enough for a curve, but never more than about a tenth of the time.
        validate_every = max(1, stage.steps // 8, math.ceil(3 * len(self.validation_set) / plan.batch_size))
        save_at = time.monotonic() + (0 if self.is_leased else CHECKPOINT_SECONDS)
        for step in steps_to_take(plan, stage, done, self.device):
            row = {"step": stage.steps_before + step, "stage": stage.name, **self._step(step)}
            row, self.first_step_notes = row | self.first_step_notes, {}
            is_due = step % validate_every == 0 and stage.steps - step >= validate_every // 2
            is_validated = stage.name == "dpo" and len(self.validation_set) and (is_due or step == stage.steps)
            if self.drift and (is_validated or step == stage.steps):
                row["perplexity_ratio"] = self.drift.perplexity_ratio()
            if is_validated:
                row |= self._validate()
            if is_validated and stage.denoise:
                row |= self._keep_the_best(step, row)
            self._publish(step, row)
            if step < stage.steps and self._checkpoint_is_due(step, save_at):
                started = time.monotonic()
                self._save(stage.name, step, self.optimizer)
                pause = (time.monotonic() - started) / LEASED_CHECKPOINT_SHARE if self.is_leased else math.inf
                save_at = time.monotonic() + min(pause, CHECKPOINT_SECONDS)
        self._flush_later()()

    def _save(self, name: str, step: int, optimizer: torch.optim.Optimizer | None) -> None:
        checkpoints.save(self.plan.checkpoints, name, step, self.model, optimizer, self.uploads, self._flush_later())

    def _keep_the_best(self, step: int, row: dict[str, Any]) -> dict[str, int]:
        """Save these weights if they are the best so far. At the last step, go back to the best if they are not."""
        is_last = step == self.stage.steps
        is_best = torch.tensor(is_worth_keeping(row, self.published), device=self.device)
        dist.broadcast(is_best, src=0)
        if is_best and not is_last:
            self._save(checkpoints.BEST, step, None)
        elif is_last and not is_best:
            self.uploads.wait()
            dist.barrier()
            if kept := checkpoints.restore(self.plan.checkpoints, checkpoints.BEST, self.model, None):
                return {"kept_step": self.stage.steps_before + kept}
        return {}

    def _flush_later(self) -> Callable[[], None]:
        """Start writing the metrics so far, and give a function that waits for them."""
        waits = [journal.flush_later() for journal in (self.public_metrics, self.owner_metrics) if journal]

        def wait_for_all() -> None:
            for wait in waits:
                wait()

        return wait_for_all

    def _publish(self, step: int, row: dict[str, Any]) -> None:
        if self.model.rank != 0:
            return
        if self.method.publishable is not None:
            assert self.owner_metrics
            self.owner_metrics.add(json.dumps(row))
            row = {name: value for name, value in row.items() if name in {"step", "stage", *self.method.publishable}}
        self.public_metrics.add(json.dumps(row))
        self.published.append(row)
        self.progress.report(
            self.stage.name, step, self.stage.steps, f"loss {row['loss']:.3f}" if "loss" in row else ""
        )

    def _checkpoint_is_due(self, step: int, save_at: float) -> bool:
        if self.plan.checkpoint_every:
            return step % self.plan.checkpoint_every == 0
        # Workers' clocks differ, so the first one's decides. Any worker that is still uploading puts it off.
        is_early = self.model.rank == 0 and time.monotonic() <= save_at
        objections = torch.tensor(int(is_early or self.uploads.is_busy), device=self.device)
        dist.all_reduce(objections)
        return not objections

    def _batch(self, rows: NDArray[np.int64]) -> tuple[list[TokenPair], Losses]:
        pairs, second_won = self.train_set.pairs(rows), self.train_set.second_won[rows]
        if self.stage.objective == "sft-chosen":
            pairs = [p.only(int(won)) for p, won in zip(pairs, second_won, strict=True)]
        point = self._reference_point(rows)

        def losses(indexes: list[int], log_probs: Tensor) -> Tensor:
            return self._losses(log_probs, rows[indexes], [pairs[index] for index in indexes], point)

        return pairs, losses

    def _reference_point(self, rows: NDArray[np.int64]) -> float:
        """KTO's estimate of the KL from the reference, over the whole batch. It reads no thumb."""
        if self.stage.name == "sft" or not self.mismatched:
            return 0.0
        return max(0.0, float((self.model.score(self.mismatched.pairs(rows)) - self.mismatched_reference[rows]).mean()))

    def _step(self, step: int) -> dict[str, float]:
        started, rows = time.perf_counter(), self.method.batch(step)
        figures = self.method.set_gradient(step, *self._batch(rows))
        learning_rate = self.optimizer.param_groups[0]["lr"] = learning_rate_at(step, self.stage)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return figures | {
            "learning_rate": learning_rate,
            "pairs_per_second": len(rows) / (time.perf_counter() - started),
            "peak_memory_bytes": progress.peak_memory(self.device.type == "cuda"),
        }

    def _losses(self, log_probs: Tensor, rows: NDArray[np.int64], pairs: list[TokenPair], point: float) -> Tensor:
        if not pairs:
            return log_probs.sum(dim=1)
        if self.stage.name == "sft":
            return sft_loss(log_probs, self._lengths(pairs))
        second_won = torch.tensor(self.train_set.second_won[rows], device=self.device)
        reference, lengths = self.reference[rows] + point, self._lengths(pairs)
        outcomes = self.objective.outcomes(log_probs, reference, lengths, second_won, self.plan.beta, self.up_share)
        return self.method.preference_losses(outcomes, second_won, rows)

    def _lengths(self, pairs: list[TokenPair]) -> Tensor:
        return torch.tensor([pair.lengths for pair in pairs], device=self.device)

    def _validate(self) -> dict[str, Any]:
        margins, flips = self._held_out_margins(), self.plan.flips(self.plan.validation_rows)
        prompts = self.plan.validation_prompts
        counted = {} if prompts is None else {"held_out_prompts": int(prompts.max()) + 1}
        if self.objective.takes_thumbs:
            return counted | thumb_metrics(margins, self.validation_set.second_won, flips)
        return counted | validation_metrics(margins, flips, self.margins_at_start, prompts)

    def _held_out_margins(self) -> NDArray[np.float64]:
        held_out = self.validation_set
        log_probs = torch.empty_like(self.validation_reference)
        for rows, pairs in in_related_parts(self.model, held_out, np.arange(len(held_out))):
            log_probs[rows] = score_sharing(self.model, pairs)
        second_won = torch.tensor(held_out.second_won, device=self.device)
        lengths = self._lengths(held_out.pairs(range(len(held_out))))
        h = self.objective.margins(log_probs, self.validation_reference, lengths, second_won, self.plan.beta)
        return h.double().cpu().numpy()
