"""One pair's gradient for one weight, whole or in a smaller form.

Each form gives the norms of some pieces that make it up, and adds itself to a float32 total under a factor, so one
backward pass serves for both. This is the book-keeping of Bu, Wang, Zha and Karypis (2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A ghost norm is a sum of terms that may cancel. Adding this share of their squares covers its
# rounding, so that a norm errs upwards.
_ALLOWANCE = 2e-6


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in float32, whatever the inputs are in."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left.float(), right.float())


@dataclass(frozen=True)
class Dense:
    """`values` has the weight's shape."""

    values: Tensor

    def norms(self) -> Tensor:
        # By rows: in one float32 sum of millions of squares, the later ones would be rounded away.
        return torch.linalg.vector_norm(self.values, dim=-1, dtype=torch.float32).flatten()

    def add_to(self, total: Tensor, factor: float) -> None:
        total.add_(self.values, alpha=factor)


@dataclass(frozen=True)
class Factored:
    """The gradient is leftᵀ·right. Both are [tokens, width]."""

    left: Tensor
    right: Tensor

    def norms(self) -> Tensor:
        terms = _product(self.left, self.left.T).mul_(_product(self.right, self.right.T))
        square = terms.sum(1).sum(dtype=torch.float64).clamp(min=0) + _ALLOWANCE * terms.trace()
        return square.sqrt().float()[None]

    def add_to(self, total: Tensor, factor: float) -> None:
        # The product is scaled, never a side: rounded to bfloat16, a scaled side is not the one that was measured.
        if self.left.is_cuda and self.left.dtype != torch.float32:
            torch.addmm(total, self.left.T, self.right, out_dtype=torch.float32, alpha=factor, out=total)
        else:
            total.addmm_(self.left.T.float(), self.right.float(), alpha=factor)


@dataclass(frozen=True)
class Stacked:
    """For experts' matrices that are stacked in one weight. An expert that saw no token is left out."""

    experts: dict[int, Factored]

    def norms(self) -> Tensor:
        return torch.cat([own.norms() for own in self.experts.values()])

    def add_to(self, total: Tensor, factor: float) -> None:
        for expert, own in self.experts.items():
            own.add_to(total[expert], factor)


@dataclass(frozen=True)
class Lookup:
    """An embedding's: `values[i]` is in row `ids[i]`. No id repeats."""

    ids: Tensor
    values: Tensor

    def norms(self) -> Tensor:
        return Dense(self.values).norms()

    def add_to(self, total: Tensor, factor: float) -> None:
        total.index_add_(0, self.ids, self.values, alpha=factor)


PairGradient = Dense | Factored | Stacked | Lookup


def of_lookup(ids: Tensor, grads: Tensor) -> Lookup:
    """Give an embedding's gradient. A token that the pair repeats adds up before its norm is taken."""
    distinct, places = ids.unique(return_inverse=True)
    values = grads.new_zeros(len(distinct), grads.shape[1], dtype=torch.float32)
    return Lookup(distinct, values.index_add_(0, places, grads.float()))


def of_sum(uses: Sequence[PairGradient], weight: Tensor) -> PairGradient:
    """For a weight that may be used in several places, as a tied one is. The norm of a sum is not its terms'."""
    if len(uses) == 1:
        return uses[0]
    whole = next((use for use in uses if isinstance(use, Dense)), None)
    total = whole.values.float() if whole else torch.zeros(weight.shape, device=weight.device)
    for use in uses:
        if use is not whole:
            use.add_to(total, 1)
    return Dense(total)


def norm(gradients: Sequence[PairGradient]) -> Tensor:
    """Give the norm of a pair's whole gradient, in float64."""
    return torch.linalg.vector_norm(torch.cat([own.norms() for own in gradients]), dtype=torch.float64)
