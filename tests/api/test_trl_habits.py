"""`peft_config`, callbacks and a model in memory."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

import privray
from privray.artifacts.lineage import UNKNOWN_LINEAGE, inherited_receipts
from privray.models.source import find_model
from privray.training import loop
from tests import tiny
from tests.helpers import ROOT, SAMPLE, crashing, read_jsonl, spent

pytestmark = pytest.mark.coarse_epsilon

ROWS = read_jsonl(SAMPLE)[:24]
QUICK = {"epsilon": 1, "max_steps": 2, "learning_rate": 1e-2, "batch_size": 2}


class Recorder(TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_train_begin(self, args, state, control, **_):
        self.heard.append(("begin", state.max_steps, args.epsilon))

    def on_log(self, args, state, control, logs=None, **_):
        self.heard.append(("log", state.global_step, logs))

    def on_evaluate(self, args, state, control, metrics=None, **_):
        self.heard.append(("evaluate", state.global_step, metrics))

    def on_train_end(self, args, state, control, **_):
        self.heard.append(("end", state.global_step, None))


def test_a_peft_config_gives_pefts_own_adapter_and_callbacks_hear_each_step(tiny_model, tmp_path, capsys):
    settings = {"r": 3, "use_rslora": True, "rank_pattern": {"v_proj": 5}, "layers_to_transform": [1]}
    config, recorder, rows = LoraConfig(lora_dropout=0.05, task_type="CAUSAL_LM", **settings), Recorder(), []
    callbacks = [lambda row: 1 / 0, recorder, rows.append]
    privray.align(ROWS, model=tiny_model, peft_config=config, callbacks=callbacks, out=tmp_path / "run", **QUICK)
    assert "failed with ZeroDivisionError" in capsys.readouterr().err
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
    ours = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")

    def layout(model):
        return {name: (own.r, own.scaling) for name, own in model.named_modules() if hasattr(own, "lora_A")}

    assert layout(ours) == layout(theirs) and len(layout(ours)) == 2
    assert rows == read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [event[:2] for event in recorder.heard] == [
        ("begin", 2),
        ("log", 1),
        ("log", 2),
        ("evaluate", 2),
        ("end", 2),
    ]
    assert recorder.heard[1][2]["loss"] == rows[0]["loss"] and "eval_reward_accuracy" in recorder.heard[3][2]


def test_under_dp_sgd_callbacks_hear_no_loss_and_no_timing(tiny_model, tmp_path, monkeypatch):
    recorder, rows, heard_by_then, export = Recorder(), [], [], loop.export
    monkeypatch.setattr(loop, "export", lambda *given: (export(*given), heard_by_then.extend(recorder.heard)))
    privray.align(
        ROWS, model=tiny_model, method="dp-sgd", callbacks=[recorder, rows.append], out=tmp_path / "a", **QUICK
    )
    assert [set(row) for row in rows] == [{"step", "stage", "learning_rate"}] * 2 and not heard_by_then
    assert [set(logs) for event, _, logs in recorder.heard if event == "log"] == [{"learning_rate"}] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peft_config": LoraConfig(use_dora=True)}, "sets use_dora"),
        ({"peft_config": LoraConfig(modules_to_save=["lm_head"])}, "sets modules_to_save"),
        ({"peft_config": LoraConfig(init_lora_weights="pissa")}, "init_lora_weights"),
        ({"peft_config": LoraConfig(target_modules=["lm_head", "q_proj"])}, "output layer"),
        ({"peft_config": LoraConfig(target_modules=["nothing"])}, "peft cannot put this adapter"),
        ({"peft_config": IA3Config()}, "should describe a LoRA adapter"),
        ({"peft_config": LoraConfig(), "lora_rank": 4}, "has its own lora_rank"),
        ({"peft_config": "missing.json"}, "not a readable JSON file"),
        ({"callbacks": ["tensorboard"]}, "callbacks should be a list"),
        ({"processing_class": object()}, "goes with a model in memory"),
        ({"model": torch.nn.Linear(1, 1)}, "a transformers language model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_before_the_charge(options, cause, tiny_model, tmp_path):
    with pytest.raises(privray.InputError, match=cause):
        privray.align(ROWS, **{"model": tiny_model, "out": tmp_path / "run"} | QUICK | options)
    assert not spent()


def test_a_model_in_memory_brings_its_receipt_or_has_an_unknown_lineage(tiny_model, tmp_path):
    def align(model, name, **options):
        result = privray.align(ROWS, model=model, out=tmp_path / name, validation_pairs=0, **QUICK | options)
        return result["totals"][0]["epsilon"], UNKNOWN_LINEAGE in result["not_protected"], result["base_model"]["name"]

    align(tiny_model, "first")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first/model", dtype=torch.bfloat16)
    model.config.use_cache = False
    assert align(model, "same", fresh_coins=True) == (2, False, str(tmp_path / "first/model"))

    model.model.norm.weight.data[0] += 1
    with crashing(loop.StageRun, "_step"):
        align(model, "changed", lora=True)
    total, is_unknown, copy = align(model, "changed", lora=True, resume=True)
    assert (total, is_unknown) == (2, True) and privray.verify(tmp_path / "changed")["ok"]
    assert torch.equal(load_file(f"{copy}/model.safetensors")["model.norm.weight"], model.model.norm.weight)
    assert align(privray.export(tmp_path / "changed", out=tmp_path / "merged")["model"], "child", fresh_coins=True)[
        :2
    ] == (3, True)


@pytest.mark.slow
def test_a_model_from_nowhere_and_peft_models_in_memory(tiny_model, tmp_path):
    with pytest.raises(privray.InputError, match="give one as processing_class"):
        privray.align(ROWS, model=tiny.model("llama"), out=tmp_path / "a", **QUICK)
    made = privray.fit_reward(
        ROWS, model=tiny.model("llama"), processing_class=tiny.tokenizer(), out=tmp_path / "a", **QUICK
    )
    assert UNKNOWN_LINEAGE in made["not_protected"]
    for name, is_fresh in (("fresh", True), ("trained", False)):
        model = get_peft_model(
            AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(r=3, init_lora_weights=is_fresh)
        )
        result = privray.align(ROWS, model=model, out=tmp_path / name, **QUICK | {"learning_rate": 1e-6})
        saved = json.loads((tmp_path / name / "model/adapter_config.json").read_bytes())
        assert (saved["r"], saved["base_model_name_or_path"]) == (3, str(tiny_model))
        assert (UNKNOWN_LINEAGE in result["not_protected"]) != is_fresh
        after, pairs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / name / "model"), tiny.random_pairs(2)
        torch.testing.assert_close(
            tiny.naive_log_probs(after, pairs), tiny.naive_log_probs(model, pairs), rtol=1e-3, atol=0
        )


def test_the_stored_record_of_an_origin_opens(tiny_model, tmp_path):
    shutil.copytree(ROOT / "tests/stored/1-origin", shutil.copytree(tiny_model, tmp_path / "copy"), dirs_exist_ok=True)
    assert [receipt.epsilon for receipt in inherited_receipts(find_model(str(tmp_path / "copy")))] == [2]
