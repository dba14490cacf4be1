"""Adapters that the real vLLM would skip in silence."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from privray.generation.protocols import Sampling, Sequence
from privray.models.source import find_model
from privray.runtime.errors import PrivRayError
from tests import tiny

pytestmark = pytest.mark.vllm
PROMPT = [5, 6, 7]


def test_an_adapter_is_served_whole_or_refused(tmp_path):
    from privray.generation.vllm_engine import VllmEngine

    base = tiny.save(tmp_path / "base", "llama", hidden_size=128, num_attention_heads=2, initializer_range=0.2)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (model := get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)).save_pretrained(tmp_path / "whole")
    engine = VllmEngine(find_model(str(base)), 64, max_lora_rank=8)

    def likeliest(name):
        engine.add(Sequence(name, PROMPT, find_model(str(tmp_path / name)), 1, Sampling(0, logprobs=0), False))
        while not (steps := engine.step()):
            pass
        engine.remove([name])
        return steps[0].token.logprob

    for name, old, new, cause in (
        # As when an adapter of a language model meets the same model with a vision tower.
        ("nested", "model.layers.", "model.language_model.layers.", "skip 14 of its 14 layers"),
        ("partly", "layers.1.mlp.down", "layers.1.mlp.shared_expert.down", "skip 1 of its 8 layers"),
        ("unknown", "o_proj", "out_proj", "does not load"),
    ):
        file = shutil.copytree(tmp_path / "whole", tmp_path / name) / "adapter_model.safetensors"
        save_file({key.replace(old, new): weight.clone() for key, weight in load_file(file).items()}, file)
        with pytest.raises(PrivRayError, match=cause):
            likeliest(name)
    expected = model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max().item()
    assert likeliest("whole") == pytest.approx(expected, abs=2e-3)
