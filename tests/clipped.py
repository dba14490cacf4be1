"""Clipping's slow, obvious twin: a plain loop over pairs."""

from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

from privray.mechanisms.dp_sgd.gradient import CLIPPED_SHARE, PrivateGradient
from privray.models.policy import Policy
from privray.models.sharding import ShardedModel, whole
from privray.objectives.losses import dpo_loss
from tests import families, leave_one_out, tiny

# Values of `operations._DENSE_BONUS` that force each form of a gradient.
FORMS = {"ghost": 0, "whole": 1e9}
NO_NOISE = SimpleNamespace(add_gaussian=lambda tensor, std: None)


def loss_of(log_probs):
    """DPO's against a reference of zeros, or SFT's if there is one response."""
    return dpo_loss(0.1 * (log_probs[:, 0] - log_probs[:, 1]), 0.1) if log_probs.shape[1] == 2 else -log_probs[:, 0]


def build(name, lora=False, **changes):
    model = (tiny if name in tiny.CONFIGS else families).model(name, **changes)
    return tiny.with_lora(model) if lora else model


def norm_of(tensors):
    return float(sum(tensor.double().square().sum() for tensor in tensors.values()) ** 0.5)


def plain_sum(model, pairs):
    """The clipped sum, each pair's norm, and the clip norm, which is set so that some pairs pass it and some not."""
    each = [tiny.gradients(model, loss_of(tiny.naive_log_probs(model, [pair])).sum()) for pair in pairs]
    norms = [norm_of(gradient) for gradient in each]
    clip_norm = 0.9 * sorted(norms)[len(norms) // 2]
    factors = [min(1, CLIPPED_SHARE * clip_norm / norm) if norm else 1 for norm in norms]
    total = {name: sum(f * gradient[name] for f, gradient in zip(factors, each, strict=True)) for name in each[0]}
    return total, norms, clip_norm


def clipper_for(
    model, clip_norm, *, packed=True, opacus=False, recompute=False, dtype=torch.float32, row_tokens=60, spare_bytes=0
):
    device = torch.device("cuda" if torch.distributed.get_backend() == "nccl" else "cpu")
    sharded = ShardedModel(Policy(model, packed=packed and not opacus), device, dtype, row_tokens, recompute)
    return PrivateGradient(sharded, clip_norm, 1, only_opacus=opacus, spare_bytes=spare_bytes)


def clipped_sum(clipper, pairs, losses=lambda _, log_probs: loss_of(log_probs)):
    clipper.set(pairs, losses, NO_NOISE, 1)
    return {name: whole(weight.grad).cpu() for name, weight in clipper.model.trainable.items()}


def check(name, lora=False, count=6, tolerance=1e-4, changes=None, **settings):
    pairs = tiny.random_pairs(count, seed=1)
    expected, _, clip_norm = plain_sum(build(name, lora, **changes or {}), pairs)
    clipper = clipper_for(build(name, lora, **changes or {}), clip_norm, packed=name in tiny.PACKED, **settings)
    tiny.assert_same(clipped_sum(clipper, pairs), expected, tolerance)


def pretrained_sum(case):
    """For `leave_one_out.check`, from the parts that the loop is made of, which need few packages."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[case.precision]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(leave_one_out.MODEL, dtype=dtype)
    settings = {"packed": case.packed, "recompute": case.checkpointing, "dtype": dtype, "row_tokens": 8192}
    return sum_with_reference(
        clipper_for(tiny.with_lora(model) if case.lora else model, leave_one_out.CLIP_NORM, **settings)
    )


def sum_with_reference(clipper):
    def sum_of(pairs):
        reference = clipper.model.score(pairs)
        # Steep enough that every pair is clipped.
        sums = clipped_sum(clipper, pairs, lambda indexes, log_probs: 16 * loss_of(log_probs - reference[indexes]))
        return leave_one_out.flat(sums.values())

    return sum_of
