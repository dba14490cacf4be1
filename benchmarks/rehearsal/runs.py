"""One stage of training on the pretend device, by PrivRay's own loop or as a padded step like TRL's."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AutoConfig

from benchmarks.rehearsal import costs
from benchmarks.rehearsal.costs import TIMELINE
from benchmarks.rehearsal.device import BYTES, CUDA, DEVICE, pretend
from benchmarks.sizes import settings_of
from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods import METHODS, Votes
from privray.models import nf4  # noqa: F401  (bitsandbytes would look for CUDA's libraries after `pretend`.)
from privray.models.head import Squash, token_log_probs
from privray.models.lora import Lora
from privray.models.packing import TokenPair, share_singly
from privray.models.policy import Policy
from privray.models.scoring import score
from privray.models.sharding import ShardedModel
from privray.models.sizing import ModelSize, PassShape
from privray.models.source import ModelSource
from privray.models.token_store import write_tokens
from privray.privacy import noise
from privray.training import checkpoints, loop
from privray.training.plan import PrivateVotes, ReleasedVotes, Stage, StepBudget, TrainingPlan, UnprotectedVotes
from tests import tiny

pretend()
ROW_TOKENS, MAX_LENGTH = 8192, 1024


@dataclass(frozen=True)
class Case:
    """`adapter` is none, lora or qlora. A `method` of trl takes `micro_batch` pairs a pass, padded."""

    size: str
    method: str = "privdpo"
    workers: int = 8
    adapter: str = "none"
    batch_size: int = 64
    objective: str = "dpo"
    kind: str = "policy"
    recompute: bool | None = None
    micro_batch: int = 2
    # Lengths are multiplied by this, and then cut to the limit.
    scale: float = 1
    # Take two steps through the whole loop, with its teacher, checkpoint and export. This needs a small model.
    whole: bool = False
    # Then score answers on one device, as a round does to measure its KL. Writing them is not rehearsed.
    scores_answers: bool = False


def made_up_pairs(count: int, vocabulary: int, scale: float) -> list[TokenPair]:
    """At a `scale` of 1, prompts have 200 tokens on average, of which all share 24, and responses have 300."""
    rng = np.random.default_rng(0)

    def text(mean: float, most: int) -> Any:
        length = np.clip(scale * mean * rng.lognormal(-0.18, 0.6), 2, most)
        return rng.integers(vocabulary, size=int(length), dtype=np.int32)

    template = np.arange(24, dtype=np.int32)
    prompts = [np.concatenate([template, text(176, 576)]) for _ in range(count)]
    return [TokenPair(own, (text(300, MAX_LENGTH - len(own)), text(300, MAX_LENGTH - len(own)))) for own in prompts]


def _config(case: Case) -> Any:
    return AutoConfig.for_model(**settings_of(case.size), max_position_embeddings=32_768, tie_word_embeddings=False)


def _sizing(case: Case) -> tuple[ModelSize, PassShape]:
    shape = PassShape(case.workers, 0 if case.adapter == "none" else 16, 2, ROW_TOKENS, case.adapter == "qlora")
    return ModelSize.of(_config(case)), shape.for_dp_sgd(MAX_LENGTH) if case.method == "dp-sgd" else shape


def _plan(case: Case, folder: Path) -> TrainingPlan:
    config = _config(case)
    config.save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    method, rows = METHODS.get(case.method, METHODS["dpo"]), case.batch_size
    pairs = made_up_pairs(rows, config.vocab_size, case.scale)
    is_single = case.objective in ("kto", "sft-chosen")
    write_tokens(folder / "tokens", ((pair.only(0), False) if is_single else (pair, False) for pair in pairs))
    steps = 2 if case.whole else 1
    data: Any = ReleasedVotes(folder, np.full(rows, 0.27 if method.trains_on is Votes.RELEASED else 0))
    if method.trains_on is Votes.PRIVATE:
        sampled = DpSgdPlan(1, 1e-5, 1, 1, steps, 0.1, rows, False)
        mechanism = sampled if method.protects_text else CoefficientPlan(method.name, VotePlan(1), steps, steps)
        data = PrivateVotes(folder, mechanism, StepBudget("", "", folder / "owner"), folder)
    elif not method.is_private:
        data = UnprotectedVotes(folder)
    lora, base = (
        None if case.adapter == "none" else Lora(),
        ModelSource(str(folder / "base"), "made up", folder / "base"),
    )
    size, shape = _sizing(case)
    recompute, spare = size.fit(shape, BYTES, case.recompute)
    is_taught = case.whole and bool(method.correction) and not is_single
    held_out = np.arange(rows if case.whole and method.trains_on is not Votes.PRIVATE else 0)
    correction = None if is_taught else method.correction
    return TrainingPlan(
        data=data,
        train_rows=np.arange(rows),
        validation_rows=held_out,
        stages=(Stage(case.objective, base, folder / "model", steps, 0, 1e-6, None, correction, is_taught),),
        train_tokens=(folder / "tokens",),
        validation_tokens=(folder / "tokens",) if len(held_out) else (),
        out=folder,
        progress_file=folder / "progress",
        batch_size=rows,
        beta=0.1,
        max_length=MAX_LENGTH,
        seed=0,
        lora=lora,
        packed=case.method != "trl",
        precision="bf16",
        row_tokens=ROW_TOKENS,
        activation_checkpointing=recompute,
        checkpoint_every=1,
        model_kind=case.kind,
        quantize="nf4" if case.adapter == "qlora" else None,
        spare_bytes=spare,
    )


def _without_weights(kind: Any, source: ModelSource, config: Any, **options: Any) -> Any:
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.bfloat16)
    return (model, {"missing_keys": []}) if options.get("output_loading_info") else model


def _in_host_memory(policy: Policy) -> Policy:
    """Give the model's shapes the look of weights in host memory, as if they were mapped from its files."""
    for layer in policy.modules():
        for name, weight in layer.named_parameters(recurse=False):
            layer._parameters[name] = DEVICE.like(weight, "cpu").requires_grad_(weight.requires_grad)
            layer._parameters[name]._is_param = True
        for name, buffer in layer.named_buffers(recurse=False):
            layer._buffers[name] = DEVICE.like(buffer, "cpu")
    return policy


def _sharded(policy: Policy, *rest: Any) -> ShardedModel:
    _in_host_memory(policy)
    with DEVICE:
        return ShardedModel(policy, *rest)


def _on_one_device(plan: TrainingPlan) -> Policy:
    with _disable_current_modes():
        policy = _in_host_memory(plan.kind.start(plan.stages[0].start, "auto", plan.lora, packed=True))
    return policy.to(CUDA)


class _CipherThreads:
    """Stands in for the threads that draw noise ahead. A block is ready when so many cores would have made it."""

    def __init__(self, _: int) -> None:
        self._ready_at = TIMELINE.host

    def submit(self, _: Any, __: int, size: int) -> Any:
        self._ready_at += 8 * size / (costs.CIPHER * costs.CORES_A_GPU)
        return SimpleNamespace(result=partial(_block_at, self._ready_at, size))

    def shutdown(self, wait: bool) -> None:
        pass


def _block_at(ready_at: float, size: int) -> Any:
    TIMELINE.host = max(TIMELINE.host, ready_at)
    tails = np.arange(round(size * noise.TAILS))
    return noise._Block(np.zeros(size, np.int64), tails, np.ones(len(tails)))


def _block_now(_: noise.Noise, size: int) -> Any:
    return _block_at(TIMELINE.host + 8 * size / costs.CIPHER, size)


@contextmanager
def _stage(case: Case) -> Iterator[TrainingPlan]:
    stand_ins: dict[str, Any] = {
        "privray.models.loading.from_files": _without_weights,
        "privray.models.reward_model.from_files": _without_weights,
        "privray.training.loop.ShardedModel": _sharded,
        "privray.training.loop.steps_to_take": lambda plan, stage, *_: range(1, stage.steps + 1),
        "privray.privacy.noise.ThreadPoolExecutor": _CipherThreads,
        "privray.privacy.noise.Noise._block": _block_now,
    }
    with ExitStack() as held:
        for name, stand_in in stand_ins.items():
            held.enter_context(patch(name, stand_in))
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=case.workers)
        held.callback(dist.destroy_process_group)
        yield _plan(case, Path(held.enter_context(tempfile.TemporaryDirectory())))


class _Run(loop.StageRun):
    """It loads outside the device, where peft and transformers work on real tensors, and measures each step."""

    def __init__(self, case: Case, plan: TrainingPlan) -> None:
        self._case, self.figures = case, {}
        with DEVICE:
            super().__init__(plan, plan.stages[0], CUDA)

    def _load(self, *given: Any) -> ShardedModel:
        with _disable_current_modes():
            return super()._load(*given)

    def _score_reference(self) -> None:
        if self._case.whole:
            super()._score_reference()
        else:
            self.reference = torch.zeros(len(self.train_set), 2, device=CUDA)

    def _step(self, step: int) -> dict[str, float]:
        # AdamW's moments are there from the second step on.
        checkpoints._state(self.model, self.optimizer)
        with DEVICE.measuring() as self.figures:
            return _padded_step(self, self._case.micro_batch) if self._case.method == "trl" else super()._step(step)


def rehearse(case: Case) -> dict[str, Any]:
    """Give the figures of the first worker's last step."""
    gc.collect()
    with _stage(case) as plan:
        before, run = DEVICE.in_use, _Run(case, plan)
        pairs = run.train_set.pairs(range(case.batch_size))
        if METHODS.get(case.method, METHODS["dpo"]).protects_text:
            _follow_the_slowest(run, pairs)
        with DEVICE:
            run.run() if case.whole else run._step(1)
            if case.scores_answers:
                score(_on_one_device(plan), pairs)
        files = sorted(path.name for path in plan.out.glob("*/*") if path.parent.name in ("model", "checkpoints"))
        weights = {"weights": sum(own.numel() for own in run.model.policy.parameters())}
        weights["trained"] = sum(own.numel() for own in run.model.trainable.values())
        padded = -(-case.batch_size // case.workers // case.micro_batch)
        sizes = {
            "passes": padded if case.method == "trl" else len(run.model.shares(pairs)),
            "tokens": sum(pair.size for pair in pairs),
        }
        size, shape = _sizing(case)
        settings = {"forecast_bytes": size.to_train(shape, plan.activation_checkpointing)}
        each = sizes["tokens"] / case.batch_size
        settings["forecast_seconds"] = size.seconds_a_step(shape, plan.activation_checkpointing, case.batch_size, each)
        settings |= {"recompute": plan.activation_checkpointing, "files": files}
        return run.figures | {"peak_bytes": run.figures["peak_bytes"] - before} | weights | sizes | settings


def _follow_the_slowest(run: _Run, pairs: list[TokenPair]) -> None:
    """Under DP-SGD a pair's own tokens choose its worker, so loads are uneven, and a step waits for the largest."""
    shares = share_singly(pairs, run.model.workers)
    slowest = max(shares, key=lambda own: sum(400 + pairs[index].size for one in own for index in one))
    run.model.shares = lambda given: slowest if len(given) == len(pairs) else share_singly(given, run.model.workers)[0]


def _padded_step(run: _Run, micro_batch: int) -> dict[str, float]:
    """TRL's step under FSDP2, with its reference precomputed: each response follows its own copy of the prompt.

    TRL's fused head needs Triton, so PrivRay's stands in. Its metrics, which cost a dozen syncs a pass, are left out.
    """
    own = run.train_set.pairs(range(0, len(run.train_set), run.model.workers))
    run.model.policy.forward = partial(_padded_log_probs, run.model.policy.causal_lm)
    with patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention):
        for start in range(0, len(own), micro_batch):
            margins = run.model.policy(own[start : start + micro_batch]).diff(dim=1)
            torch.nn.functional.logsigmoid(margins).mean().neg().backward()
    torch.nn.utils.clip_grad_norm_(run.model.trainable.values(), 1.0)
    run.optimizer.step()
    run.optimizer.zero_grad()
    return {}


def _padded_log_probs(lm: Any, pairs: list[TokenPair]) -> torch.Tensor:
    texts = [(len(pair.prompt), np.concatenate([pair.prompt, one])) for pair in pairs for one in pair.responses]
    width = max(len(text) for _, text in texts)
    tokens = torch.tensor(np.array([np.pad(text, (0, width - len(text))) for _, text in texts], np.int64), device=CUDA)
    scored = np.concatenate([n * width + np.arange(start - 1, len(text) - 1) for n, (start, text) in enumerate(texts)])
    places = torch.as_tensor(scored, device=CUDA)
    hidden = lm.model(input_ids=tokens, use_cache=False).last_hidden_state.flatten(0, 1)[places]
    rows = torch.arange(len(scored), device=CUDA)
    each = token_log_probs(hidden, lm.lm_head, Squash(), rows, tokens.flatten()[places + 1])
    return each.new_zeros(len(texts)).index_add(0, places // width, each).view(-1, 2).clone()


def _fused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: Any) -> torch.Tensor:
    """torch's CPU build cannot choose among CUDA's kernels, and would spell attention out."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=True)[0]
