"""Attention over a packed row, one pair at a time, so that nothing is computed between pairs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "privray_pairs"


class PairLayout:
    """The spans of a packed row, and the masks that all layers share."""

    def __init__(self, spans: list[tuple[int, ...]], shared: int) -> None:
        self.spans, self.shared = spans, shared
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
    sizes = [size for prompt, first, *rest in pair_layout.spans for size in (prompt + first, *rest)]
    pieces = zip(*(tensor.split(sizes, dim=2) for tensor in (query, key, value)), strict=True)
    attend = partial(scaled_dot_product_attention, scale=scaling, enable_gqa=groups > 1)
    outputs: list[Tensor] = []
    start: list[Tensor] = []
    for prompt, _first, *rest in pair_layout.spans:
        # The prompt and the first response are an ordinary causal sequence. A later pair borrows
        # the shared start, queries too, which is cheaper than giving up the causal kernel.
        head, borrowed = next(pieces), pair_layout.shared if start else 0
        if borrowed:
            head = tuple(torch.cat(parts, dim=2) for parts in zip(start, head, strict=True))
        elif pair_layout.shared:
            start = [tensor[:, :, : pair_layout.shared] for tensor in head]
        outputs.append(attend(*head, is_causal=True)[:, :, borrowed:])
        for response, (own_query, own_key, own_value) in zip(rest, pieces, strict=False):
            if response:
                seen = borrowed + prompt
                seen_key = torch.cat([head[1][:, :, :seen], own_key], dim=2)
                seen_value = torch.cat([head[2][:, :, :seen], own_value], dim=2)
                outputs.append(attend(own_query, seen_key, seen_value, pair_layout.mask(seen, response, query)))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register(NAME, pair_attention)
