"""The sum of a batch's gradients, each pair's clipped whole, over any number of workers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from privray.mechanisms.pair_gradients import PairGradients, squared_norms
from privray.mechanisms.taps import Taps
from privray.models.packing import TokenPair
from privray.training.sharding import ShardedModel, local

# (indexes into the batch, their log-probabilities) → one loss for each, which depends on that pair alone.
Losses = Callable[[list[int], Tensor], Tensor]

# Norms are exact to about 1e-6, so clipping a little short keeps every pair inside the bound.
_MARGIN = 1 + 1e-5
# A weight this small is summed on each worker, and exchanged once a step and not once a row.
_SMALL = 1 << 18


class Clipper:
    """Adding a pair to a batch moves the sum by at most `clip_norm`. A non-finite gradient counts as zero.

    What the norms were computed from is kept until the row's backward pass ends, and gives the sum.
    That would undo activation checkpointing, so under it a packed row runs twice and keeps nothing.
    """

    def __init__(self, model: ShardedModel, clip_norm: float, *, only_opacus: bool = False) -> None:
        self.model, self.clip_norm = model, clip_norm
        self._taps = Taps(model.scorer, only_opacus=only_opacus)
        self._runs_twice = model.recompute and model.scorer.packed
        self._unsent: dict[str, Tensor] = {}
        if not model.scorer.packed:
            model.row_tokens = 1

    def sum_into_grads(self, pairs: Sequence[TokenPair], losses: Losses) -> tuple[Tensor, Tensor]:
        """Set each weight's `grad`. Gives the losses and norms of this worker's pairs, which are not private."""
        for name, weight in self.model.trainable.items():
            weight.grad = torch.zeros_like(weight)
            if self.model.workers > 1 and weight.numel() <= _SMALL:
                self._unsent[name] = torch.zeros(weight.shape, device=self.model.device)
        seen = [self._add_row(pairs, indexes, losses) for indexes in self.model.shares(pairs)]
        for name in list(self._unsent):
            self._exchange(name, self._unsent.pop(name))
        return torch.cat([loss for loss, _ in seen]), torch.cat([norms for _, norms in seen])

    def _add_row(self, pairs: Sequence[TokenPair], indexes: list[int], losses: Losses) -> tuple[Tensor, Tensor]:
        ones = torch.ones(max(len(indexes), 1), device=self.model.device)
        squares = torch.zeros_like(ones, dtype=torch.float64)
        book: dict[str, list[PairGradients]] = defaultdict(list)

        def hear(name: str, gradients: PairGradients) -> None:
            if self._runs_twice and name not in self._taps.tied:
                squares.add_(gradients.squared_norms())
            else:
                book[name].append(gradients)

        loss = losses(indexes, self.model.run(pairs, indexes))
        self._taps.backward(loss.sum(), hear)
        for name, uses in book.items():
            squares.add_(squared_norms(uses, self.model.trainable[name].shape, ones))
        norms = squares.sqrt()
        factors = (self.clip_norm / (norms * _MARGIN)).clamp(max=1).nan_to_num(0).float()
        add = partial(self._add, factors, bool(norms.isfinite().all()))
        if self._runs_twice:
            book.clear()
            self._taps.backward(losses(indexes, self.model.run(pairs, indexes)).sum(), add)
        else:
            # In one order on every worker, whichever weights its row happened to use.
            for name in self.model.trainable:
                add(name, *book.pop(name, ()))
        return loss.detach(), norms[: len(indexes)]

    def _add(self, factors: Tensor, all_finite: bool, name: str, *uses: PairGradients) -> None:
        weight = self.model.trainable[name]
        assert weight.grad is not None
        total = local(weight.grad) if self.model.workers == 1 else self._unsent.get(name)
        is_sent_now = total is None
        total = factors.new_zeros(weight.shape) if total is None else total
        for use in uses:
            # A factor of zero would not get rid of a NaN.
            (use if all_finite else use.finite()).add_to(total, factors)
        if is_sent_now:
            self._exchange(name, total)

    def _exchange(self, name: str, total: Tensor) -> None:
        grad = self.model.trainable[name].grad
        assert isinstance(grad, DTensor)
        summed = DTensor.from_local(total, grad.device_mesh, [Partial()]).redistribute(placements=grad.placements)
        local(grad).add_(local(summed))
