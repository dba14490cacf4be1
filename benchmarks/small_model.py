"""Random models with SmolLM2-135M's tokenizer: smaller ones for a CPU, and larger ones for a GPU."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import common
from benchmarks.sizes import SIZES, random_model
from privray.data.pairs import Comparison, Vote
from privray.models.source import find_model
from privray.models.tokenizing import load_tokenizer

MODEL_HELP = f"or a random one: `slice`, a fifteenth of that one, or one of {', '.join(SIZES)}"


def save_stand_in(folder: Path, outcomes: list[tuple[Comparison, Vote]], **changes: int) -> Path:
    """Its tokenizer is fitted to the data, so that a smaller vocabulary makes texts only a little longer."""
    source = find_model(common.SMALL_MODEL)
    config = AutoConfig.from_pretrained(source.folder, **changes)
    some = [comparison for comparison, _ in outcomes[:: 1 + len(outcomes) // 2000]]
    texts = (text for own in some for text in (*(said for _, said in own.prompt), own.first, own.second))
    tokenizer = load_tokenizer(source).train_new_from_iterator(texts, config.vocab_size, show_progress=False)
    tokenizer.save_pretrained(folder)
    config.update({name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return folder


def find_or_save(name: str, folder: Path, outcomes: list[tuple[Comparison, Vote]]) -> str:
    """A `--model` as `align` takes it."""
    if name == "slice":
        # At full width, so each kind of work keeps its share of a step.
        return str(save_stand_in(folder, outcomes, num_hidden_layers=2, vocab_size=49_152 // 15))
    if name not in SIZES:
        return name
    AutoTokenizer.from_pretrained(common.SMALL_MODEL).save_pretrained(folder)
    random_model(name).save_pretrained(folder)
    return str(folder)
