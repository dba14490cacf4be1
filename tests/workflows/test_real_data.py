"""A hub model on real human votes."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import chat, real_data, released, run_command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ("hh_*", "--workers 1"),
        ("tldr_*", "--workers 2 --max-per-annotator 5 --epsilon 8"),
        ("hh_*", "--method dp-sgd --workers 2"),
        ("ukpconvarg1_*", "--method dp-sgd --lora"),
        ("hh_*", "--method duchi"),
        ("tldr_*", "--method piecewise --protect row"),
    ],
)
def test_the_command_runs_and_plain_transformers_loads_the_result(files, flags, tmp_path):
    model, out = "EleutherAI/pythia-70m", tmp_path / "run"
    size = "--epsilon 1 --max-steps 2 --batch-size 5 --max-length 256 --json"
    done = run_command(
        "align", *real_data(f"preferences/{files}"), "--model", model, "--out", out, *f"{size} {flags}".split()
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 2
    assert run_command("verify", out).returncode == 0
    inputs = AutoTokenizer.from_pretrained(out / "model").apply_chat_template(chat("Hi"), return_tensors="pt")
    trained, base = (AutoModelForCausalLM.from_pretrained(name, dtype="float32") for name in (out / "model", model))
    assert trained(**inputs).logits.isfinite().all()
    assert not torch.allclose(trained(**inputs).logits, base(**inputs).logits)


@pytest.mark.parametrize(
    ("engine", "files", "flags"),
    [
        pytest.param("transformers", "ukpconvarg1_*", "", marks=pytest.mark.slow),
        pytest.param("vllm", "hh_helpful_base_*", "--max-actors 2", marks=pytest.mark.vllm),
    ],
)
def test_real_votes_and_public_prompts_make_pairs_that_align_trains_on(engine, files, flags, tmp_path):
    model, out = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "set"
    given = [*real_data(f"preferences/{files}"), "--prompts", *real_data("prompts/alpaca_eval_*"), "--out", out]
    size = f"--generator {model} --epsilon 2 --max-prompts 40 --candidates 3 --max-new-tokens 32 --json {flags}"
    done = run_command("synth", *given, *size.split())
    assert done.returncode == 0, done.stderr
    made = json.loads(done.stdout)
    assert made["engine"] == engine and made["pairs"] == len(released(out)) > 30
    done = run_command("align", out, "--model", model, "--out", tmp_path / "run", "--max-steps", 2, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["totals"] == made["totals"]
    assert run_command("verify", tmp_path / "run").returncode == 0
