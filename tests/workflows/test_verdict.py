"""The teacher, the checkpoint that a run keeps, and its verdict, through `align`."""

import random

import hypothesis
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import privray
from privray.cli.main import main
from privray.privacy.coins import Coins
from privray.training import checkpoints, loop
from privray.workflows.align.options import AlignOptions
from privray.workflows.align.splitting import split_rows
from tests import tiny
from tests.helpers import (
    HELD_OUT,
    SAMPLE,
    align_with,
    chat,
    crashing,
    read_jsonl,
    released,
    sentence,
    slow,
    swapped,
    write_jsonl,
)

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.coarse_epsilon]
QUICK = {"epsilon": 2, "batch_size": 24, "validation_pairs": 64}


def same_weights(one, other):
    one, other = (load_file(folder / "model/model.safetensors") for folder in (one, other))
    return all(torch.equal(one[name], other[name]) for name in one)


def perplexity_ratio(run):
    return max(row.get("perplexity_ratio", 0) for row in privray.evaluate(run, data=HELD_OUT)["compared"])


def settings(out):
    return yaml.safe_load((out / "config.yaml").read_text())["options"]


def test_other_true_votes_under_the_same_released_ones_change_nothing(tiny_model, tmp_path, monkeypatch):
    rows = list({(row["prompt"], row["chosen"], row["rejected"]): row for row in read_jsonl(SAMPLE)}.values())
    first = align_with(b"k", write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a", model=tiny_model, **QUICK)
    toss = Coins.toss
    monkeypatch.setattr(Coins, "toss", lambda *given: toss(*given) ^ (given[1] == "flip"))
    monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / "another-home"))
    other = write_jsonl(tmp_path / "b.jsonl", map(swapped, rows))
    second = align_with(b"k", other, tmp_path / "b", model=tiny_model, **QUICK)
    assert released(tmp_path / "a") == released(tmp_path / "b") and settings(tmp_path / "a")["denoise"]
    assert first["verdict"] == second["verdict"] and first["verdict"]["outcome"] == "learned"
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("votes", ["few", "coins"])
def test_without_evidence_it_cannot_tell_and_does_no_harm(votes, tiny_model, tmp_path):
    rng, rows = random.Random(0), read_jsonl(SAMPLE)
    rows = rows[:24] if votes == "few" else [rng.choice([row, swapped(row)]) for row in rows]
    result = align_with(b"k", write_jsonl(tmp_path / "v.jsonl", rows), tmp_path / "run", model=tiny_model, epsilon=1)
    assert result["verdict"]["outcome"] == "cannot tell"
    assert ("--epsilon" if votes == "coins" else "privray evaluate") in result["verdict"]["advice"]
    assert perplexity_ratio(tmp_path / "run") < 1.2


def test_votes_that_hold_only_for_their_own_prompts_are_not_called_learning(tiny_model, tmp_path):
    # Each prompt has a winner of its own, which sixteen people agree on and no other prompt tells of.
    rows = [row | {"rejected": sentence(random.Random(f"{n} {k}"), 1)} for n, row in enumerate(short(30)) for k in "ab"]
    rows = [row | {"id": n} for n, row in enumerate(rows * 8)]
    options = {"method": "dpo", "epochs": 3, "learning_rate": 3e-3, "batch_size": 32, "validation_pairs": 96}
    result = privray.align(rows, model=tiny_model, out=tmp_path / "run", **options)
    assert privray.evaluate(tmp_path / "run", data=rows[:60])["reward_accuracy"] > 0.75
    assert result["verdict"]["outcome"] == "cannot tell"


def short(count):
    rng = random.Random(0)
    return [{"prompt": sentence(rng, 1), "chosen": sentence(rng, 1)} for _ in range(count)]


@hypothesis.settings(max_examples=20)
@given(st.lists(st.integers(0, 30), min_size=20, max_size=200), st.integers(1, 10))
def test_no_held_out_prompt_is_trained_on(tmp_path_factory, prompts, wanted):
    rows = [
        {"prompt": chat(f"Question {prompt}", *["Hm.", f"And {n}?"] * (n % 2)), "chosen": f"a{n}", "rejected": f"b{n}"}
        for n, prompt in enumerate([*prompts, 31])
    ]
    pairs = tmp_path_factory.mktemp("split") / "release"
    privray.release(rows, epsilon=1, drop_quoting_rows=False, fresh_coins=True, out=pairs)
    options = AlignOptions.parse(data=pairs, model="m", out="o", validation_pairs=wanted, batch_size=1, epochs=1)
    split, firsts = split_rows(options, pairs / "pairs"), [row["prompt"][0]["content"] for row in released(pairs)]
    assert len(split.validation) and len(split.train) > len(rows) / 3 - wanted
    assert not {firsts[row] for row in split.train} & {firsts[row] for row in split.validation}


def again(model, out):
    return ["--model", str(model), "--out", str(out), "--resume"]


@pytest.mark.parametrize("options", [{"epsilon": 0.05}, {"epsilon": 0.2, "method": "dp-sgd"}], ids=str)
def test_a_run_whose_counts_leave_no_hope_does_not_look_like_success(options, tiny_model, tmp_path):
    result = align_with(b"k", SAMPLE, tmp_path / "run", model=tiny_model, max_steps=1, **options)
    assert (result["ok"], result["verdict"]["outcome"]) == (False, "hopeless")
    assert main(["align", str(SAMPLE), *again(tiny_model, tmp_path / "run")]) == 1


def ruin_the_last_steps(monkeypatch):
    rate = loop.learning_rate_at
    monkeypatch.setattr(loop, "learning_rate_at", lambda step, stage: 3.0 if step > 12 else rate(step, stage))


def test_a_run_that_goes_bad_keeps_earlier_weights_even_across_a_crash(tiny_model, tmp_path, monkeypatch):
    ruin_the_last_steps(monkeypatch)
    options = QUICK | {"model": tiny_model, "checkpoint_every": 13, "learning_rate": 3e-3}
    result = align_with(b"k", SAMPLE, tmp_path / "whole", **options)
    assert result["parameters"]["training"]["kept_step"] == 8 and result["verdict"]["outcome"] != "damaged"
    assert perplexity_ratio(tmp_path / "whole") < 1.5
    with crashing(checkpoints, "save", on_call=2):
        align_with(b"k", SAMPLE, tmp_path / "resumed", **options)
    align_with(b"k", SAMPLE, tmp_path / "resumed", resume=True, **options)
    assert same_weights(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("options", [{"loss": "unbiased"}, slow({"method": "rr"}), slow({"method": "duchi"})], ids=str)
def test_a_run_with_no_teacher_keeps_its_last_weights_and_says_they_are_damaged(
    options, tiny_model, tmp_path, monkeypatch
):
    ruin_the_last_steps(monkeypatch)
    monkeypatch.setattr(loop, "teach", None)
    result = align_with(b"k", SAMPLE, tmp_path / "run", model=tiny_model, epsilon=2, batch_size=24, **options)
    assert "kept_step" not in result["parameters"]["training"]
    assert result["verdict"]["outcome"] == "damaged" and "--learning-rate" in result["verdict"]["advice"]
    assert not result["ok"] and main(["align", str(SAMPLE), *again(tiny_model, tmp_path / "run")]) == 1


def test_the_teacher_reads_the_same_features_on_the_padded_path(tmp_path, monkeypatch):
    model, seen, teach = tiny.save(tmp_path / "model", "llama"), [], loop.teach
    monkeypatch.setattr(
        loop, "teach", lambda features, *rest: seen.append(torch.tensor(features)) or teach(features, *rest)
    )
    align_with(b"k", SAMPLE, tmp_path / "packed", model=model, max_steps=2, **QUICK)
    monkeypatch.setattr("privray.workflows.align.training_plan.why_not_packed", lambda *_: "the test asks for it")
    privray.align(tmp_path / "packed", out=tmp_path / "padded", model=model, max_steps=2, **QUICK | {"epsilon": None})
    assert seen[0].abs().mean() > 0.01
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)


def test_the_rate_falls_with_repeats_and_noise_and_is_the_same_for_a_release(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("privray.workflows.align.step_size._sensitivity", lambda *_: 7000)
    monkeypatch.setattr("privray.workflows.align.workflow._train", lambda *_: None)

    def rate(name, data, **options):
        given = data if name == "again" else write_jsonl(tmp_path / f"{name}.jsonl", data)
        align_with(b"k", given, tmp_path / name, model=tiny_model, **{"batch_size": 15} | options)
        return settings(tmp_path / name)["learning_rate"]

    def rows(word, texts):
        return [{"prompt": word, "chosen": f"a{n % texts}", "rejected": f"b{n % texts}", "id": n} for n in range(800)]

    assert rate("plain", rows("plain", 800), method="dpo") == 1e-4
    assert rate("repeats", rows("repeats", 200), method="dpo") == 2.5e-5
    assert rate("small steps", rows("small", 800), method="dpo", batch_size=4) == 5.2e-5
    # At this ε, 800 votes tell as much as 48 true ones.
    assert rate("noisy", rows("noisy", 200), epsilon=0.5) == rate("again", tmp_path / "noisy") == 1.2e-5
