"""For each kind of layer, its weights' gradients for each pair, from its input and its output's gradient."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from privray.mechanisms.pair_gradients import Dense, PairGradients, of_lookup, of_product, of_sum

# (layer, input, output's gradient, each pair's tokens) → gradients by the layer's own names for its weights.
# `None` for the tokens says that the pass holds one pair, laid out in any way.
Rule = Callable[[nn.Module, Tensor, Tensor, list[int] | None], dict[str, PairGradients]]


def _tokens(tensor: Tensor, counts: list[int] | None) -> tuple[Tensor, list[int]]:
    """With tokens as the first dimension. A packed row is [1, tokens, …]."""
    if counts is not None:
        return tensor[0], counts
    flat = tensor.reshape(-1, tensor.shape[-1])
    return flat, [len(flat)]


def _linear(layer: nn.Module, inputs: Tensor, grads: Tensor, counts: list[int] | None) -> dict[str, PairGradients]:
    (inputs, _), (grads, counts) = _tokens(inputs, counts), _tokens(grads, counts)
    # GPT-2's Conv1D is a linear layer with its weight transposed.
    sides = (grads, inputs) if isinstance(layer, nn.Linear) else (inputs, grads)
    weight: dict[str, PairGradients] = {"weight": of_product(*sides, counts)}
    return weight if layer.bias is None else weight | {"bias": of_sum(grads, counts)}


def _embedding(layer: nn.Module, ids: Tensor, grads: Tensor, counts: list[int] | None) -> dict[str, PairGradients]:
    assert isinstance(layer, nn.Embedding)
    (grads, counts), ids = _tokens(grads, counts), ids.flatten()
    grads = grads * getattr(layer, "embed_scale", 1)
    if layer.padding_idx is not None:
        grads = grads.masked_fill(ids[:, None] == layer.padding_idx, 0)
    return {"weight": of_lookup(ids, grads, counts, layer.num_embeddings)}


def _norm(layer: nn.Module, inputs: Tensor, grads: Tensor, counts: list[int] | None) -> dict[str, PairGradients]:
    (inputs, _), (grads, counts) = _tokens(inputs.float(), counts), _tokens(grads, counts)
    if isinstance(layer, nn.LayerNorm):
        normalised = functional.layer_norm(inputs, inputs.shape[-1:], eps=layer.eps)
    else:
        normalised = functional.rms_norm(inputs, inputs.shape[-1:], eps=vars(layer)["variance_epsilon"])
    weight: dict[str, PairGradients] = {"weight": of_sum(normalised.mul_(grads), counts)}
    return weight if getattr(layer, "bias", None) is None else weight | {"bias": of_sum(grads, counts)}


# By exact name, since a subclass may compute something else.
_RULES: dict[str, Rule] = {
    "Linear": _linear,
    "Conv1D": _linear,
    "Embedding": _embedding,
    **{f"{family}ScaledWordEmbedding": _embedding for family in ("GemmaText", "Gemma2Text", "Gemma3Text")},
    "LayerNorm": _norm,
    **{f"{family}RMSNorm": _norm for family in ("Llama", "Mistral", "Qwen2", "Qwen3")},
}


def own_rule(layer: nn.Module) -> Rule | None:
    is_usual = len(getattr(layer, "normalized_shape", [0])) == 1 and not getattr(layer, "scale_grad_by_freq", False)
    return _RULES.get(type(layer).__name__) if is_usual else None


def opacus_rule(layer: nn.Module) -> Rule | None:
    """Opacus's per-example gradients, for passes that hold one pair.

    Its own norms are not used. They would be for each response and not each pair, and under FSDP
    they miss the cross term of a tied weight.
    """
    from opacus.grad_sample import GradSampleModule
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer

    sampler = GradSampleModule.GRAD_SAMPLERS.get(type(layer))
    if sampler is None:
        # For any other layer it replays the forward pass, from the first input and with no buffers.
        if len(inspect.signature(layer.forward).parameters) != 1 or [*layer.children(), *layer.buffers()]:
            return None
        prepare_layer(layer)
        sampler = ft_compute_per_sample_gradient

    def rule(layer: nn.Module, inputs: Tensor, grads: Tensor, counts: list[int] | None) -> dict[str, PairGradients]:
        assert counts is None
        # It skips frozen weights, and ours are frozen to keep autograd's unclipped gradients away.
        layer.requires_grad_(True)
        try:
            samples = sampler(layer, [inputs], grads)
        finally:
            layer.requires_grad_(False)
        return {
            name: Dense(samples[weight].sum(0, keepdim=True, dtype=torch.float32))
            for name, weight in layer.named_parameters()
        }

    return rule
