"""LoRA adapters: which layers get one, making a new one, and putting a saved one on its base."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from privray.runtime.errors import InputError, first_line

# Sharding imports this, and must need no more than torch and transformers.
if TYPE_CHECKING:
    from privray.models.source import ModelSource

DEFAULT_RANK = 16
ALL_LINEAR = "all-linear"
_VOCABULARY_CURE = "merge it into a base with that vocabulary (peft's `merge_and_unload`), and give that as the model"


@dataclass(frozen=True)
class Lora:
    """A new adapter. `alpha` defaults to twice the rank, and `targets` to every linear layer.

    `settings` are keywords of peft's `LoraConfig`. With any, peft chooses the layers, as it would under TRL.
    """

    rank: int = DEFAULT_RANK
    alpha: float | None = None
    targets: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)


def fused_experts(layer: Any) -> list[str]:
    """The names of its own weights that stack a matrix for each expert."""
    is_experts = "Experts" in type(layer).__name__
    return [name for name, weight in layer.named_parameters(recurse=False) if is_experts and weight.ndim == 3]


def _is_router(layer: Any) -> bool:
    return "Router" in type(layer).__name__


def linear_layers(model: Any) -> list[str]:
    """The full names of those that LoRA can adapt. Llama 4's router is a linear layer by its class alone."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in heads and not _is_router(layer)
    ]


def short_names(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _chosen(model: Any, source: ModelSource, targets: tuple[str, ...]) -> list[str]:
    layers = linear_layers(model)
    matches = {
        target: [name for name in layers if target == ALL_LINEAR or f".{name}".endswith(f".{target}")]
        for target in targets or [ALL_LINEAR]
    }
    if unmatched := [target for target, names in matches.items() if not names]:
        raise InputError(
            f"--lora-targets {unmatched[0]} is no linear layer inside {source.name}; choose from "
            + ", ".join(short_names(layers))
        )
    return sorted({name for names in matches.values() for name in names})


def add_lora(model: Any, source: ModelSource, lora: Lora | int, task: str = "CAUSAL_LM") -> Any:
    """A number stands for an adapter of that rank."""
    from peft import LoraConfig, get_peft_model

    from privray.models.vision import names_aside, set_aside

    lora, aside = Lora(lora) if isinstance(lora, int) else lora, names_aside(set_aside(model))
    alpha = lora.alpha or 2 * lora.rank
    settings = {
        "r": lora.rank,
        # vLLM reads an integer here.
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "fan_in_fan_out": model.config.model_type == "gpt2",
        # With no task, peft records the base's own class, which its causal loader does not know for most that see.
        "task_type": None if aside and task == "CAUSAL_LM" else task,
        **(lora.settings or {"target_modules": _chosen(model, source, lora.targets)}),
    }
    # Whoever loads the adapter has the vision tower in place, with layers of the same names.
    routers = [name for name, layer in model.named_modules() if _is_router(layer) and hasattr(layer, "in_features")]
    if left_out := aside + short_names(routers):
        own = settings.get("exclude_modules") or []
        patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]
        settings["exclude_modules"] = "|".join([rf"(.*\.)?({'|'.join(left_out)})(\..*)?", *patterns])
    # The adapter must name its base as other machines know it, not by this one's download cache.
    model.name_or_path = model.config.name_or_path = source.name
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You have passed exclude_modules")
            adapted = get_peft_model(model, LoraConfig(**settings), revision=source.revision if source.on_hub else None)
    except (TypeError, ValueError) as error:
        raise InputError(f"peft cannot put this adapter on {source.name}: {first_line(error)}") from None
    # The fast path reads the output layer's weight, and would miss an adapter there.
    if hasattr(model.get_output_embeddings(), "base_layer"):
        raise InputError("--peft-config adapts the output layer, which PrivRay keeps frozen under LoRA; leave that out")
    return _with_plain_targets(adapted)


def _with_plain_targets(adapted: Any) -> Any:
    """peft shortens a list of targets, and on loading takes a short `down_proj` to mean the fused experts too."""
    config = adapted.active_peft_config
    if any(map(fused_experts, adapted.modules())) and not getattr(config, "target_parameters", True):
        config.target_modules = set(adapted.base_model.targeted_module_names)
    return adapted


def adapter_key_mapping(model: Any) -> dict[str, str] | None:
    """Tell peft how to rename the layers of an adapter that names them as the language part alone does."""
    layers = getattr(model.get_decoder(), "model", model.get_decoder())
    place = next(name for name, module in model.named_modules() if module is layers)
    return {r"^(language_model\.)?model\.layers\.": f"{place}.layers."} if "language_model" in place else None


def restore_adapter(model: Any, source: ModelSource) -> Any:
    """Ready to be trained further. One that does not fit its base is refused, where peft would only warn."""
    from peft import PeftModel

    options = {"is_trainable": True, "torch_device": "cpu", "key_mapping": adapter_key_mapping(model)}
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = PeftModel.from_pretrained(model, source.folder, **options)
            unused = adapted.load_adapter(source.folder, adapted.active_adapter, **options).unexpected_keys
    except Exception as error:
        if re.search(r"size mismatch for \S*(embed|wte|lm_head)", str(error)):
            raise InputError(f"adapter {source.name} has a resized vocabulary; {_VOCABULARY_CURE}") from None
        cause = next((line.strip() for line in str(error).splitlines() if "mismatch" in line), first_line(error))
        raise InputError(f"adapter {source.name} does not load on {source.weights.name}: {cause}") from None
    if unused:
        raise InputError(f"adapter {source.name} was not made for {source.weights.name}, which has no {unused[0]}")
    return _with_plain_targets(adapted)


def require_trainable(adapted: Any, source: ModelSource, tokens: int) -> None:
    """Training must read, and then save again, all that the adapter changes. `tokens` is its tokenizer's size."""
    from peft import load_peft_weights
    from torch import nn

    if adapted.active_peft_config.peft_type != "LORA" or type(adapted.get_output_embeddings()) is not nn.Linear:
        raise InputError(f"{source.name} is not plain LoRA on the inner layers; merge it into its base first")
    if tokens > adapted.config.get_text_config().vocab_size:
        raise InputError(f"adapter {source.name} has a resized vocabulary; {_VOCABULARY_CURE}")
    kept = [*(adapted.active_peft_config.modules_to_save or ()), "bias"]
    for name in load_peft_weights(str(source.folder), device="cpu"):
        if "lora_" not in name and "trainable_tokens" not in name and not any(part in name for part in kept):
            raise InputError(f"adapter {source.name} replaces {name} as well; merge it into its base first")
