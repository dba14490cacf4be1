"""TRL's trainers on a synthetic set, as it was written."""

import numpy as np
import pytest
import trl
from datasets import load_dataset

import privray
from privray.generation.local import LocalGenerator
from privray.generation.protocols import ResponseSettings
from privray.models.source import find_model
from tests import tiny
from tests.helpers import SAMPLE, chat, released, synth_with, write_prompts
from tests.synthesis.grpo import follow_recipe


@pytest.fixture
def synthetic(without_pools, server, tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    options = {"prompts": write_prompts(tmp_path / "prompts.txt", 16), "generator": server.url, "epsilon": 4}
    synth_with(b"k", SAMPLE, tmp_path / "set", encoder=tiny_encoder, **options)
    return tmp_path / "set"


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_an_offline_trainer_reads_the_pairs_and_its_loss_falls(kind, synthetic, tiny_model, tmp_path):
    pairs = load_dataset("parquet", data_files=f"{synthetic}/pairs/*.parquet", split="train")
    settings = {"max_steps": 8, "learning_rate": 3e-3, "logging_steps": 1, "per_device_train_batch_size": 16}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    config = getattr(trl, f"{kind}Config")(str(tmp_path / "trl"), **settings, **quiet)
    trainer = getattr(trl, f"{kind}Trainer")(str(tiny_model), args=config, train_dataset=pairs)
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert losses[-1] < losses[0] - 0.1
    tokens = trainer.train_dataset[0]["input_ids" if kind == "SFT" else "chosen_ids"]
    assert pairs[0]["chosen"][0]["content"] in tiny.tokenizer().decode(tokens)


def test_the_reward_takes_strings_or_messages_and_ranks_as_the_pairs_do(synthetic):
    reward, rows = privray.rewards(synthetic), released(synthetic)
    prompts, chosen, rejected = ([row[name] for row in rows] for name in ("prompt", "chosen", "rejected"))
    assert (np.array(reward(prompts, chosen)) > reward(prompts=prompts, completions=rejected, unused=1)).all()
    assert reward([" Hi"], ["Yes"]) == reward([chat("Hi")], [chat("Hi", "Yes")[1:]]) and reward([], []) == []
    with pytest.raises(privray.InputError, match="one completion for each"):
        reward(["Hi"], ["Yes", "No"])


@pytest.mark.slow
def test_grpo_raises_the_reward_and_seals_its_policy(synthetic, tiny_model, tmp_path):
    follow_recipe(privray.rewards(synthetic), tiny_model, tmp_path, steps=40, tokens=4, rate=1e-2)
    reward, prompt = privray.rewards(synthetic), (("user", "public question 1"),)

    def rewards_of(model):
        engine = LocalGenerator.of(find_model(str(model)), "transformers", ResponseSettings(128, 4, 1)).start()
        return np.array(reward([prompt[0][1]] * 128, [text for text, _ in engine.generate([prompt], 0).candidates[0]]))

    before, after = rewards_of(tiny_model), rewards_of(tmp_path / "policy")
    assert after.mean() > before.mean() + before.std() / 2
    verified = privray.verify(tmp_path / "policy")
    assert (verified["ok"], verified["charge_checked"], verified["epsilon"]) == (True, True, 4)
    assert verified["signature_checked"]
