"""Vision-language checkpoints, used on text: the language part runs, and the rest waits to be saved with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText


def has_vision(config: Any) -> bool:
    # Some checkpoints keep the whole model's config, and hold its language part alone.
    is_text_alone = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    is_composite = "text_config" in config.sub_configs and not getattr(config, "is_encoder_decoder", False)
    return is_composite and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not is_text_alone


def auto_class(config: Any) -> Any:
    """The class that loads all of a checkpoint. The causal one drops Llama 4's vision tower, and refuses Qwen3-VL."""
    return AutoModelForImageTextToText if has_vision(config) else AutoModelForCausalLM


def set_aside(model: Any) -> Any:
    """Take the parts that text never reaches out of the tree of modules. They stay attributes, for code that asks.

    So they are not adapted, sharded, moved to a GPU, given DP-SGD's noise or checkpointed.
    """
    if not has_vision(model.config):
        return model
    decoder, heads = model.get_decoder(), (model.get_output_embeddings(), getattr(model, "score", None))
    holder = model
    while holder is not decoder:
        for weight in holder.parameters(recurse=False):
            weight.requires_grad_(False)
        children = dict(holder.named_children())
        inner = next(child for child in children.values() if decoder in child.modules())
        for name, child in children.items():
            if child is not inner and child not in heads:
                vars(holder)[name] = holder._modules.pop(name)
        holder = inner
    return model


def _aside(model: nn.Module) -> list[tuple[nn.Module, str]]:
    holders = (holder for holder in model.modules() if hasattr(holder, "get_decoder"))
    return [(holder, name) for holder in holders for name, own in vars(holder).items() if isinstance(own, nn.Module)]


def names_aside(model: nn.Module) -> list[str]:
    return [name for _, name in _aside(model)]


@contextmanager
def put_back(model: nn.Module) -> Iterator[None]:
    """Make the model whole again for the length of the block."""
    parts = _aside(model)
    for holder, name in parts:
        holder._modules[name] = vars(holder).pop(name)
    try:
        yield
    finally:
        for holder, name in parts:
            vars(holder)[name] = holder._modules.pop(name)
