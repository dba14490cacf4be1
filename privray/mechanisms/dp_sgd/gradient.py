"""DP-SGD's gradient, over any number of workers: clip each pair's whole, add them up, add the noise.

The noise covers a sum that one record moves by at most the clip norm. Clipping bounds the record's
own term. The other terms must not move at all, but a kernel's rounding follows the shapes that it is
given, and in bfloat16 that has moved the sum by 2.7 clip norms. So each pair has its passes to itself,
the reference's included, in every precision, on a worker that no other pair has a say in. So too, no
pair competes with another for an expert's capacity. A router's balancing loss is no part of any loss here.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from privray.mechanisms.dp_sgd.hooks import GradientHooks
from privray.mechanisms.dp_sgd.pair_gradients import PairGradient, norm
from privray.models.packing import TokenPair
from privray.models.sharding import ShardedModel, local

if TYPE_CHECKING:
    from privray.privacy.noise import Noise

# (indexes into the batch, their log-probabilities) → one loss for each, which depends on that pair alone.
Losses = Callable[[list[int], Tensor], Tensor]

# Pairs are clipped to this share of the clip norm. The rest is room for float32's rounding, in a norm and in the sum.
CLIPPED_SHARE = 0.999
# A weight this small is always summed on each worker.
_SMALL = 1 << 18


class PrivateGradient:
    """Make it before `model` scores any pair. Every method is collective.

    A pair's norm and its term of the sum come from the same tensors, kept from one backward pass. So
    the bound does not need a second pass to repeat the first, under activation checkpointing either.

    A pair needs its own kernels, but not its own communication. `spare_bytes` go to holding gathered weights, and then
    to summing whole gradients on this worker, so that both travel once a step. All workers must give the same number.
    """

    def __init__(
        self,
        model: ShardedModel,
        clip_norm: float,
        noise_multiplier: float,
        *,
        only_opacus: bool = False,
        spare_bytes: int = 0,
    ) -> None:
        self.model, self._clip_norm, self._noise_std = model, clip_norm, noise_multiplier * clip_norm
        self._hooks = GradientHooks(model.policy, only_opacus=only_opacus)
        model.one_pair_a_pass = True
        room, self._summed_here = model.keep_gathered(spare_bytes), set[str]()
        for name, weight in sorted(model.trainable.items(), key=lambda item: item[1].numel()):
            if model.workers == 1 or weight.numel() <= _SMALL or 4 * weight.numel() <= room:
                self._summed_here.add(name)
                room -= 4 * weight.numel()
        # A caller's TF32 would leave norms, and the terms that they measure, with three good digits.
        torch.set_float32_matmul_precision("highest")

    def set(self, pairs: Sequence[TokenPair], losses: Losses, noise: "Noise", batch_size: int) -> tuple[Tensor, Tensor]:
        """Set each weight's `grad` to the noisy sum over `batch_size`. A non-finite gradient counts as zero.

        `noise` is this worker's own, and new. Gives the losses and norms of this worker's pairs, which have no noise.
        """
        totals = {name: torch.zeros_like(weight) for name, weight in self.model.trainable.items()}
        unsent = {
            name: local(total) if self.model.workers == 1 else torch.zeros(total.shape, device=self.model.device)
            for name, total in totals.items()
            if name in self._summed_here
        }
        seen = [self._add_clipped(pairs, indexes, losses, totals, unsent) for indexes in self.model.shares(pairs)]
        self.model.release()
        for name, weight in self.model.trainable.items():
            if self.model.workers > 1 and name in unsent:
                _exchange(unsent.pop(name), totals[name])
            # Shards do not overlap, so each coordinate gets its noise once, however many workers there are.
            noise.add_gaussian(local(totals[name]), self._noise_std)
            weight.grad = totals[name].div_(batch_size)
        return torch.cat([loss for loss, _ in seen]), torch.cat([length for _, length in seen])

    def norms(self, pairs: Sequence[TokenPair], losses: Losses) -> Tensor:
        """For audits: each pair's norm before clipping, or zero if another worker has it. No `grad` is set."""
        norms = torch.zeros(len(pairs), dtype=torch.float64, device=self.model.device)
        for indexes in self.model.shares(pairs):
            norms[indexes] = self._backward(pairs, indexes, losses)[2]
        self.model.release()
        return norms

    def _backward(
        self, pairs: Sequence[TokenPair], indexes: list[int], losses: Losses
    ) -> tuple[Tensor, dict[str, PairGradient], Tensor]:
        with torch.autocast(self.model.device.type, enabled=False):
            loss = losses(indexes, self.model.run(pairs, indexes))
            gradients = self._hooks.backward(loss.sum())
            return loss.detach(), gradients, norm(list(gradients.values()))

    def _add_clipped(
        self,
        pairs: Sequence[TokenPair],
        indexes: list[int],
        losses: Losses,
        totals: dict[str, Tensor],
        unsent: dict[str, Tensor],
    ) -> tuple[Tensor, Tensor]:
        loss, gradients, length = self._backward(pairs, indexes, losses)
        size, limit = float(length), CLIPPED_SHARE * self._clip_norm
        if not indexes or not math.isfinite(size):
            gradients.clear()
        # In one order on every worker, whichever weights its pair happened to use.
        for name, total in totals.items():
            own = unsent[name] if name in unsent else torch.zeros(total.shape, device=self.model.device)
            if name in gradients:
                gradients.pop(name).add_to(own, limit / max(size, limit))
            if name not in unsent:
                _exchange(own, total)
        return loss, length.expand(len(indexes))


def _exchange(own: Tensor, total: Tensor) -> None:
    """Add every worker's whole tensor to the sharded `total`, in float32."""
    assert isinstance(total, DTensor)
    summed = DTensor.from_local(own, total.device_mesh, [Partial()]).redistribute(placements=total.placements)
    local(total).add_(local(summed))
