"""Random models in the shapes of real ones. A step's time does not depend on the weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The architecture, and then `_NAMES` and the vocabulary.
SIZES = {
    "two-layer": ("llama", 256, 1280, 2, 4, 2, 1024),
    "15m": ("llama", 256, 688, 8, 4, 2, 49_152),
    "135m": ("llama", 576, 1536, 30, 9, 3, 49_152),
    "1b": ("llama", 2048, 8192, 16, 32, 8, 128_256),
    "3b": ("llama", 3072, 8192, 28, 24, 8, 128_256),
    "8b": ("llama", 4096, 14_336, 32, 32, 8, 128_256),
    "7b": ("qwen2", 3584, 18_944, 28, 28, 4, 152_064),
    "32b": ("qwen2", 5120, 27_648, 64, 40, 8, 152_064),
    "gemma3-270m": ("gemma3_text", 640, 2048, 18, 4, 1, 262_144),
    "gemma3-1b": ("gemma3_text", 1152, 6912, 26, 4, 1, 262_144),
}
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


def settings_of(size: str) -> dict[str, Any]:
    kind, *sizes, vocabulary = SIZES[size]
    window = {"sliding_window": 512} if kind == "gemma3_text" else {}
    return dict(zip(_NAMES, sizes, strict=True)) | {"model_type": kind, "vocab_size": vocabulary} | window


def random_model(size: str, fraction: int = 1) -> Any:
    """With its layers and its vocabulary divided by `fraction`."""
    settings = settings_of(size)
    settings["num_hidden_layers"] //= fraction
    settings["vocab_size"] //= fraction
    with DEVICE:
        config = AutoConfig.for_model(**settings, tie_word_embeddings=True)
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
