"""One weight's gradient for each pair of a row, held in whichever form is smallest.

Each form gives the pairs' squared norms, and adds the pairs up under given factors, so one backward
pass serves for both. This is the book-keeping of Bu, Wang, Zha and Karypis (2023), on packed rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A ghost norm is a sum of terms that may cancel. Adding this share of their squares covers its
# rounding, and that of scaling one factor in bfloat16, so that a norm errs upwards.
_ALLOWANCE = 2e-6
# Whole gradients need no Gram matrices, so they are worth this much more memory than their factors.
_DENSE_BONUS = 1.5


def _product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """In float32, whatever the inputs are in."""
    if left.is_cuda and left.dtype != torch.float32:
        product = torch.mm(left, right, out_dtype=torch.float32)
        return product if out is None else out.copy_(product)
    return torch.mm(left.float(), right.float(), out=out)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _owners(counts: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device)


@dataclass(frozen=True)
class Dense:
    """`values` is float32 [pairs, *the weight's shape]."""

    values: Tensor

    def squared_norms(self) -> Tensor:
        rows = torch.linalg.vector_norm(self.values, dim=-1)
        return rows.double().square().reshape(len(self.values), -1).sum(1)

    def rows(self, pair: int, ids: Tensor) -> Tensor:
        return self.values[pair, ids]

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.view(-1).addmv_(self.values.reshape(len(factors), -1).T, factors)

    def finite(self) -> "Dense":
        return Dense(_finite(self.values))


@dataclass(frozen=True)
class Factored:
    """A pair's gradient is leftᵀ·right over its tokens. `counts` has each pair's tokens, in order."""

    left: Tensor
    right: Tensor
    counts: list[int]

    def squared_norms(self) -> Tensor:
        norms = []
        for left, right in zip(self.left.split(self.counts), self.right.split(self.counts), strict=True):
            terms = _product(left, left.T).mul_(_product(right, right.T))
            norms.append(terms.sum(1).sum(dtype=torch.float64).clamp(min=0) + _ALLOWANCE * terms.trace())
        return torch.stack(norms)

    def rows(self, pair: int, ids: Tensor) -> Tensor:
        left, right = (side.split(self.counts)[pair] for side in (self.left, self.right))
        return _product(left[:, ids].T, right)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        left, right, scale = self.left, self.right, factors[_owners(self.counts, factors.device), None]
        if left.shape[1] < right.shape[1]:
            left = (left * scale).to(left.dtype)
        else:
            right = (right * scale).to(right.dtype)
        if left.dtype == torch.float32:
            total.addmm_(left.T, right)
        else:
            total.add_(_product(left.T, right))

    def finite(self) -> "Factored":
        return Factored(_finite(self.left), _finite(self.right), self.counts)


@dataclass(frozen=True)
class Lookup:
    """An embedding's: pair `owners[i]` has `values[i]` in row `ids[i]`. Sorted by pair, with no repeats."""

    owners: Tensor
    ids: Tensor
    values: Tensor
    pairs: int

    def squared_norms(self) -> Tensor:
        squares = self.values.square().sum(1).double()
        return squares.new_zeros(self.pairs).index_add_(0, self.owners, squares)

    def inner_products(self, other: Dense | Factored) -> Tensor:
        counts = self.owners.bincount(minlength=self.pairs).tolist()
        own = enumerate(zip(self.ids.split(counts), self.values.split(counts), strict=True))
        return torch.stack([(other.rows(pair, ids) * values).sum(dtype=torch.float64) for pair, (ids, values) in own])

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.index_add_(0, self.ids, self.values * factors[self.owners, None])

    def finite(self) -> "Lookup":
        return Lookup(self.owners, self.ids, _finite(self.values), self.pairs)


PairGradients = Dense | Factored | Lookup


def of_product(left: Tensor, right: Tensor, counts: list[int]) -> Dense | Factored:
    """For a weight of shape [left's width, right's width]. Both are [tokens, width]."""
    shape = (len(counts), left.shape[1], right.shape[1])
    if 4 * shape[0] * shape[1] * shape[2] > _DENSE_BONUS * (left.nbytes + right.nbytes):
        return Factored(left, right, counts)
    values = left.new_empty(shape, dtype=torch.float32)
    for own_left, own_right, out in zip(left.split(counts), right.split(counts), values, strict=True):
        _product(own_left.T, own_right, out)
    return Dense(values)


def of_sum(terms: Tensor, counts: list[int]) -> Dense:
    """For a bias or a scale, whose gradient is the sum of `terms`, [tokens, …, width], over all but the width."""
    return Dense(torch.stack([own.flatten(0, -2).sum(0, dtype=torch.float32) for own in terms.split(counts)]))


def of_lookup(ids: Tensor, grads: Tensor, counts: list[int], rows: int) -> Lookup:
    """For an embedding of `rows` rows. A token that a pair repeats adds up before its norm is taken."""
    keys, places = (_owners(counts, ids.device) * rows + ids).unique(return_inverse=True)
    values = grads.new_zeros(len(keys), grads.shape[1], dtype=torch.float32).index_add_(0, places, grads.float())
    return Lookup(keys // rows, keys % rows, values, len(counts))


def squared_norms(uses: Sequence[PairGradients], shape: torch.Size, ones: Tensor) -> Tensor:
    """Of the sum of one weight's uses, which for a tied weight is not the sum of theirs. `ones` is [pairs]."""
    match uses:
        case [only]:
            return only.squared_norms()
        case [Dense() | Factored() as head, Lookup() as embedding]:
            apart = head.squared_norms() + embedding.squared_norms()
            return (apart + 2 * embedding.inner_products(head)).clamp(min=0) + _ALLOWANCE * apart
    norms = []
    for factors in ones.diag():
        total = ones.new_zeros(shape)
        for use in uses:
            use.add_to(total, factors)
        norms.append(Dense(total[None]).squared_norms())
    return torch.cat(norms)
