"""Thumbs through the commands that train and measure."""

import numpy as np
import pytest

import privray
from privray import InputError
from privray.privacy.coins import Coins
from privray.training.verdict import thumb_metrics, verdict
from privray.workflows.align import workflow as align
from privray.workflows.align.options import FitRewardOptions
from privray.workflows.audit import votes as audit
from privray.workflows.audit.options import VoteAuditOptions
from tests.helpers import HELD_OUT, SAMPLE, align_with, as_thumbs, read_jsonl, spent, write_jsonl, write_prompts

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.coarse_epsilon]
THUMBS, UNSEEN = as_thumbs(read_jsonl(SAMPLE)), as_thumbs(read_jsonl(HELD_OUT), 3)
QUICK = {"max_steps": 2, "learning_rate": 1e-3}


def test_kto_learns_the_preference_from_unbalanced_thumbs(tiny_model, tmp_path):
    result = align_with(
        b"k", write_jsonl(tmp_path / "a.jsonl", THUMBS), out := tmp_path / "run", model=tiny_model, epsilon=2
    )
    training = result["parameters"]["training"]
    assert (training["objective"], training["loss"], training["denoise"]) == ("kto", "unbiased", False)
    assert result["validation"]["thumbs"] == 40 and spent() == 2 and privray.verify(out)["ok"]
    assert privray.evaluate(out, data=HELD_OUT, samples=0)["reward_accuracy"] >= 0.85


def test_a_reward_model_learns_from_thumbs_and_is_measured_on_them(tiny_model, tmp_path):
    data, out = write_jsonl(tmp_path / "a.jsonl", THUMBS), tmp_path / "run"
    result = align.run(FitRewardOptions.parse(data=data, out=out, model=tiny_model, epsilon=2), Coins(b"k"))
    assert result["parameters"]["training"]["objective"] == "logistic"
    assert privray.evaluate(out, data=HELD_OUT)["reward_accuracy"] > 0.8
    found = privray.evaluate(out, data=UNSEEN)
    assert found["thumbs"] == 64 and found["reward_auc_interval"][0] > 0.5 and "reward_accuracy" not in found
    ups, downs = ([len(row["completion"]) for row in UNSEEN if row["label"] == side] for side in (True, False))
    by_length = np.mean((np.sign(np.subtract.outer(ups, downs)) + 1) / 2)
    assert found["compared"][-1]["reward_auc"] == pytest.approx(by_length)
    assert found["differences"][0]["difference"] == pytest.approx(found["reward_auc"] - by_length)


def test_raising_every_reward_is_not_learning():
    is_down, rewards = np.arange(500) % 10 == 0, 2 + np.random.default_rng(0).random(500)

    def outcome(rewards):
        row = thumb_metrics(np.where(is_down, -rewards, rewards), is_down, np.zeros(500))
        return verdict([row | {"step": 1, "stage": "dpo"}], None, judged_by_reward=False)["outcome"]

    assert (outcome(rewards), outcome(rewards - is_down / 2)) == ("cannot tell", "learned")


def test_sft_reads_no_thumb(tiny_model, tmp_path):
    weights = []
    for name, is_turned in (("a", False), ("b", True)):
        rows = [row | {"label": row["label"] ^ is_turned} for row in THUMBS[:12]]
        privray.align(rows, model=tiny_model, method="dpo", sft=True, out=tmp_path / name, **QUICK)
        weights.append([(tmp_path / name / part / "model.safetensors").read_bytes() for part in ("reference", "model")])
    assert weights[0][0] == weights[1][0] and weights[0][1] != weights[1][1]


def test_releases_of_thumbs_mix_with_each_other_but_not_with_pairs(tiny_model, tmp_path):
    for name, rows in (("a", THUMBS[:20]), ("b", THUMBS[20:40]), ("pairs", read_jsonl(HELD_OUT))):
        privray.release(rows, epsilon=1, out=tmp_path / name)
    privray.align([tmp_path / "a", tmp_path / "b"], model=tiny_model, out=tmp_path / "run", **QUICK)
    assert privray.verify(tmp_path / "run")["ok"]
    with pytest.raises(InputError, match="some of these releases have thumbs"):
        privray.align([tmp_path / "a", tmp_path / "pairs"], model=tiny_model, out=tmp_path / "mixed")


@pytest.mark.parametrize(
    ("command", "is_thumbs", "options", "cause"),
    [
        ("align", True, {"objective": "dpo"}, "cannot train on thumbs.*choose from kto"),
        ("align", False, {"objective": "kto"}, "cannot train on pairs"),
        ("align", True, {"method": "duchi"}, "DPO's own slope"),
        ("align", True, {"method": "piecewise"}, "DPO's own slope"),
        ("align", True, {"denoise": True}, "denoise=True needs pairs"),
        ("fit_reward", True, {"objective": "bradley-terry"}, "choose from logistic"),
        ("sweep", True, {}, "needs pairs"),
        ("sweep", False, {"objective": "kto"}, "cannot train on pairs"),
        ("synth", True, {}, "needs pairs"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_the_charge(command, is_thumbs, options, cause, tiny_model, tmp_path):
    models = {"model": tiny_model}
    if command == "synth":
        models = {"generator": tiny_model, "prompts": write_prompts(tmp_path / "prompts.txt", 4)}
    with pytest.raises(InputError, match=cause):
        getattr(privray, command)(THUMBS if is_thumbs else SAMPLE, epsilon=1, out=tmp_path / "out", **models, **options)
    assert not (tmp_path / "out").exists() and not privray.budget.list()["accounts"]


def test_an_audit_finds_the_flip_rate_of_thumbs_and_catches_a_model_that_learns_them_by_heart(tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", THUMBS[:30])
    found = audit.run(VoteAuditOptions.parse(target=data, epsilon=1, canaries=4000), Coins(b"k"))
    attack = found["attacks"]["release"]
    assert found["ok"] and attack["right"] / 4000 == pytest.approx(1 / (1 + np.exp(-1)), abs=0.025)
    training = {"model": tiny_model, "method": "dpo", "epochs": 6, "batch_size": 32, "learning_rate": 5e-3}
    found = audit.run(VoteAuditOptions.parse(target=data, canaries=60, **training), Coins(b"k"))
    assert found["attacks"]["model"]["epsilon_lower_bound"] > 1 and spent() == 0


def test_a_run_on_thumbs_is_measured_on_thumbs_and_never_as_pairs(tiny_model, tmp_path):
    data, unseen = write_jsonl(tmp_path / "a.jsonl", THUMBS[:30]), write_jsonl(tmp_path / "b.jsonl", UNSEEN)
    privray.align(data, model=tiny_model, epsilon=2, out=(out := tmp_path / "run"), **QUICK)
    own, base, _ = privray.evaluate(out, data=unseen, samples=1)["compared"]
    assert {"reward_auc", "likelihood_auc", "drift"} <= set(own) and "likelihood_auc" in base
    assert privray.audit.votes(out, held_out=unseen, canaries=0)["training_pairs"] >= 8
    for refused, cause in (
        (lambda: privray.audit.votes(out, held_out=HELD_OUT), "should have thumbs"),
        (lambda: privray.audit.membership(out, held_out=unseen), "needs pairs"),
        (lambda: privray.audit.instances(data, model=tiny_model, epsilon=1), "needs pairs"),
        (lambda: privray.evaluate(out, data=unseen, group_column="label"), "needs pairs"),
    ):
        with pytest.raises(InputError, match=cause):
            refused()
