"""Attention over a packed row, one pair at a time, so that nothing is computed between pairs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "privray_pairs"


class PairLayout:
    """The spans of a packed row, and the masks that all layers share."""

    def __init__(self, spans: list[tuple[int, ...]]) -> None:
        self.spans = spans
        self._masks: dict[tuple[int, int], Tensor] = {}

    def mask(self, prompt: int, response: int, like: Tensor) -> Tensor:
        """Lets a response see the whole prompt and its own past."""
        if like.is_cuda:
            return causal_lower_right(response, prompt + response)
        if (prompt, response) not in self._masks:
            blocked = like.new_full((response, prompt + response), -torch.inf)
            self._masks[prompt, response] = blocked.triu_(prompt + 1)
        return self._masks[prompt, response]


def pair_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pair_layout: PairLayout,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size] and gives [1, tokens, heads, head size], as transformers expects."""
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda and groups > 1:
        # Not every CUDA kernel takes grouped heads, and the fallback holds tokens × tokens.
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    # One split, not a slice for each piece: each slice's gradient would be as large as the row.
    joined = [size for prompt, first, *rest in pair_layout.spans for size in (prompt + first, *rest)]
    queries, keys, values = (iter(tensor.split(joined, dim=2)) for tensor in (query, key, value))
    options: dict[str, Any] = {"scale": scaling, "enable_gqa": groups > 1}
    outputs = []
    for prompt, _first, *rest in pair_layout.spans:
        # The prompt and the first response are an ordinary causal sequence.
        head_key, head_value = next(keys), next(values)
        outputs.append(
            scaled_dot_product_attention(next(queries), head_key, head_value, is_causal=True, **options)
        )
        for response in rest:
            own_query, own_key, own_value = next(queries), next(keys), next(values)
            if response:
                seen_key = torch.cat([head_key[:, :, :prompt], own_key], dim=2)
                seen_value = torch.cat([head_value[:, :, :prompt], own_value], dim=2)
                mask = pair_layout.mask(prompt, response, query)
                outputs.append(scaled_dot_product_attention(own_query, seen_key, seen_value, mask, **options))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register(NAME, pair_attention)
