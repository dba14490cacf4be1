"""A reward model that `fit-reward` trained: as `synth`'s scorer, as a function, and as the reward of GRPO."""

import json
import random
import shutil

import numpy as np
import pytest

import privray
from privray import InputError
from privray.data.pairs import Comparison
from privray.generation.local import LocalGenerator
from privray.generation.protocols import ResponseSettings
from privray.methods.checks import lineage_problems
from privray.models.source import find_model
from privray.privacy.receipt import read_receipt
from privray.synthesis.output import ShardStore
from tests import tiny
from tests.helpers import (
    SAMPLE,
    chat,
    crashing,
    read_jsonl,
    release_with,
    released,
    spent,
    swapped,
    write_jsonl,
    write_prompts,
)
from tests.synthesis.grpo import follow_recipe
from tests.training.test_model_kinds import their_rewards


@pytest.fixture
def reward_run(tiny_model, tmp_path):
    privray.fit_reward(SAMPLE, model=tiny_model, epsilon=3, lora=True, max_steps=4, out=tmp_path / "reward")
    return tmp_path / "reward"


@pytest.fixture
def generating(without_pools, server, tmp_path):
    return {"prompts": write_prompts(tmp_path / "prompts.txt", 24), "generator": server.url}


def test_its_pairs_are_free_ranked_by_it_and_trained_on(reward_run, generating, tiny_model, tmp_path):
    made = privray.synth(reward_run, out=(out := tmp_path / "set"), **generating)
    texts = [
        Comparison(
            (("user", row["prompt"][0]["content"]),), row["chosen"][0]["content"], row["rejected"][0]["content"], False
        )
        for row in released(out)
    ]
    rewards = their_rewards(reward_run / "model", texts, together=True)
    assert len(texts) > 10 and (rewards[:, 0] > rewards[:, 1]).all()
    assert (made["unit"], made["epsilon"], made["charge_id"]) == ("vote", 3, read_receipt(reward_run).charge_id)
    assert made["not_protected"][0].startswith("The text that the reward model was trained on")
    assert "Clusters" not in (out / "report.html").read_text()

    trained = privray.align(out, model=tiny_model, max_steps=1, out=tmp_path / "policy")
    assert trained["totals"] == made["totals"] == [{"unit": "vote", "epsilon": 3, "delta": 0}] and spent() == 3
    for folder in (out, tmp_path / "policy"):
        verified = privray.verify(folder)
        assert verified["ok"] and verified["charge_checked"] and verified["signature_checked"]
    assert lineage_problems(read_receipt(out).model_copy(update={"epsilon": 1.0}))
    with pytest.raises(InputError, match=f"holds no rewards; give {reward_run}"):
        privray.rewards(out)


def test_pairs_from_a_model_without_privacy_claim_none(generating, tiny_model, tmp_path):
    privray.fit_reward(SAMPLE, model=tiny_model, method="dpo", max_steps=2, out=tmp_path / "reward")
    made = privray.synth(tmp_path / "reward/model", out=tmp_path / "set", **generating)
    assert (made["unit"], made["epsilon"]) == ("none", None) and made["protected"].startswith("Nothing")
    assert privray.verify(tmp_path / "set")["ok"]


def test_a_stopped_job_goes_on_only_with_the_same_model(reward_run, generating, tiny_model, tmp_path):
    for option in ({"epsilon": 1}, {"clusters": 2}):
        with pytest.raises(InputError, match=next(iter(option))):
            privray.synth(reward_run, out=tmp_path / "set", **generating, **option)
    with crashing(ShardStore, "add"):
        privray.synth(reward_run, out=tmp_path / "set", **generating)
    reward_run.rename(tmp_path / "kept")
    privray.fit_reward(SAMPLE, model=tiny_model, method="dpo", max_steps=1, out=reward_run)
    with pytest.raises(InputError, match="no longer the reward model"):
        privray.synth(reward_run, out=tmp_path / "set", **generating)
    shutil.rmtree(reward_run)
    (tmp_path / "kept").rename(reward_run)
    assert privray.synth(reward_run, out=tmp_path / "set", **generating)["epsilon"] == 3


def test_an_edited_model_or_base_is_refused(tmp_path):
    base, run = tiny.save(tmp_path / "base", "llama"), tmp_path / "run"
    privray.fit_reward(SAMPLE, model=base, epsilon=1, lora=True, max_steps=1, out=run)
    tiny.save(base, "llama-untied")
    with pytest.raises(InputError, match="no longer those"):
        privray.rewards(run)
    config = run / "model/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    with pytest.raises(InputError, match="does not match its receipt"):
        privray.rewards(run)


def test_as_a_function_it_gives_transformers_rewards_and_the_best_of_n(reward_run):
    reward, answers = privray.rewards(reward_run), ["Sorry, let me look.", "No."]
    expected = their_rewards(reward_run / "model", [Comparison((("user", "Hi"),), *answers, False)])[0]
    assert reward(["Hi", chat("Hi")], answers, unused=1) == pytest.approx(expected.tolist(), abs=1e-5)
    assert reward.best_of("Hi", answers) == reward.best_of("Hi", answers[::-1]) == answers[expected.argmax()]
    assert reward([], []) == [] and np.isfinite(reward(["Hi", "long " * 999], ["", "long " * 999])).all()
    with pytest.raises(InputError, match="one or more"):
        reward.best_of("Hi", [])


def test_votes_lead_to_online_rl(reward_run, tiny_model, tmp_path):
    follow_recipe(privray.rewards(reward_run), tiny_model, tmp_path, steps=15, tokens=2, rate=2e-2)
    reward, prompt = privray.rewards(reward_run), (("user", "public question 1"),)

    def rewards_of(model):
        engine = LocalGenerator.of(find_model(str(model)), "transformers", ResponseSettings(128, 2, 1)).start()
        return np.array(reward([prompt[0][1]] * 128, [text for text, _ in engine.generate([prompt], 0).candidates[0]]))

    before, after = rewards_of(tiny_model), rewards_of(tmp_path / "policy")
    assert after.mean() > before.mean() + before.std() / 2
    verified = privray.verify(tmp_path / "policy")
    assert (verified["ok"], verified["signature_checked"], verified["unit"], spent()) == (True, True, "vote", 3)


def test_a_model_that_fits_a_reward_of_noise_passes_on_that_rewards_signal(
    generating, tiny_encoder, tiny_model, tmp_path
):
    rng = random.Random(0)
    coins = write_jsonl(tmp_path / "coins.jsonl", [rng.choice([row, swapped(row)]) for row in read_jsonl(SAMPLE)])
    signal = release_with(b"k", coins, tmp_path / "central", method="central", epsilon=1, encoder=tiny_encoder)[
        "parameters"
    ]["signal"]["z"]
    privray.fit_reward(
        tmp_path / "central", model=tiny_model, learning_rate=3e-3, validation_pairs=100, out=tmp_path / "reward"
    )
    assert signal < 2.33 < read_jsonl(tmp_path / "reward/metrics.jsonl")[-1]["held_out_signal"]
    assert privray.synth(tmp_path / "reward", out=tmp_path / "set", **generating)["parameters"]["signal"]["z"] <= signal
