"""Load a model's config and weights."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, Mxfp4Config

from privray.models.lora import Lora, add_lora, fused_experts, linear_layers, restore_adapter, short_names
from privray.models.policy import Policy
from privray.models.source import ADAPTER_CONFIG, ModelSource
from privray.models.vision import auto_class, set_aside
from privray.runtime.errors import InputError, first_line
from privray.runtime.model_cache import cached

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load_config(source: ModelSource) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(source.weights.small_files, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"transformers cannot read model {source.name!r}: {first_line(error)}") from None
    # gpt-oss is published in MXFP4 alone, which unpacks to bf16 exactly.
    if getattr(config, "quantization_config", None) and not _is_mxfp4(config):
        cure = "and add --quantize nf4 to train in 4 bits"
        if source.base:
            raise InputError(
                f"adapter {source.name} names a quantized base, {source.base.name}; name its full-precision weights "
                f"as base_model_name_or_path in {ADAPTER_CONFIG}, {cure}"
            )
        raise InputError(f"model {source.name!r} is quantized; use its full-precision weights, {cure}")
    return config


def _is_mxfp4(config: Any) -> bool:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def position_limit(text_config: Any) -> int:
    """A model that states none has none in practice."""
    return getattr(text_config, "max_position_embeddings", None) or 1 << 30


def own_end_tokens(source: ModelSource) -> list[int]:
    """Give the tokens that the model's makers end a response with, which its chat template may not all show."""
    folder = source.weights.small_files
    if (folder / "generation_config.json").exists():
        ends = GenerationConfig.from_pretrained(folder).eos_token_id
    else:
        ends = getattr(load_config(source).get_text_config(), "eos_token_id", None)
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def require_language_model(source: ModelSource) -> None:
    if source.is_classifier:
        raise InputError(
            f"{source.name} is a reward model, which scores text and writes none; a language model is needed here"
        )


def from_files(kind: Any, source: ModelSource, config: Any, *, only_shapes: bool = False, **options: Any) -> Any:
    """`kind.from_pretrained`. With `only_shapes`, the files are checked against the model, and no weight is read."""
    options |= {"device_map": "meta"} if only_shapes else {}
    options |= {"quantization_config": Mxfp4Config(dequantize=True)} if _is_mxfp4(config) else {}
    # Left to itself, transformers would download kernels from the hub, and run those in place of what was checked.
    return kind.from_pretrained(source.stacked or source.weights.folder, config=config, use_kernels=False, **options)


def has_fused_experts(config: Any) -> bool:
    """Say whether experts are stacked on loading. Their files mostly hold each apart, so that copies them all."""
    return any(map(fused_experts, skeleton(config).modules()))


def with_experts_stacked(source: ModelSource) -> ModelSource:
    """Stack the experts once for this node, on its disk. Its workers then map that copy, and none holds the model."""
    config, folder = load_config(source), source.weights.folder
    if _is_mxfp4(config) or not has_fused_experts(config):
        return source
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.glob("*.safetensors"))]

    def write(copy: Path) -> None:
        model = from_files(auto_class(config), source, config, dtype="auto")
        model.save_pretrained(copy, save_original_format=False, max_shard_size="4GB")

    key = hashlib.sha256(repr((str(folder), source.weights.revision, files, transformers.__version__)).encode())
    return replace(source, stacked=cached(key.hexdigest()[:32], sum(size for _, size, _ in files), write))


def load_model(source: ModelSource, dtype: torch.dtype | str = "auto", **options: Any) -> Any:
    """With `dtype="auto"` the weights stay in their memory-mapped files until something copies them."""
    config = load_config(source)
    require_language_model(source)
    try:
        model, info = from_files(auto_class(config), source, config, dtype=dtype, output_loading_info=True, **options)
    except Exception as error:
        raise InputError(f"model {source.name!r} does not load as a causal LM: {first_line(error)}") from None
    if info["missing_keys"]:
        raise InputError(f"model {source.name!r} lacks weights for {sorted(info['missing_keys'])[0]}")
    adapted = restore_adapter(model, source) if source.base else model
    set_aside(model)
    return adapted


def start_policy(
    source: ModelSource, dtype: torch.dtype | str, lora: Lora | int | None, *, packed: bool, **options: Any
) -> Policy:
    model = load_model(source, dtype, **options)
    return Policy(add_lora(model, source, lora) if lora and source.base is None else model, packed=packed)


def load_for_inference(source: ModelSource, precision: str | None = None) -> Any:
    """With any adapter merged in, over the GPUs that this process sees."""
    on_gpu = torch.cuda.is_available()
    dtype = DTYPES[precision] if precision else "auto" if on_gpu else torch.float32
    model = load_model(source, dtype, device_map="auto" if on_gpu else None)
    # In bf16, merging would round a small adapter away.
    return (model.merge_and_unload() if source.base and model.dtype == torch.float32 else model).eval()


def skeleton(config: Any) -> Any:
    """The shapes of the model's language part, with no weights."""
    try:
        with torch.device("meta"):
            return set_aside(auto_class(config).from_config(config))
    except ValueError:
        raise InputError(f"the {config.model_type} architecture does not load as a causal LM") from None


def inner_matrices(source: ModelSource) -> set[str]:
    """The short names of the layers that `add_lora` adapts."""
    return set(short_names(linear_layers(skeleton(load_config(source)))))


def save_whole(model: Any, weights: dict[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    persistent = model.state_dict().keys()
    buffers = {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
    model.save_pretrained(folder, state_dict=weights | buffers, max_shard_size="4GB")
    for config in (model.config, model.config.get_text_config()):
        config.dtype = dtype
    model.config.save_pretrained(folder)


def on_disk(tensor: Tensor, path: Path) -> Tensor:
    torch.save(tensor.clone(), path)
    return torch.load(path, mmap=True)
