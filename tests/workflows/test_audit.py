import math
from pathlib import Path

import pytest

import privray
from privray import InputError
from privray.cli.main import main
from privray.mechanisms.votes import randomized_response as votes
from privray.privacy.coins import Coins
from privray.privacy.noise import Noise
from privray.workflows.audit import votes as vote_audit
from privray.workflows.audit.options import VoteAuditOptions
from tests.api.result_types import typed_results  # noqa: F401
from tests.helpers import (
    HELD_OUT,
    SAMPLE,
    files_holding,
    numbered,
    read_jsonl,
    slow,
    synth_with,
    write_jsonl,
    write_prompts,
)

pytestmark = pytest.mark.coarse_epsilon

# Enough for the small model to learn its canaries by heart.
OVERFIT = {"canaries": 100, "guesses": 100, "epochs": 6, "batch_size": 25, "learning_rate": 1e-2}


def audit(data, **options):
    return vote_audit.run(VoteAuditOptions.parse(target=data, **options), Coins(b"k"))


@pytest.fixture
def few(tmp_path):
    return write_jsonl(tmp_path / "few.jsonl", numbered(20))


def test_the_audit_of_a_release_is_nearly_tight_and_costs_and_leaves_nothing(home):
    found = audit(HELD_OUT, epsilon=1)
    attack = found["attacks"]["release"]
    assert attack["canaries"] == 20_000 and attack["epsilon_lower_bound"] > 0.9 and found["ok"]
    assert privray.budget.list()["accounts"] == [] and not list(home.rglob("*.parquet"))
    assert found["report"].startswith(str(home / "owner")) and "<svg" in Path(found["report"]).read_text()


def test_a_release_that_flips_too_seldom_is_caught(monkeypatch, capsys):
    monkeypatch.setattr(votes, "_ROUND_UP", 0.8)
    assert main(["audit", "votes", str(HELD_OUT), "--epsilon", "1", "--canaries", "12000"]) == 1
    assert "THE CLAIM IS FALSE" in capsys.readouterr().out


def test_an_annotators_vote_is_held_against_its_share_of_epsilon(tmp_path):
    people = (0, 1, "Nan")
    data = write_jsonl(tmp_path / "d.jsonl", [row | {"who": people[n % 3]} for n, row in enumerate(numbered(9))])
    found = audit(data, epsilon=2, annotator_column="who", max_per_annotator=2, canaries=3000)
    assert found["claim_for_a_vote"]["epsilon"] == 1 and 0.8 < found["attacks"]["release"]["epsilon_lower_bound"] < 1.1


@pytest.mark.slow
def test_overfitted_dpo_leaks_and_dp_sgd_without_its_noise_is_caught(few, tiny_model, monkeypatch, home):
    leaky = audit(few, model=tiny_model, method="dpo", **OVERFIT)
    assert leaky["attacks"]["model"]["epsilon_lower_bound"] > 2 and leaky["claim_for_a_vote"] is None
    monkeypatch.setattr(Noise, "add_gaussian", lambda *_: None)
    broken = audit(few, model=tiny_model, method="dp-sgd", epsilon=0.2, **OVERFIT)
    assert not broken["ok"] and broken["attacks"]["model"]["epsilon_lower_bound"] > 1
    assert not list(home.rglob("*.safetensors"))


@pytest.mark.parametrize("method", ["privdpo", slow("rr"), "duchi", slow("piecewise"), "dp-sgd", "dpprefsyn"])
def test_each_real_mechanism_stays_under_its_claim(method, few, tiny_model, tiny_encoder):
    """With the settings under which the two above give themselves away."""
    given = {"encoder": tiny_encoder, "canaries": 300} if method == "dpprefsyn" else {"model": tiny_model, **OVERFIT}
    is_record = method.startswith("dp")
    given |= {"epsilon": 0.2, "delta": 1e-9} if is_record else {"epsilon": 0.4}
    found = audit(few, method=method, confidence=1 - 1e-6, **given)
    assert found["ok"] and found["claim_for_a_vote"]["epsilon"] == 0.4
    assert all(one["epsilon_lower_bound"] <= 0.4 < one["most_provable"] for one in found["attacks"].values())


@pytest.mark.slow
def test_a_run_on_random_votes_shows_its_memory_and_its_members(tiny_model, tmp_path, without_ray):
    from privray.auditing.canaries import as_rows, make_canaries

    texts, won = make_canaries(160, Coins(b"k"))
    rows = list(as_rows(texts, won.tolist(), ["-"] * 160))
    data, unseen = write_jsonl(tmp_path / "d.jsonl", rows[:120]), write_jsonl(tmp_path / "h.jsonl", rows[110:])
    settings = {"epochs": 6, "batch_size": 20, "learning_rate": 1e-2, "validation_pairs": 40}
    privray.align(data, model=tiny_model, method="dpo", sft=True, out=(run := tmp_path / "run"), **settings)
    found = privray.audit.votes(run)
    assert (found["training_pairs"], found["unseen_pairs"]) == (80, 40) and "attacks" not in found
    assert found["training_accuracy"] > 0.9 and found["memorization_advantage_interval"][0] > 0.15
    attacks = privray.audit.membership(run, held_out=unseen)
    assert 40 <= attacks["non_members"] < 50 and all(a["auc_interval"][0] > 0.55 for a in attacks["attacks"].values())
    assert privray.audit.votes(run, canaries=10)["attacks"]["model"]["canaries"] == 10
    privray.release(data, epsilon=1, annotator_column="none", out=tmp_path / "release")
    privray.align(tmp_path / "release", model=tiny_model, max_steps=1, out=tmp_path / "private")
    with pytest.raises(InputError, match="not trained on this data"):
        privray.audit.membership(tmp_path / "private", data=HELD_OUT)
    assert privray.audit.membership(tmp_path / "private")["members"] == 4


def test_a_synthetic_set_does_not_show_its_members(tiny_encoder, server, without_pools, tmp_path):
    rows = read_jsonl(SAMPLE)
    data, unseen = write_jsonl(tmp_path / "d.jsonl", rows[::2]), write_jsonl(tmp_path / "h.jsonl", rows[1::2])
    given = {"prompts": write_prompts(tmp_path / "p.txt", 12), "generator": server.url, "encoder": tiny_encoder}
    synth_with(b"k", data, tmp_path / "set", epsilon=1, **given)
    with pytest.raises(InputError, match="give held_out"):
        privray.audit.membership(tmp_path / "set")
    found = privray.audit.membership(tmp_path / "set", held_out=unseen)["attacks"]
    assert len(found) == 3 and all(0.38 < one["auc"] < 0.62 for one in found.values())
    assert found["loss"]["rates"][-1]["most_allowed"] == pytest.approx(0.1 * math.e, abs=1e-4)


@pytest.mark.slow
def test_a_record_with_a_small_gradient_leaks_less_than_the_worst_case(tiny_model, tmp_path, home):
    long = {"chosen": "a b c d e f g h " * 6, "rejected": "z y x w v u " * 8}
    rows = [row | {"id": n} | (long if n == 7 else {}) for n, row in enumerate(numbered(30))]
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    given = {"model": tiny_model, "epsilon": 2, "max_steps": 3, "runs": 2, "parallel": 1, "id_column": "id"}
    found = privray.audit.instances(data, ids="3,7", clip_norm=1000, **given)
    large, small = found["records"]
    assert (large["record"], small["record"]) == ("7", "3") and large["median_norm"] > 2 * small["median_norm"]
    assert 0 < small["divergence"] < large["divergence"] < found["worst_case"] / 100 and len(small["by_step"]) == 3
    unnamed = privray.audit.instances(data, points=1, clip_norm=1e-3, **given | {"runs": 1, "id_column": None})
    assert "question " in Path(unnamed["report"]).read_text() and "question " not in str(unnamed)
    [clipped] = unnamed["records"]
    assert (clipped["share_of_worst_case"], clipped["clipped_share"]) == (pytest.approx(1), 1)
    assert privray.budget.list()["accounts"] == [] and not files_holding(home, "good 3")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "epsilon is required"),
        ({"epsilon": 1, "method": "dp-sgd"}, "give model"),
        ({"epsilon": 1, "epochs": 2}, "epochs has no part"),
        ({"epsilon": 1, "model": "m", "canaries": 4, "guesses": 5}, "too few"),
    ],
)
def test_an_audit_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        privray.audit.votes(HELD_OUT, **options)
