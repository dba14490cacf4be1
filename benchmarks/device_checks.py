"""What `core` checks before it times anything: that this device's kernels give the right numbers."""

import copy
import traceback
from collections.abc import Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from privray.mechanisms.dp_sgd.gradient import PrivateGradient
from privray.models.packing import TokenPair
from privray.models.policy import VOCABULARY, Policy, miniature
from privray.models.sharding import ShardedModel, whole
from privray.objectives.losses import dpo_loss
from tests import leave_one_out, tiny

# Heads of 64, 128 and 256, grouped heads, windows, caps, sinks and experts.
FAMILIES = ("qwen3", "gemma2", "gemma3_text", "gpt_oss")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def against_naive(device: torch.device) -> Iterator[tuple[str, bool, str]]:
    """A prefix tree's log-probabilities and gradients, beside the model's own on a CPU in float32, a text at a time."""
    pairs = [
        TokenPair(pair.prompt % VOCABULARY, tuple(response % VOCABULARY for response in pair.responses))
        for pair in tiny.random_tree(6, seed=0)
    ]
    for name, lora in product(FAMILIES, (False, True)):
        model = miniature(AutoConfig.for_model(name, num_hidden_layers=2))
        model = tiny.with_lora(model) if lora else model
        expected = tiny.naive_log_probs(model, pairs)
        naive = (expected.detach(), _flat(tiny.gradients(model, expected.sum()).values()))
        for precision, dtype in DTYPES.items():
            errors = _errors(model, pairs, naive, device, dtype, packed=True)
            # In bf16 the yardstick is what the model's own forward pass loses.
            own = _errors(model, pairs, naive, device, dtype, packed=False) if precision == "bf16" else None
            limits = [3 * error + 0.01 for error in own] if own else [1e-4, 1e-3]
            is_right = all(error <= limit for error, limit in zip(errors, limits, strict=True))
            found = "log-probabilities off by {:.0e} and gradients by {:.0e}".format(*errors)
            yield f"{name}, {precision}{', LoRA' * lora}", is_right, found


def _flat(tensors: Any) -> Tensor:
    return torch.cat([whole(tensor).flatten().cpu() for tensor in tensors])


def _errors(
    model: Any, pairs: list[TokenPair], naive: Any, device: torch.device, dtype: torch.dtype, *, packed: bool
) -> list[float]:
    sharded = ShardedModel(Policy(copy.deepcopy(model), packed=packed), device, dtype, 8192, packed)
    scores = sharded.score(pairs).cpu()
    for _, log_probs in sharded.passes(pairs):
        log_probs.sum().backward()
    found = (scores, _flat(weight.grad for weight in sharded.trainable.values()))
    return [float((own - right).norm() / right.norm()) for own, right in zip(found, naive, strict=True)]


def leaving_one_out(device: torch.device, cases: list[leave_one_out.Case]) -> Iterator[tuple[str, bool, str]]:
    """One pair moves DP-SGD's sum by its own clipped term, and by nothing else."""
    # Atomic additions round differently at each call, whatever the data. That would hide what one pair does.
    torch.use_deterministic_algorithms(True)
    try:
        for case in cases:
            try:
                leave_one_out.check(_clipped_sum(case, device))
            except AssertionError as error:
                yield f"leaving one out, {case}", False, traceback.format_exception(error)[-2].strip()
            else:
                yield f"leaving one out, {case}", True, "within the clip norm, and no other pair's term moved"
    finally:
        torch.use_deterministic_algorithms(False)


def _clipped_sum(case: leave_one_out.Case, device: torch.device) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(leave_one_out.MODEL, dtype=DTYPES[case.precision])
    policy = Policy(tiny.with_lora(model) if case.lora else model, packed=case.packed)
    sharded = ShardedModel(policy, device, DTYPES[case.precision], 8192, case.checkpointing)
    clipper, no_noise = PrivateGradient(sharded, leave_one_out.CLIP_NORM, 1), SimpleNamespace(add_gaussian=lambda *_: 0)

    def sum_of(pairs: list[TokenPair]) -> Tensor:
        reference = sharded.score(pairs)
        clipper.set(pairs, lambda own, found: dpo_loss(0.1 * (found - reference[own]).diff()[:, 0], 0.1), no_noise, 1)
        return leave_one_out.flat(whole(weight.grad).cpu() for weight in sharded.trainable.values())

    return sum_of
