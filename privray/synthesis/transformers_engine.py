"""Batched sampling with `transformers`, for machines without vLLM."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from privray.data.pairs import Conversation
from privray.models.loading import load_model
from privray.synthesis.generators import Candidate, Generated
from privray.synthesis.local import Codec, LocalGenerator

# Positions that one batch's attention cache may hold.
_BATCH_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 16}


class TransformersEngine:
    def __init__(self, generator: LocalGenerator) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._sampling, self._codec, self._pad = generator.sampling, Codec(generator), generator.end_tokens[0]
        model = load_model(generator.source, "auto" if self._device == "cuda" else torch.float32)
        self._model = (model.merge_and_unload() if generator.source.base else model).to(self._device).eval()
        # In place of the model's own settings, so that both engines sample alike.
        self._model.generation_config = GenerationConfig(
            do_sample=True,
            temperature=self._sampling.temperature,
            top_k=0,
            max_new_tokens=self._sampling.max_new_tokens,
            num_return_sequences=self._sampling.candidates,
            eos_token_id=list(generator.end_tokens),
            pad_token_id=self._pad,
        )

    def generate(self, prompts: Sequence[Conversation], seed: int) -> Generated:
        torch.manual_seed(seed)
        encoded, count = self._codec.encode(prompts), self._sampling.candidates
        waiting = sorted(encoded, key=lambda number: -len(encoded[number]))
        candidates: list[list[Candidate] | None] = [None] * len(prompts)
        tokens = 0
        while waiting:
            longest = len(encoded[waiting[0]])
            size = max(1, _BATCH_TOKENS[self._device] // (count * (longest + self._sampling.max_new_tokens)))
            # A prompt of under half the length would be mostly padding.
            batch = [number for number in waiting[:size] if 2 * len(encoded[number]) + 64 >= longest]
            del waiting[: len(batch)]
            decoded = [self._codec.decode(row) for row in self._sample([encoded[number] for number in batch])]
            tokens += sum(length for _, length in decoded)
            for place, number in enumerate(batch):
                candidates[number] = [candidate for candidate, _ in decoded[place * count : (place + 1) * count]]
        return Generated(candidates, tokens)

    def _sample(self, prompts: list[list[int]]) -> list[list[int]]:
        rows = [torch.tensor(prompt, device=self._device) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=self._pad, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        with torch.inference_mode():
            return self._model.generate(input_ids=ids, attention_mask=mask)[:, ids.shape[1] :].tolist()
