"""Continuous batching on `transformers`: a sequence joins the running batch after its prefill, and leaves when done."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from privray.generation.protocols import Sequence, Step, Token
from privray.generation.sampling import Sampler, draw, scored
from privray.models.loading import load_for_inference
from privray.models.lora import adapter_key_mapping
from privray.models.source import ModelSource

# Positions that the attention cache may come to hold, padding included. One sequence always runs.
_CACHE_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 16}
_PREFILL_TOKENS = 8192
_NO_ADAPTER = "__base__"
# Architectures and versions of transformers name this argument differently.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _Row:
    sequence: Sequence
    adapter: str
    sampler: Sampler
    tokens: list[int]

    @property
    def reach(self) -> int:
        return len(self.sequence.prompt) + self.sequence.max_tokens


@dataclass
class _Batch:
    """Its cache has a row for each sequence, padded on the left to `width`. It holds all but their last tokens."""

    rows: list[_Row]
    cache: Any
    width: int


class TransformersEngine:
    """Keys and values can be padded, so they join one batch. A recurrent state stays in the batch of its prefill."""

    def __init__(self, source: ModelSource) -> None:
        self._model = load_for_inference(source)
        self._device = self._model.device.type
        plain = getattr(self._model, "get_base_model", lambda: self._model)()
        arguments = signature(plain.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), None)
        layers = {type(layer) for layer in DynamicCache(config=plain.config).layers}
        config = plain.config.get_text_config()
        # Llama 4 scales its attention by the place in the cache, which padding would shift.
        self._can_pad = not getattr(config, "attn_temperature_tuning", False)
        has_only_keys_and_values = bool(self._cache_name) and layers <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._can_join = self._can_pad and has_only_keys_and_values
        # The routers' loss is for training, and fails beside a cache.
        config.output_router_logits = False
        # A model with no attention at all, such as Mamba, takes a mask for its new tokens only.
        self._attends = self._can_join or "position_ids" in arguments
        self._adapters: set[str] = set()
        self._key_mapping = adapter_key_mapping(plain)
        self._waiting: deque[_Row] = deque()
        self._batches: list[_Batch] = []

    def add(self, sequence: Sequence) -> None:
        row = _Row(sequence, self._loaded(sequence.adapter), Sampler(sequence.sampling), list(sequence.prompt))
        self._waiting.append(row)

    @torch.inference_mode()
    def remove(self, ids: Iterable[str]) -> None:
        gone = set(ids)
        self._waiting = deque(row for row in self._waiting if row.sequence.id not in gone)
        for batch in self._batches:
            kept = [number for number, row in enumerate(batch.rows) if row.sequence.id not in gone]
            if 0 < len(kept) < len(batch.rows):
                batch.cache.reorder_cache(torch.tensor(kept))
            batch.rows = [batch.rows[number] for number in kept]
        self._batches = [batch for batch in self._batches if batch.rows]
        self._join()

    @torch.inference_mode()
    def step(self) -> list[Step]:
        if not (admitted := self._admitted()):
            return [step for batch in self._batches for step in self._decode(batch)]
        steps = [step for group in self._prefill_groups(admitted) for step in self._prefill(group)]
        self._join()
        return steps

    def _admitted(self) -> list[_Row]:
        rows = [row for batch in self._batches for row in batch.rows]
        running, reach = len(rows), max((row.reach for row in rows), default=0)
        while self._waiting:
            reach = max(reach, self._waiting[0].reach)
            if rows and (len(rows) + 1) * reach > _CACHE_TOKENS[self._device]:
                break
            rows.append(self._waiting.popleft())
        return rows[running:]

    def _prefill_groups(self, rows: list[_Row]) -> Iterator[list[list[_Row]]]:
        """Group prompts of like lengths. Each is a list of the rows that share it, and so share its prefill."""
        if not self._cache_name:
            yield from ([[row]] for row in rows)
            return
        alike: dict[tuple[Any, ...], list[_Row]] = {}
        for row in sorted(rows, key=lambda row: -len(row.tokens)):
            key = (row.adapter, tuple(row.tokens), row.sequence.scores_prompt, row.sequence.sampling.logprobs)
            alike.setdefault(key, []).append(row)
        group: list[list[_Row]] = []
        for sharing in alike.values():
            if sharing[0].sequence.scores_prompt:
                yield [sharing]
                continue
            longest = len(group[0][0].tokens) if group else 0
            shortest = 0.75 * longest - 16 if self._can_pad else longest
            if len(sharing[0].tokens) < shortest or longest * len(group) > _PREFILL_TOKENS:
                yield group
                group = []
            group.append(sharing)
        if group:
            yield group

    def _prefill(self, group: list[list[_Row]]) -> list[Step]:
        firsts, rows = [sharing[0] for sharing in group], [row for sharing in group for row in sharing]
        sequence, width = firsts[0].sequence, len(firsts[0].tokens)
        # With no config, a sliding window's layers keep every position too, and the mask alone makes the window.
        cache = DynamicCache() if self._can_join else None
        logits, cache = self._forward(firsts, width, width, cache, logits_to_keep=0 if sequence.scores_prompt else 1)
        prompt = None
        if sequence.scores_prompt:
            first, *rest = sequence.prompt
            prompt = [Token(first), *(scored(logits[0, :-1], rest, sequence.sampling.logprobs or 0) if rest else [])]
        copies = torch.tensor([number for number, sharing in enumerate(group) for _ in sharing])
        if len(rows) > len(group):
            cache.reorder_cache(copies)
        self._batches.append(_Batch(rows, cache, width))
        return _advance(rows, logits[copies, -1], prompt)

    def _decode(self, batch: _Batch) -> list[Step]:
        batch.width += 1
        # A model that keeps no cache reads its whole sequence again.
        new = 1 if self._cache_name else batch.width
        return _advance(batch.rows, self._forward(batch.rows, batch.width, new, batch.cache)[0][:, -1])

    def _forward(self, rows: list[_Row], width: int, new: int, cache: Any, **options: Any) -> tuple[Tensor, Any]:
        """Run the last `new` positions of the rows, padded on the left to `width`. Give the logits and the cache."""
        device = self._model.device
        ids = torch.tensor([[0] * (new - len(row.tokens)) + row.tokens[-new:] for row in rows], device=device)
        padding = torch.tensor([[width - len(row.tokens)] for row in rows], device=device)
        positions = torch.arange(width, device=device) - padding
        if self._attends:
            options["position_ids"] = positions[:, -new:].clamp(min=0)
        if self._attends or new > 1:
            options["attention_mask"] = (positions >= 0).long()
        if self._cache_name:
            options |= {"use_cache": True, self._cache_name: cache}
        if self._adapters:
            options["adapter_names"] = [row.adapter for row in rows]
        output = self._model(input_ids=ids, **options)
        return output.logits, next((output[name] for name in _CACHE_NAMES if name in output), cache)

    def _join(self) -> None:
        """Make one batch of all, with no more padding than its longest row needs."""
        if not (self._can_join and self._batches):
            return
        rows = [row for batch in self._batches for row in batch.rows]
        width = max(len(row.tokens) for row in rows) - 1
        if [batch.width for batch in self._batches] == [width]:
            return
        for layers in zip(*(batch.cache.layers for batch in self._batches), strict=True):
            for part in ("keys", "values"):
                tensors = [getattr(layer, part) for layer in layers]
                setattr(layers[0], part, torch.cat([pad(one, (0, 0, width - one.shape[-2], 0)) for one in tensors]))
        self._batches = [_Batch(rows, self._batches[0].cache, width)]

    def _loaded(self, adapter: ModelSource | None) -> str:
        if adapter is None:
            return _NO_ADAPTER
        name = "a" + adapter.revision.removeprefix("sha256:")
        if name not in self._adapters:
            from peft import PeftModel

            options = {"torch_device": self._device, "key_mapping": self._key_mapping}
            if self._adapters:
                self._model.load_adapter(adapter.folder, name, **options)
            else:
                self._model = PeftModel.from_pretrained(self._model, adapter.folder, name, **options)
            self._model.eval()
            self._adapters.add(name)
        return name


def _advance(rows: list[_Row], logits: Tensor, prompt: list[Token] | None = None) -> list[Step]:
    tokens = draw([row.sampler for row in rows], logits)
    for row, token in zip(rows, tokens, strict=True):
        row.tokens.append(token.id)
    return [Step(row.sequence.id, token, prompt) for row, token in zip(rows, tokens, strict=True)]
