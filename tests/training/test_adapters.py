"""LoRA's settings, QLoRA, vision-language checkpoints, and starting from an adapter that others made."""

import json
import shutil
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import privray
from privray.methods import ALIGN_METHODS, METHODS
from privray.models import loading
from privray.models.loading import load_model, start_policy
from privray.models.nf4 import quantize
from privray.models.sharding import ShardedModel, whole
from privray.models.source import find_model
from privray.models.tokenizing import load_tokenizer
from privray.training import checkpoints, loop
from privray.training.export import export
from privray.workflows.align import training_plan
from privray.workflows.align.options import AlignOptions
from tests import families, tiny
from tests.helpers import SAMPLE, crashing, read_jsonl, spent
from tests.workers import on_workers

CPU, PAIRS = torch.device("cpu"), tiny.random_pairs(3)
QUICK = {"epsilon": 2, "max_steps": 2, "validation_pairs": 0, "learning_rate": 1e-2, "batch_size": 2}
ROWS = read_jsonl(SAMPLE)[:12]
ON_EXPERTS = {"r": 2, "lora_alpha": 2, "target_modules": "all-linear"}
slow = pytest.mark.slow


def started(folder, dtype=torch.float32, quantize=None, lora=4):
    torch.manual_seed(0)
    policy = start_policy(find_model(str(folder)), dtype, lora, packed=True)
    with torch.no_grad():
        for name, weight in policy.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.1)
    return ShardedModel(policy, CPU, dtype, 999, False, quantize)


def gradients(model):
    for _, log_probs in model.passes(PAIRS):
        (log_probs.sum() * model.workers).backward()
    return {name: whole(weight.grad) for name, weight in model.trainable.items()}


def check_nf4(folder):
    model = started(folder / "base", quantize="nf4")
    export(model, tiny.tokenizer(), folder / "adapter")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", is_trainable=True, quantization_config=nf4)
    for layer in theirs.eval().modules():
        # On some CPUs, bitsandbytes would otherwise repack its weights for inference alone.
        layer.training = type(layer).__name__ == "Linear4bit"
    expected = tiny.naive_log_probs(theirs, PAIRS)
    torch.testing.assert_close(model.score(PAIRS), expected.detach(), rtol=1e-5, atol=0)
    tiny.assert_same(gradients(model), tiny.gradients(theirs, expected.sum()))
    assert not torch.allclose(started(folder / "base").score(PAIRS), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["llama-untied", "gpt2"])
def test_nf4_computes_what_transformers_own_4_bit_loader_does(name, tmp_path, process_group):
    tiny.save(tmp_path / "base", name)
    check_nf4(tmp_path)


def on_each_worker(folder):
    check_nf4(folder)
    low, high = (started(folder / "experts", dtype, "nf4") for dtype in (torch.bfloat16, torch.float32))
    codes = [weight for weight in low.policy.parameters() if weight.dtype == torch.uint8]
    assert codes and all(2 * weight.to_local().numel() == weight.numel() for weight in codes)
    torch.testing.assert_close(low.score(PAIRS), high.score(PAIRS), rtol=0.02, atol=0)
    assert all(gradient.any() for gradient in gradients(low).values())
    # Saving takes longer than a collective may.
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained = lambda _: time.sleep(8)
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=5))
    export(high, tokenizer, folder / "slow")
    assert (folder / "slow/adapter_model.safetensors").exists()


@slow
def test_two_workers_share_nf4_weights_and_outwait_a_long_export(tmp_path):
    tiny.save(tmp_path / "base", "llama-untied")
    families.save(tmp_path / "experts", "mixtral")
    on_workers(2, on_each_worker, tmp_path)


@pytest.mark.parametrize("name", ["mixtral", pytest.param("gpt_oss", marks=slow), pytest.param("llama4", marks=slow)])
def test_nf4_packs_experts_and_keeps_no_unpacked_copy(name, tmp_path, process_group):
    model, kept = started(families.save(tmp_path, name), quantize="nf4"), []
    plain, packed = started(tmp_path), dict(model.policy.model.named_modules())
    with torch.no_grad():
        for place, weight in plain.policy.model.named_parameters():
            layer, _, role = place.rpartition(".")
            if weight.ndim == 3:
                assert 2 * packed[layer].parametrizations[role].original.nbytes == weight.numel()
                assert 0.03 < (getattr(packed[layer], role) - weight).norm() / weight.norm() < 0.15
            weight.copy_(getattr(packed[layer], role))
    with torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own.shape) or own, lambda own: own):
        ours = gradients(model)
    tiny.assert_same(ours, gradients(plain))
    assert not {weight.shape for weight in plain.policy.parameters() if weight.ndim == 3} & set(kept)


@pytest.mark.parametrize("method", [pytest.param(m, marks=() if m == "duchi" else slow) for m in ALIGN_METHODS])
@pytest.mark.parametrize("train", [privray.align, pytest.param(privray.fit_reward, marks=slow)])
def test_qlora_trains_under_every_method(train, method, tiny_model, tiny_encoder, tmp_path, monkeypatch):
    blocks, options = [], QUICK | {"method": method, "epsilon": 8 if METHODS[method].is_private else None}
    monkeypatch.setattr("privray.models.nf4.quantize", lambda block: blocks.append(quantize(block)))
    options |= {"encoder": tiny_encoder} if method == "central" else {}
    adapter = {"quantize": "nf4", "lora_alpha": 6, "lora_targets": "q_proj,mlp.down_proj"}
    result = train(SAMPLE if method == "central" else ROWS, model=tiny_model, out=tmp_path / "run", **options | adapter)
    assert len(blocks) >= 2 and privray.verify(tmp_path / "run")["ok"]
    assert result["parameters"]["training"]["quantize"] == "nf4"
    assert json.loads((tmp_path / "run/model/adapter_config.json").read_bytes())["lora_alpha"] == 6
    weights = load_file(tmp_path / "run/model/adapter_model.safetensors")
    assert {name.split(".")[-3] for name, own in weights.items() if "lora_B" in name and own.any()} == {
        "q_proj",
        "down_proj",
    }


def test_a_quantized_run_does_not_take_another_runs_reference_from_the_cache(tiny_model, tmp_path):
    privray.release(ROWS, epsilon=2, out=tmp_path / "votes")
    for name, packing in (("plain", None), ("packed", "nf4")):
        options = QUICK | {"max_steps": 1, "lora": True, "quantize": packing, "denoise": False}
        privray.align(tmp_path / "votes", model=tiny_model, out=tmp_path / name, **options)
        assert read_jsonl(tmp_path / name / "metrics.jsonl")[0]["loss"] == pytest.approx(0.693147, abs=1e-4)


@pytest.mark.parametrize("name", families.each(families.VISION))
@pytest.mark.parametrize("lora", [None, 4])
def test_a_vision_language_model_is_saved_whole_and_only_its_language_part_moves(name, lora, tmp_path, process_group):
    base = families.save(tmp_path / "base", name)
    model = started(base, lora=lora)
    assert all("language_model" in place or "lm_head" in place for place in model.trainable)
    with torch.no_grad():
        for weight in model.trainable.values():
            weight.mul_(1.1)
    export(model, load_tokenizer(find_model(str(base))), out := tmp_path / "model")
    assert (out / "preprocessor_config.json").read_text() == (base / "preprocessor_config.json").read_text()
    theirs = (AutoPeftModelForCausalLM if lora else AutoModelForImageTextToText).from_pretrained(out)
    torch.testing.assert_close(tiny.naive_log_probs(theirs, PAIRS).detach(), model.score(PAIRS), rtol=1e-5, atol=0)
    if lora:
        assert {place for place, _ in theirs.named_parameters() if "lora_" in place} == set(model.trainable)
        return
    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) == ("vis" in key or "projector" in key) for key in before)


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    (families.save(tmp_path, "mistral3") / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    options = AlignOptions.parse(data="unread", model=tmp_path, out="unwritten")
    assert training_plan.CheckedModel.check(find_model(str(tmp_path)), options, []).encoder.tokenizer.chat_template == (
        tiny.CHATML
    )


@slow
def test_what_was_trained_without_the_vision_tower_still_opens(tmp_path, process_group):
    base = families.save(tmp_path / "base", "llama4")
    lora = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(earlier := AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(tmp_path / "adapter")
    now = load_model(find_model(str(tmp_path / "adapter")))
    torch.testing.assert_close(tiny.naive_log_probs(now, PAIRS), tiny.naive_log_probs(earlier, PAIRS))
    weights = {name: own + 1 for name, own in AutoModelForCausalLM.from_pretrained(base).state_dict().items()}
    dcp.save({"format_version": 1, "weights": weights, "optimizer": {}}, checkpoint_id=tmp_path / "dpo-1")
    assert checkpoints.restore(tmp_path, "dpo", model := started(base, lora=None), None) == 1
    assert torch.equal(model.trainable["language_model.lm_head.weight"], weights["lm_head.weight"])


@slow
def test_a_run_whose_layers_peft_chose_resumes_with_those(tmp_path, monkeypatch):
    options = QUICK | {"model": families.save(tmp_path / "base", "mixtral"), "out": tmp_path / "run", "lora": True}
    with monkeypatch.context() as earlier, crashing(loop.StageRun, "_step", on_call=2):
        earlier.setattr(training_plan, "_adapter_defaults", lambda *_: {"lora_rank": 16})
        privray.align(ROWS, checkpoint_every=1, **options)
    assert not yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())["options"]["lora_targets"]
    privray.align(ROWS, resume=True, **options)
    assert any("experts" in name for name in load_file(tmp_path / "run/model/adapter_model.safetensors"))


@slow
def test_an_adapter_on_shared_experts_reloads_without_the_fused_ones(tmp_path, process_group):
    sizes = {"num_hidden_layers": 4, "shared_expert_intermediate_size": 16, "moe_intermediate_size": 16}
    config = families.AutoConfig.for_model("qwen2_moe", **families.FAMILIES["qwen3_moe"].text | sizes, vocab_size=600)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    export(first := started(tmp_path / "base"), tiny.tokenizer(), tmp_path / "adapter")
    assert started(tmp_path / "adapter").trainable.keys() == first.trainable.keys()


def test_the_checks_before_a_run_hold_no_experts_in_memory(tmp_path, monkeypatch):
    loaded, set_aside = [], loading.set_aside
    monkeypatch.setattr(loading, "set_aside", lambda model: loaded.append(model) or set_aside(model))
    options = AlignOptions.parse(data="unread", model=families.save(tmp_path, "mixtral"), out="unwritten", lora=True)
    training_plan.CheckedModel.check(find_model(str(tmp_path)), options, [])
    assert loaded and all(weight.is_meta for model in loaded for weight in model.parameters())
    on_experts = options.model_copy(update={"quantize": "nf4", "peft_config": ON_EXPERTS})
    with pytest.raises(privray.InputError, match="cannot pack experts that LoRA adapts"):
        training_plan.CheckedModel.check(find_model(str(tmp_path)), on_experts, [])
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(50_000)
    with pytest.raises(privray.InputError, match="does not load"):
        training_plan.CheckedModel.check(find_model(str(tmp_path)), options, [])


@slow
@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {}], ids=str)
def test_gpt_oss_trains_from_its_mxfp4_weights(options, tmp_path):
    base = families.save(tmp_path / "base", "gpt_oss", intermediate_size=64)
    weights, experts = load_file(base / "model.safetensors"), {}
    for name in [name for name, own in weights.items() if own.ndim == 3]:
        count, inputs, outputs = weights.pop(name).shape
        # The codes 0 to 4 stand for 0 to 2 in halves, two to a byte. A scale of 124 is 2^-3.
        codes = torch.randint(5, (count, outputs, inputs // 32, 16, 2), dtype=torch.uint8)
        weights[f"{name}_blocks"] = codes[..., 0] + 16 * codes[..., 1]
        weights[f"{name}_scales"] = torch.full(codes.shape[:3], 124, dtype=torch.uint8)
        experts[name] = codes.flatten(2).mT / 16
    save_file(weights, base / "model.safetensors")
    config = json.loads((base / "config.json").read_bytes()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base / "config.json").write_text(json.dumps(config))
    privray.align(ROWS, model=base, out=tmp_path / "run", **QUICK | {"learning_rate": 1e-5} | options)
    merged = AutoModelForCausalLM.from_pretrained(privray.export(tmp_path / "run", out=tmp_path / "merged")["model"])
    assert not hasattr(merged.config, "quantization_config")
    tiny.assert_same({name: merged.get_parameter(name).detach() for name in experts}, experts, 1e-3)


def others_adapter(folder, base, resize=0, config=(), **saving):
    model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = tiny.tokenizer()
    if resize:
        tokenizer.add_tokens([f"<new{number}>" for number in range(resize)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)).save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | dict(config)))
    return folder


@slow
def test_an_adapter_in_a_bin_file_is_trained_further(tiny_model, tmp_path):
    adapter = others_adapter(tmp_path / "adapter", tiny_model, safe_serialization=False)
    privray.align(ROWS, model=adapter, quantize="nf4", out=tmp_path / "run", **QUICK | {"learning_rate": 1e-5})
    before, after = (
        torch.load(adapter / "adapter_model.bin"),
        load_file(tmp_path / "run/model/adapter_model.safetensors"),
    )
    assert before.keys() == after.keys() and all(0 < (before[key] - after[key]).abs().max() < 1e-4 for key in before)


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"resize": 2, "save_embedding_layers": True}, {}, "resized vocabulary; merge it"),
        ({"resize": 2, "save_embedding_layers": False}, {}, "resized vocabulary; merge it"),
        ({"save_embedding_layers": True}, {}, "replaces .*(embed_tokens|lm_head).* merge it"),
        ({"config": {"base_model_name_or_path": None}}, {}, "records no base; name the model"),
        ({"config": {"base_model_name_or_path": "/gone/away"}}, {}, "cannot be found; name the model"),
        ({"config": {"base_model_name_or_path": "adapter"}}, {}, "is an adapter too"),
        ({"config": {"base_model_name_or_path": "quantized"}}, {}, "quantized base.*quantize='nf4'"),
        ({"config": {"target_modules": ["q_proj"]}}, {}, "was not made for"),
        ({"config": {"r": 3}}, {}, "does not load on .*size mismatch"),
        ({}, {"lora_alpha": 99}, "keeps its rank, α and layers"),
        (None, {"lora_targets": "q_proj,lm_head"}, "lora_targets lm_head is no linear layer .*choose from q_proj"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_is_refused_before_the_charge(made, options, message, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(tiny_model, tmp_path / "quantized") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"quantization_config": {"load_in_4bit": True}}))
    model = tiny_model if made is None else others_adapter(tmp_path / "adapter", tiny_model, **made)
    with pytest.raises(privray.InputError, match=message):
        privray.align(ROWS, model=model, lora=True, out=tmp_path / "run", **QUICK | options)
    assert not spent() and not (tmp_path / "run").exists()
