"""The operations whose gradient for a weight may be smaller as its factors: products and look-ups.

They are known by the torch function, and not by the layer's class, so they serve any architecture.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from privray.mechanisms.dp_sgd.pair_gradients import Dense, Factored, PairGradient, Stacked, of_lookup

# From the gradient of an operation's output to its weight's.
Form = Callable[[Tensor], PairGradient]
# Is told whether the operand is the weight transposed, then the operation's arguments from its input on.
# Gives `None` to leave the gradient to autograd.
Rule = Callable[..., Form | None]

# Whole gradients need no Gram matrices, so they are worth this much more memory than their factors.
_DENSE_BONUS = 1.5


def _tokens(tensor: Tensor) -> Tensor:
    """Reshape to [tokens, width]. The tokens are all one pair's, so their layout does not matter."""
    return tensor.reshape(-1, tensor.shape[-1])


def _is_worth_factoring(inputs: Tensor, weight: Tensor) -> bool:
    return weight.numel() > _DENSE_BONUS * inputs.shape[:-1].numel() * sum(weight.shape[-2:])


def _factors(transposed: bool, inputs: Tensor, grads: Tensor) -> Factored:
    sides = (_tokens(inputs), _tokens(grads))
    return Factored(*reversed(sides) if transposed else sides)


def _product(transposed: bool, inputs: Tensor, weight: Tensor, **scales: Any) -> Form | None:
    """inputs @ weight."""
    return partial(_factors, transposed, inputs) if not scales and _is_worth_factoring(inputs, weight) else None


def _linear(transposed: bool, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Form | None:
    return _product(not transposed, inputs, weight)


def _experts(transposed: bool, inputs: Tensor, weight: Tensor, offs: Tensor | None = None, **rest: Any) -> Form | None:
    """A product for each of a stack's matrices. `inputs` is a stack too, or is rows that `offs` cuts into groups."""
    if weight.ndim != 3 or any(value is not None for value in rest.values()) or not _is_worth_factoring(inputs, weight):
        return None

    def form(grads: Tensor) -> Stacked:
        ends = [] if offs is None else offs.tolist()
        groups = (side if offs is None else side.tensor_split(ends)[:-1] for side in (inputs, grads))
        sides = enumerate(zip(*groups, strict=True))
        return Stacked({expert: _factors(transposed, rows, own) for expert, (rows, own) in sides if len(rows)})

    return form


def _embedding(transposed: bool, ids: Tensor, weight: Tensor, **settings: Any) -> Form | None:
    if transposed or settings["scale_grad_by_freq"]:
        return None
    ids, padding = ids.flatten(), settings["padding_idx"]

    def form(grads: Tensor) -> PairGradient:
        grads = _tokens(grads)
        return of_lookup(ids, grads if padding is None else grads.masked_fill(ids[:, None] == padding % len(weight), 0))

    return form


# By function: where the weight is among its arguments, with the input just before, and the rule.
OPERATIONS: dict[Any, tuple[int, Rule]] = {
    functional.linear: (1, _linear),
    torch.addmm: (2, _product),
    torch.bmm: (1, _experts),
    torch._grouped_mm: (1, _experts),
    functional.embedding: (1, _embedding),
}


def opacus_rule(layer: nn.Module) -> Rule | None:
    """For a linear layer or an embedding: Opacus's per-example gradient, with all the pair's tokens as one example."""
    from opacus.grad_sample import GradSampleModule

    if type(layer) not in (nn.Linear, nn.Embedding):
        return None

    def form(inputs: Tensor, grads: Tensor) -> Dense:
        example = (_tokens(inputs) if isinstance(layer, nn.Linear) else inputs.flatten())[None]
        sampler = GradSampleModule.GRAD_SAMPLERS[type(layer)]
        return Dense(sampler(layer, [example], _tokens(grads)[None])[layer.weight][0])

    return lambda _, inputs, *__, **___: partial(form, inputs)
