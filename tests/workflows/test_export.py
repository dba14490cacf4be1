"""`privray export`: the merged model against peft's own forward pass, and its receipt."""

import json
import re

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import privray
from privray.cli.main import main
from privray.runtime.home import owner_folder
from tests import families, tiny
from tests.helpers import SAMPLE, read_jsonl, spent

ROWS = [row | {"who": number} for number, row in enumerate(read_jsonl(SAMPLE)[:12])]
QUICK = {"max_steps": 2, "validation_pairs": 0, "learning_rate": 1e-2, "batch_size": 2}
IDS = torch.tensor([[5, 60, 7, 80, 9, 100, 11, 120]])
slow = pytest.mark.slow


@torch.no_grad()
def logits(kind, folder, **options):
    return kind.from_pretrained(folder, dtype=torch.float32, **options).eval()(input_ids=IDS).logits


def test_a_merged_model_gives_the_adapters_logits_under_a_receipt_that_names_its_run(tmp_path, capsys):
    base, run, out = tiny.save(tmp_path / "base", "llama"), tmp_path / "run", tmp_path / "merged"
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    privray.release(ROWS, epsilon=2, out=tmp_path / "votes")
    trained = privray.align(tmp_path / "votes", model=base, lora=True, sft=True, out=run, **QUICK)
    assert (
        main(["export", str(run), "--precision", "fp32", "--out", str(out)]) == 0
        and "hf upload" in capsys.readouterr().out
    )
    assert (
        privray.export(run, precision="fp32", out=out)["parent"] == str(run)
        and "finished already" in capsys.readouterr().err
    )
    assert spent() == 2 and not list(out.glob("model/adapter*"))

    card, loaded = ModelCard.load(out / "model/README.md"), {}
    exec(
        re.search(r"```python\n(.*?)```", card.text, re.S)[1].replace("PATH_TO_THIS_FOLDER", str(out / "model")), loaded
    )
    expected = logits(AutoPeftModelForCausalLM, run / "model")
    torch.testing.assert_close(loaded["model"](input_ids=IDS).logits, expected, atol=1e-5, rtol=0)
    assert (expected - logits(AutoModelForCausalLM, base)).abs().max() > 1e-2
    assert (card.data.library_name, card.data.license, card.data["privray"]["epsilon"]) == (
        "transformers",
        "apache-2.0",
        2,
    )
    assert "ε = 2" in card.text and trained["protected"] in card.text

    for folder in (out, out / "model"):
        found = privray.verify(folder)
        assert found["ok"] and found["signature_checked"] and found["totals"] == trained["totals"]
    ours, theirs = (json.loads((folder / "receipt.json").read_bytes()) for folder in (out, run))
    assert ours["parents"][-1] == theirs | {"files": {}, "signature": None}
    assert ours["parameters"]["export"]["run"] == str(run)
    before, after = (privray.evaluate(folder, data=ROWS)["reward_margin"] for folder in (run, out))
    assert after == pytest.approx(before, abs=1e-4) and abs(before) > 1e-3

    assert privray.sign_off(out, out=tmp_path / "page.html")["ok"]
    audit = {"target": str(run), "ok": False, "attacks": {"margin": {}}}
    (owner_folder("evaluations") / "29990101T000000.json").write_text(json.dumps(audit))
    assert "an audit recovered" in privray.sign_off(out, out=tmp_path / "later.html")["problems"][0]

    with (run / "model/adapter_model.safetensors").open("ab") as file:
        file.write(b" ")
    for source, options, cause in (
        (run, {}, "fails `privray verify`"),
        (tmp_path / "votes", {}, "holds no finished model"),
        (base, {}, "has no receipt.json"),
        (out, {"out": out / "model/inner"}, "is inside the run"),
        (out, {"out": run}, "already holds something"),
    ):
        with pytest.raises(privray.InputError, match=cause):
            privray.export(source, **{"out": tmp_path / "refused"} | options)
    assert not (tmp_path / "refused").exists()
    assert (
        privray.export(out, out=tmp_path / "copy")["kept_in_bf16"] is None and privray.verify(tmp_path / "copy")["ok"]
    )

    erased = privray.forget(tmp_path / "votes", annotator=3, out=tmp_path / "without")
    assert str(out) in [holder["out"] for holder in erased["held_by"]]
    assert "still holds someone who was forgotten" in privray.verify(out / "model")["warnings"][0]


@pytest.mark.parametrize("lora", [True, False])
def test_the_default_keeps_a_change_that_loading_in_bf16_would_undo(lora, tmp_path):
    tiny.model("llama").bfloat16().save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    rate = 1e-4 if lora else 1e-5
    privray.align(ROWS, model=base, method="dpo", lora=lora, out=tmp_path / "run", **QUICK | {"learning_rate": rate})
    told = privray.export(tmp_path / "run", precision="fp32", out=tmp_path / "fp32")["kept_in_bf16"]
    privray.export(tmp_path / "run", out=tmp_path / "default")

    def weights(folder, dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()

    old, exact = weights(base, torch.float32), weights(tmp_path / "fp32/model", torch.float32)

    def kept(name):
        change = weights(tmp_path / name / "model", torch.bfloat16) - old
        return float(change @ (exact - old) / (exact - old).square().sum())

    assert kept("fp32") < 0.7 and kept("default") == pytest.approx(1, abs=0.1)
    if lora:
        assert told == pytest.approx(kept("fp32"), abs=1e-3)
        cards = [(tmp_path / name / "model/README.md").read_text() for name in ("fp32", "default")]
        assert ["Load it in float32" in card for card in cards] == [True, False]


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"quantize": "nf4", "method": "dp-sgd"}),
        ("llama4", {"peft_config": {"target_modules": "all-linear"}}),
        ("qwen3_vl", {"lora": True, "method": "duchi"}),
        ("mixtral", {"peft_config": {"target_modules": "all-linear"}}),
        ("qwen3_moe", {"quantize": "nf4"}),
        ("gpt2", {"lora": True, "method": "rr"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_merge_too(name, options, tmp_path):
    base = families.save(tmp_path / "base", name)
    privray.align(ROWS, model=base, epsilon=2, out=tmp_path / "run", **QUICK | options)
    merged = privray.export(tmp_path / "run/model", precision="fp32", out=tmp_path / "merged")["model"]
    expected = logits(AutoPeftModelForCausalLM, tmp_path / "run/model")
    torch.testing.assert_close(logits(families.auto_class(name), merged), expected, atol=2e-5, rtol=0)
    assert not torch.allclose(logits(families.auto_class(name), base), expected, atol=1e-3)
    assert load_file(f"{merged}/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert (tmp_path / "merged/model/preprocessor_config.json").exists() == bool(families.FAMILIES[name].vision)
    assert families.auto_class(name).__name__ in (tmp_path / "merged/model/README.md").read_text()
    assert privray.verify(tmp_path / "merged")["ok"]


@slow
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_reward_model_merges_with_its_head(name, tmp_path):
    base = families.save(tmp_path / "base", name)
    privray.fit_reward(ROWS, model=base, epsilon=2, lora=True, out=tmp_path / "run", **QUICK)
    merged = privray.export(tmp_path / "run", precision="fp32", out=tmp_path / "merged")["model"]
    expected = logits(AutoPeftModelForSequenceClassification, tmp_path / "run/model", num_labels=1)
    torch.testing.assert_close(logits(AutoModelForSequenceClassification, merged), expected, atol=1e-5, rtol=0)
    assert expected.abs() > 1e-3 and privray.verify(tmp_path / "merged")["ok"]
    scores = [privray.rewards(tmp_path / run)(["Hello"], ["Sorry."]) for run in ("run", "merged")]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


@pytest.mark.vllm
def test_vllm_serves_a_merged_model_as_it_is(tmp_path):
    from vllm import SamplingParams

    from privray.generation.vllm_engine import start_vllm
    from privray.models.source import find_model

    base = tiny.save(tmp_path / "base", "llama", hidden_size=128, num_attention_heads=2)
    privray.align(ROWS, model=base, epsilon=2, quantize="nf4", out=tmp_path / "run", **QUICK)
    merged = privray.export(tmp_path / "run", precision="fp32", out=tmp_path / "merged")["model"]
    engine = start_vllm(find_model(merged), 64)
    [reply] = engine.generate(
        {"prompt_token_ids": IDS[0].tolist()}, SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    )
    served = reply.outputs[0].logprobs[0]
    theirs = torch.tensor([one.logprob for one in served.values()])
    adapter, plain = (
        logits(kind, folder)[0, -1].log_softmax(-1)[list(served)]
        for kind, folder in ((AutoPeftModelForCausalLM, tmp_path / "run/model"), (AutoModelForCausalLM, base))
    )
    torch.testing.assert_close(theirs, adapter, atol=2e-3, rtol=0)
    assert (theirs - plain).abs().max() > 2e-2
