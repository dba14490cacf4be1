"""`align` from the file to the sealed run, with the loop in this process."""

import json
import math
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import privray
from privray.artifacts.specs import read_spec
from privray.training import loop, reference
from privray.workflows.align.options import AlignOptions
from privray.workflows.align.splitting import split_rows
from tests import tiny
from tests.helpers import HELD_OUT, SAMPLE, align_with, read_jsonl, released, slow, swapped, write_jsonl

pytestmark = pytest.mark.usefixtures("without_ray")


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def spent():
    return [account["spent_epsilon"] for account in privray.budget.list()["accounts"]]


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 1},
        slow({"epsilon": 1, "loss": "unbiased"}),
        slow({"epsilon": 1, "method": "rr"}),
        slow({"epsilon": 1, "lora": True, "learning_rate": 3e-3}),
        slow({"epsilon": 1, "precision": "bf16"}),
        slow({"method": "dpo"}),
    ],
    ids=str,
)
def test_each_method_learns_the_preference(options, tiny_model, tmp_path, home):
    out = tmp_path / "run"
    result = align_with(b"k", SAMPLE, out, model=tiny_model, **options)
    before = sorted(out.rglob("*"))
    found = privray.evaluate(out, data=HELD_OUT)
    assert found["reward_accuracy"] > 0.85
    assert found["reward_margin_interval"][0] > 0
    assert result["validation"]["pairs"] == 40
    assert sorted(out.rglob("*")) == before
    assert found["saved"].startswith(str(home / "owner"))
    assert privray.verify(out)["ok"] and privray.verify(out / "model")["ok"]
    assert (result["unit"], (out / "pairs").exists()) == (("vote", True) if "epsilon" in options else ("none", False))
    assert (out / "report.html").read_text().count("<svg") == 5


def held_out_rows(run):
    options, rows = AlignOptions.parse(**read_spec(run / "config.yaml")[1]), released(run)
    return [rows[place] for place in split_rows(options, run / "pairs").validation]


@pytest.mark.parametrize("lora", [False, slow(True)])
def test_after_sft_the_reference_is_the_tuned_model(lora, tiny_model, tmp_path):
    out = tmp_path / "run"
    privray.align(SAMPLE, model=tiny_model, epsilon=1, sft=True, lora=lora, max_steps=12, learning_rate=5e-3, out=out)
    rows = read_jsonl(out / "metrics.jsonl")
    assert [(row["step"], row["stage"]) for row in rows] == [(n + 1, "sft" if n < 12 else "dpo") for n in range(24)]
    assert rows[11]["loss"] < rows[0]["loss"] - 0.1
    assert rows[12]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert spent() == [1]
    # `evaluate` loads both models from disk, and must find what training found in memory.
    held_out = write_jsonl(tmp_path / "held.jsonl", held_out_rows(out))
    margin = privray.evaluate(out, data=held_out)["reward_margin"] / math.tanh(0.5)
    assert margin == pytest.approx(rows[-1]["validation_reward_margin"], abs=1e-4)


@pytest.mark.parametrize(("options", "is_blind"), [({"epsilon": 5}, True), ({"method": "dpo"}, False)])
def test_privsft_never_sees_a_vote(options, is_blind, tiny_model, tmp_path):
    rows = read_jsonl(HELD_OUT)
    for name, data in (("a", rows), ("b", map(swapped, rows))):
        path = write_jsonl(tmp_path / f"{name}.jsonl", data)
        privray.align(path, model=tiny_model, sft=True, max_steps=3, out=tmp_path / name, **options)
    a, b = ((tmp_path / name / "reference/model.safetensors").read_bytes() for name in "ab")
    assert (a == b) == is_blind


@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("gpt_neox", False), ("gpt2", True), ("alibi", False)])
@pytest.mark.slow
def test_a_new_process_loads_the_model_that_was_trained(name, lora, tmp_path, monkeypatch):
    base, pairs, in_memory, export = tiny.save(tmp_path / "base", name), tiny.random_pairs(3), [], loop.export
    monkeypatch.setattr(
        loop, "export", lambda model, *rest: (in_memory.append(model.score(pairs)), export(model, *rest))
    )
    privray.align(SAMPLE, model=base, epsilon=1, lora=lora, max_steps=2, learning_rate=1e-2, out=tmp_path / "run")
    script = (
        "import sys, transformers; from tests import tiny\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "assert transformers.AutoTokenizer.from_pretrained(sys.argv[1]).chat_template == tiny.CHATML\n"
        "print(tiny.naive_log_probs(model, tiny.random_pairs(3)).flatten().tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "run/model"], cwd=SAMPLE.parents[1])
    assert json.loads(output) == pytest.approx(in_memory[0].flatten().tolist(), abs=1e-3)
    assert json.loads(output) != pytest.approx(
        tiny.naive_log_probs(tiny.model(name), pairs).flatten().tolist(), abs=1e-2
    )


def test_rows_and_accumulation_do_not_change_the_result(tiny_model, tmp_path):
    for name, options in (("a", {}), ("b", {"row_tokens": 1, "activation_checkpointing": True})):
        align_with(b"k", SAMPLE, tmp_path / name, model=tiny_model, epsilon=1, max_steps=3, **options)
    tiny.assert_same(weights(tmp_path / "a/model"), weights(tmp_path / "b/model"))


@pytest.mark.parametrize(
    ("options", "crash_at"),
    [
        ({"epsilon": 1}, 6),
        ({"epsilon": 1, "sft": True, "lora": True}, 4),
        slow({"method": "dpo", "sft": True}, 12),
    ],
)
def test_a_crashed_run_resumes_to_the_same_weights(options, crash_at, tiny_model, tmp_path, monkeypatch):
    options = options | {"model": tiny_model, "max_steps": 8, "checkpoint_every": 3}
    align_with(b"k", SAMPLE, tmp_path / "whole", **options)
    add, taken = loop.Journal.add, []

    def crash_once(journal, line):
        add(journal, line)
        # The progress bar has a journal too.
        if '"step"' in line:
            taken.append(line)
            if len(taken) == crash_at:
                raise KeyboardInterrupt

    monkeypatch.setattr(loop.Journal, "add", crash_once)
    out = tmp_path / "broken"
    with pytest.raises(KeyboardInterrupt):
        align_with(b"k", SAMPLE, out, **options)
    for change, cause in (({}, "add resume=True"), ({"resume": True, "beta": 0.5}, "began with beta=0.1")):
        with pytest.raises(privray.InputError, match=cause):
            privray.align(SAMPLE, out=out, **options | change)
    result = privray.align(SAMPLE, out=out, resume=True, **options)
    tiny.assert_same(weights(out / "model"), weights(tmp_path / "whole/model"), tolerance=0)
    assert [row["step"] for row in read_jsonl(out / "metrics.jsonl")] == list(range(1, result["steps"] + 1))
    assert len(taken) <= result["steps"] + 3
    assert privray.align(SAMPLE, out=out, resume=True, **options) == result
    assert len(privray.budget.show(result["account"])["charges"]) == (2 if "method" in options else 1)
    assert not (out / "checkpoints").exists()


def test_training_on_a_release_is_free_and_reuses_the_reference(tiny_model, tmp_path, monkeypatch):
    options = {"model": tiny_model, "max_steps": 2, "validation_pairs": 0}
    privray.align(SAMPLE, epsilon=2, out=tmp_path / "first", **options)
    monkeypatch.delattr(reference, "score_with_features")
    monkeypatch.delattr(reference, "score_sharing")
    privray.align(tmp_path / "first", out=tmp_path / "again", **options)
    less = privray.align(tmp_path / "first", epsilon=0.5, out=tmp_path / "less", **options)
    tiny.assert_same(weights(tmp_path / "again/model"), weights(tmp_path / "first/model"), tolerance=0)
    assert (less["epsilon"], less["totals"][0]["epsilon"], spent()) == (0.5, 2, [2])
    assert privray.verify(tmp_path / "less")["ok"]


def test_the_cache_tells_models_apart_and_keeps_no_private_text(tiny_model, tmp_path, home):
    privray.align(SAMPLE, model=tiny_model, method="dpo", max_steps=1, out=tmp_path / "dpo")
    assert not [path for path in (home / "owner").rglob("*") if path.suffix in (".sqlite", ".arrow", ".parquet")]
    for name, model in (("a", tiny_model), ("b", tmp_path / "a")):
        privray.align(SAMPLE, model=model, epsilon=1, max_steps=1, learning_rate=0.01, out=tmp_path / name)
        assert read_jsonl(tmp_path / name / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_a_base_models_receipt_joins_the_lineage_with_each_charge_once(tiny_model, tmp_path):
    privray.align(SAMPLE, model=tiny_model, method="dpo", max_steps=1, out=tmp_path / "a")
    privray.align(SAMPLE, model=tmp_path / "a", epsilon=1, max_steps=1, out=tmp_path / "b")
    shutil.copytree(tmp_path / "b/model", tmp_path / "moved")
    privray.align(tmp_path / "b", model=tmp_path / "moved", max_steps=1, out=tmp_path / "c")
    last = privray.align(HELD_OUT, model=tmp_path / "c/model", epsilon=0.5, max_steps=1, out=tmp_path / "d")
    assert [(total["unit"], total["epsilon"]) for total in last["totals"]] == [("vote", 1.5), ("none", None)]
    assert "was not private" in str(last["not_protected"])
    assert privray.verify(tmp_path / "d")["ok"]


def test_an_adapter_trains_further_only_as_an_adapter(tiny_model, tmp_path):
    options = {"max_steps": 1, "learning_rate": 0.01}
    privray.align(SAMPLE, model=tiny_model, epsilon=1, lora_rank=2, out=tmp_path / "a", **options)
    with pytest.raises(privray.InputError, match="adapter of rank 2"):
        privray.align(tmp_path / "a", model=tmp_path / "a", out=tmp_path / "b", **options)
    privray.align(tmp_path / "a", model=tmp_path / "a", lora=True, out=tmp_path / "b", **options)
    assert read_jsonl(tmp_path / "b/metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert privray.evaluate(tmp_path / "b", data=HELD_OUT, max_pairs=8)["reward_margin"] != 0


def test_a_runs_config_repeats_it(tiny_model, tmp_path):
    privray.release(SAMPLE, epsilon=1, out=tmp_path / "votes")
    privray.align(tmp_path / "votes", model=tiny_model, lora_rank=2, seed=5, max_steps=2, out=tmp_path / "a")
    privray.submit(tmp_path / "a/config.yaml", set=[f"out={tmp_path}/b"])
    tiny.assert_same(weights(tmp_path / "a/model"), weights(tmp_path / "b/model"), tolerance=0)


def test_the_seed_does_not_fix_the_coins(tiny_model, tmp_path):
    for name in "ab":
        privray.align(SAMPLE, model=tiny_model, epsilon=1, seed=1, fresh_coins=True, max_steps=1, out=tmp_path / name)
    assert released(tmp_path / "a") != released(tmp_path / "b")


def test_what_cannot_train_is_refused_before_anything_is_spent(tiny_model, tmp_path):
    privray.budget.create("team", unit="vote", epsilon=5)
    damaged = shutil.copytree(tiny_model, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut short")
    for options, cause in [
        ({"model": damaged}, "does not load"),
        ({"model": tmp_path}, "is not a model"),
        ({"max_length": 300}, "past the model's 256 positions"),
        ({"validation_pairs": 400}, "leaves none"),
    ]:
        with pytest.raises(privray.InputError, match=cause):
            privray.align(
                SAMPLE,
                **{"model": tiny_model, "epsilon": 1, "account": "team", "out": tmp_path / "x"} | options,
            )
    with pytest.raises(privray.BudgetError, match="not private"):
        privray.align(SAMPLE, model=tiny_model, method="dpo", account="team", out=tmp_path / "x")
    assert spent() == [0]
    assert not (tmp_path / "x").exists()
