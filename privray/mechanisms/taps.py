"""Listen to a model's backward pass, and hand over each weight's gradient for each pair."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from privray.mechanisms.layers import Rule, opacus_rule, own_rule
from privray.mechanisms.pair_gradients import PairGradients, of_product
from privray.models.packing import TokenPair
from privray.models.scorer import Scorer
from privray.runtime.errors import InputError

Listener = Callable[[str, PairGradients], None]


def _trainable_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if any(weight.requires_grad for weight in layer.parameters(recurse=False))
    }


def _unsupported(name: str, layer: nn.Module) -> InputError:
    return InputError(
        f"DP-SGD cannot clip {name} ({type(layer).__name__}): neither PrivRay nor Opacus can compute its "
        "gradient for each pair. Use a model without it, or --lora if that leaves it frozen"
    )


class _Tap(torch.autograd.Function):
    """Passes a layer's output on. Saving the input through autograd lets activation checkpointing drop it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, anchor: Tensor, hear: Callable[..., None]) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.hear = hear
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.hear(*ctx.saved_tensors, grad)
        return grad, None, None, None


class Taps:
    """Freezes the model's weights for good, so that autograd never makes an unclipped gradient.

    Unless the scorer is packed, a pass must hold one pair: nothing is known of how another
    architecture lays its tokens out, or whether it mixes them.
    """

    def __init__(self, scorer: Scorer, *, only_opacus: bool) -> None:
        self._scorer, self._pairs = scorer, list[TokenPair]()
        self._listener: Listener | None = None
        # With every weight frozen, this is what makes autograd run at all.
        self._anchor = torch.zeros((), requires_grad=True)
        names = {weight: name for name, weight in scorer.model.named_parameters() if weight.requires_grad}
        seen: list[str] = []
        for place, layer in _trainable_layers(scorer.model).items():
            own = {role: names[weight] for role, weight in layer.named_parameters(recurse=False) if weight in names}
            seen += own.values()
            rule = None if only_opacus else own_rule(layer)
            if scorer.packed and rule and layer is scorer.causal_lm.get_output_embeddings():
                scorer.hear_head = partial(self._hear_head, own["weight"])
            elif rule := rule or (None if scorer.packed else opacus_rule(layer)):
                layer.register_forward_hook(partial(self._tap, partial(self._hear, place, rule, own)), with_kwargs=True)
            else:
                raise _unsupported(place, layer)
        self.tied = {name for name in names.values() if seen.count(name) > 1}
        self._where_read = set(scorer.blocks()[-1].get_submodule("mlp").modules()) if scorer.packed else set()
        scorer.shares_start = False
        scorer.register_forward_pre_hook(self._note_row)
        scorer.requires_grad_(False)

    def backward(self, loss: Tensor, listener: Listener) -> None:
        """For the scorer's latest pass. `listener` hears each use of each weight, by the weight's name."""
        self._listener = listener
        loss.backward()
        self._listener = None

    def _note_row(self, _: nn.Module, arguments: tuple[Sequence[TokenPair]]) -> None:
        self._pairs = list(arguments[0])
        assert self._scorer.packed or len(self._pairs) == 1

    def _tap(self, hear: Callable[..., None], layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        inputs = (*args, *kwargs.values())[0].detach()
        return _Tap.apply(output, inputs, self._anchor, partial(hear, layer))

    def _hear(
        self, place: str, rule: Rule, own: dict[str, str], layer: nn.Module, inputs: Tensor, grads: Tensor
    ) -> None:
        assert self._listener
        counts = [pair.size - (len(pair.prompt) - 1) * (layer in self._where_read) for pair in self._pairs]
        try:
            gradients = rule(layer, inputs, grads, counts if self._scorer.packed else None)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise _unsupported(place, layer) from error
        for role, name in own.items():
            self._listener(name, gradients[role])

    def _hear_head(self, name: str, excess: Tensor, hidden: Tensor) -> None:
        assert self._listener
        self._listener(name, of_product(excess, hidden, [sum(map(len, pair.responses)) for pair in self._pairs]))


def layers_for_opacus(model: nn.Module) -> list[str]:
    """The kinds of trainable layer that PrivRay has no rule for."""
    return sorted({type(layer).__name__ for layer in _trainable_layers(model).values() if not own_rule(layer)})


def require_clippable(model: nn.Module, *, only_opacus: bool) -> None:
    """Try a made-up pair on the padded path, and refuse a layer whose gradient went unheard. Spoils `model`."""
    names, scorer = [name for name, w in model.named_parameters() if w.requires_grad], Scorer(model, packed=False)
    taps, heard, tokens = Taps(scorer, only_opacus=only_opacus), set[str](), np.arange(3, dtype=np.int32)
    taps.backward(scorer([TokenPair(tokens, (tokens, tokens[1:]))]).sum(), lambda name, _: heard.add(name))
    if unheard := [name.rpartition(".")[0] for name in names if name not in heard]:
        raise _unsupported(unheard[0], model.get_submodule(unheard[0]))
