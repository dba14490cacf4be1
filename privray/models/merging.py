"""Merge an adapter into its base, a layer at a time, so that the merged model is never whole in memory."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from privray.models.loading import DTYPES, load_model, on_disk, save_whole
from privray.models.lora import restore_adapter
from privray.models.reward_model import load_classifier
from privray.models.source import ModelSource, copy_processor
from privray.models.tokenizing import load_tokenizer
from privray.models.vision import put_back
from privray.runtime.errors import InputError


@torch.no_grad()
def merge(source: ModelSource, precision: str, folder: Path) -> float:
    """Give the share of the adapter's change that is left if the saved weights are then loaded in bf16."""
    dtype, tokenizer, dice = DTYPES[precision], load_tokenizer(source), torch.Generator().manual_seed(0)
    adapted = _load(source, tokenizer)
    model, kept, changed = adapted.get_base_model(), 0.0, 0.0
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    is_tied = ends[1] is not None and ends[0].weight is ends[1].weight
    if is_tied and any(isinstance(end, BaseTunerLayer) for end in ends):
        raise InputError(f"{source.name} adapts one of two tied embeddings, so no plain model gives its logits")
    with put_back(model), tempfile.TemporaryDirectory(dir=folder) as spill:
        wrappers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
        for number, base in enumerate(dict.fromkeys(layer.get_base_layer() for layer in wrappers)):
            before = [weight.clone() for weight in base.float().parameters()]
            # Fused experts have a wrapper for each of their weights.
            for layer in (layer for layer in wrappers if layer.get_base_layer() is base):
                layer.merge()
            for (name, weight), old in zip(base.named_parameters(), before, strict=True):
                change, merged = weight - old, weight if dtype == torch.float32 else _rounded_by_chance(weight, dice)
                kept += float((change * (merged.bfloat16().float() - old.bfloat16().float())).sum())
                changed += float(change.square().sum())
                weight.data = on_disk(merged, Path(spill, f"{number}.{name}"))
        # What is left is to take the wrappers off, and to put a trained head in place. peft warns of the rest.
        with warnings.catch_warnings(action="ignore"):
            adapted.merge_and_unload()
        weights = {
            name: weight if weight.dtype == dtype else on_disk(weight.to(dtype), Path(spill, name))
            for name, weight in model.named_parameters()
        }
        if (source.folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(source.folder)
        save_whole(model, weights, dtype, folder)
    tokenizer.save_pretrained(folder)
    copy_processor(source.weights.folder, folder)
    return min(1.0, kept / changed) if changed else 1.0


def round_to_bf16(folder: Path) -> None:
    """Round a saved model's fp32 weights in place, a file at a time."""
    dice = torch.Generator().manual_seed(0)
    for path in sorted(folder.glob("*.safetensors")):
        weights = load_file(path)
        if wide := [name for name, weight in weights.items() if weight.dtype == torch.float32]:
            weights |= {name: _rounded_by_chance(weights[name], dice) for name in wide}
            save_file(weights, rounded := path.with_suffix(".rounded"), {"format": "pt"})
            rounded.replace(path)
    config = AutoConfig.from_pretrained(folder)
    config.dtype = config.get_text_config().dtype = torch.bfloat16
    config.save_pretrained(folder)


def _load(source: ModelSource, tokenizer: Any) -> Any:
    if not source.is_classifier:
        return load_model(source)
    model = load_classifier(source, tokenizer.pad_token_id, "auto")
    # The trained head is read into this one's number format.
    model.score.float()
    return restore_adapter(model, source)


def _rounded_by_chance(weight: Tensor, dice: torch.Generator) -> Tensor:
    """Round to bf16, up or down so that the mean is exact. Rounding to the nearest would undo small changes."""
    bits = weight.view(torch.int32) + torch.randint(1 << 16, weight.shape, generator=dice, dtype=torch.int32)
    return (bits & -(1 << 16)).view(torch.float32).bfloat16()
