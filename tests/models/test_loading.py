"""What a node downloads and holds to load a model."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from privray import InputError
from privray.generation.protocols import require_divisible
from privray.models import source
from privray.models.loading import load_config, load_model, with_experts_stacked
from privray.models.source import ModelSource, find_model
from privray.models.tokenizing import load_tokenizer
from tests import families


def test_a_half_downloaded_model_is_fetched_again_or_refused(tiny_model, tmp_path, monkeypatch):
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(tmp_path / "hub", max_shard_size="50KB")
    cache = shutil.copytree(tmp_path / "hub", tmp_path / "cache")
    lost = sorted(cache.glob("*.safetensors"))[-1]
    lost.unlink()
    model = ModelSource("some/model", "abc", cache)
    monkeypatch.setattr(source, "_snapshot", lambda *_: cache)
    with pytest.raises(InputError, match="only partly downloaded"):
        load_model(model)
    monkeypatch.setattr(source, "_snapshot", lambda *_: shutil.copytree(tmp_path / "hub", cache, dirs_exist_ok=True))
    assert model.folder == cache and lost.exists()


def test_tokenizing_downloads_no_weights(tiny_model, s3, bucket, tmp_path):
    s3.put(f"{tiny_model}/", f"{bucket}/base/", recursive=True)
    stored = find_model(f"{bucket}/base")
    # This is now a node that has not seen the model.
    for copy in [path for path in (tmp_path / "cache/models").iterdir() if path.is_dir()]:
        shutil.rmtree(copy)
    assert load_tokenizer(stored).encode("a") and load_config(stored).model_type == "llama"
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def mapped_files(tensor):
    with open("/proc/self/maps") as lines:  # noqa: PTH123
        ranges = (([int(end, 16) for end in line.split()[0].split("-")], line.split()[-1]) for line in lines)
        return [name for (start, end), name in ranges if start <= tensor.data_ptr() < end]


@pytest.mark.parametrize("name", families.each(families.FAMILIES["qwen3_moe"].kind))
def test_workers_map_one_stacked_copy_of_the_experts(name, tmp_path, monkeypatch):
    monkeypatch.setattr("privray.runtime.model_cache.user_cache_path", lambda _: tmp_path / "cache")
    plain = find_model(str(families.save(tmp_path / "base", name)))
    expected, found = (dict(load_model(own).named_parameters()) for own in (plain, with_experts_stacked(plain)))
    assert expected.keys() == found.keys() and all(torch.equal(expected[key], found[key]) for key in expected)
    experts = [weight for weight in found.values() if weight.ndim == 3]
    assert experts and all(mapped_files(weight)[0].endswith(".safetensors") for weight in experts)


@pytest.mark.parametrize(("gpus", "cause"), [(2, None), (4, None), (7, "4 key heads"), (8, "28 heads"), (28, None)])
def test_heads_and_key_heads_are_checked_against_tensor_parallel(gpus, cause, tmp_path):
    heads = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", **heads}))
    config = load_config(ModelSource(str(tmp_path), "abc", tmp_path))
    if cause:
        with pytest.raises(InputError, match=cause):
            require_divisible(config, gpus)
    else:
        assert require_divisible(config, gpus) is None
