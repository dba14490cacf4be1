"""Continue prompts with `transformers`, in batches of like lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

# Positions that one batch's attention cache may hold.
_BATCH_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 16}


def continuations(
    model: Any, prompts: Sequence[list[int]], ends: Sequence[int], count: int, max_new_tokens: int, temperature: float
) -> list[list[list[int]]]:
    """`count` for each prompt, each up to and including any end token. A temperature of 0 is greedy."""
    # In place of the model's own settings, so that every engine and model samples alike.
    drawing = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    model.generation_config = settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        num_return_sequences=count,
        eos_token_id=list(ends),
        pad_token_id=ends[0],
        **drawing,
    )
    waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    made: list[list[list[int]]] = [[] for _ in prompts]
    while waiting:
        longest = len(prompts[waiting[0]])
        size = max(1, _BATCH_TOKENS[model.device.type] // (count * (longest + max_new_tokens)))
        # A prompt of under half the length would be mostly padding.
        batch = [number for number in waiting[:size] if 2 * len(prompts[number]) + 64 >= longest]
        del waiting[: len(batch)]
        rows = [torch.tensor(prompts[number], device=model.device) for number in batch]
        ids = pad_sequence(rows, batch_first=True, padding_value=ends[0], padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        with torch.inference_mode():
            outputs = model.generate(input_ids=ids, attention_mask=mask, generation_config=settings)
        for place, tokens in enumerate(outputs[:, ids.shape[1] :].tolist()):
            end = next((n + 1 for n, token in enumerate(tokens) if token in ends), None)
            made[batch[place // count]].append(tokens[:end])
    return made
