import json
from pathlib import Path

import pytest

import privray
from privray import BudgetError, InputError
from privray.cli.printing import describe
from privray.workflows.sweep import measures
from privray.workflows.sweep import workflow as sweep
from tests.api.result_types import typed_results  # noqa: F401
from tests.helpers import HELD_OUT, SAMPLE, files_holding, read_jsonl, swapped, write_jsonl, write_prompts

pytestmark = pytest.mark.coarse_epsilon


@pytest.fixture
def small(tiny_model, tmp_path):
    return {"model": tiny_model, "max_steps": 2, "parallel": 1, "out": tmp_path / "sweep"}


def charged():
    return sorted((c["mechanism"], c["epsilon"]) for a in privray.budget.list()["accounts"] for c in a["charges"])


def test_a_sweep_pays_once_for_its_chain_and_goes_on_after_a_stop(small, monkeypatch, tmp_path):
    privray.budget.create("team", unit="vote", epsilon=5)
    data = write_jsonl(tmp_path / "votes.jsonl", read_jsonl(HELD_OUT))
    grid = small | {
        "methods": "privdpo,duchi",
        "epsilons": "1,2",
        "account": "team",
        "held_out": SAMPLE,
        "max_pairs": 20,
    }
    planned = privray.sweep(data, dry_run=True, **grid)
    assert planned["totals"] == [{"unit": "vote", "epsilon": 5, "delta": 0}] and not charged()
    with pytest.raises(BudgetError, match="needs ε = 8"):
        privray.sweep(data, seeds="0,1", **grid)
    assert not charged() and not small["out"].exists()

    train, trained = sweep.train_here, []

    def stop_at_the_third(plan):
        trained.append(plan.out.name)
        if len(trained) == 3:
            raise KeyboardInterrupt
        train(plan)

    monkeypatch.setattr(sweep, "train_here", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        privray.sweep(data, **grid)
    found = privray.sweep(data, **grid)
    assert found["ok"] and len(trained) == 5 and charged() == [("duchi", 1), ("duchi", 2), ("randomized-response", 2)]
    assert [(run["name"], run["epsilon"]) for run in found["best"]] == [
        (f"privdpo-eps{e}-beta0.1-seed0", e) for e in (2, 1)
    ]
    assert privray.verify(found["best"][1]["out"])["totals"][0]["epsilon"] == 2
    assert [len(found[key]) for key in ("curve", "measured")] == [2, 4] and "margin AUC" in describe("sweep", found)
    assert not files_holding(small["out"], "memorization", str(data), str(SAMPLE))
    assert Path(found["owner_report"]).read_text().count("<svg") == 6
    with pytest.raises(InputError, match="began with epsilons"):
        privray.sweep(data, **grid | {"epsilons": 1})
    write_jsonl(data, map(swapped, read_jsonl(HELD_OUT)))
    with pytest.raises(InputError, match="data has changed"):
        privray.sweep(data, **grid)


def test_fresh_coins_cost_a_release_for_each_seed_and_a_release_costs_nothing(small, tmp_path):
    grid = {
        "methods": "privdpo,rr,dp-sgd,dpo",
        "losses": "unbiased,likelihood",
        "epsilons": [0.5, 1],
        "seeds": [0, 1, 2],
    }
    found = privray.sweep(HELD_OUT, dry_run=True, fresh_coins=True, **grid, **small)
    assert len(found["runs"]) == 27
    assert [tuple(total.values()) for total in found["totals"]] == [
        ("vote", 3, 0),
        ("record", 4.5, 6e-5),
        ("none", None, None),
    ]
    privray.release(HELD_OUT, epsilon=1, out=tmp_path / "release")
    free = privray.sweep(tmp_path / "release", epsilons="0.5", learning_rates="1e-3,1e30", **small | {"max_steps": 4})
    assert free["totals"] == [] and len(charged()) == 1
    assert not free["ok"] and "diverged" in free["problems"][0] and free["best"][0]["learning_rate"] == 1e-3


@pytest.mark.slow
def test_synthesis_is_a_method_with_a_control_and_a_judge(small, tiny_encoder, server, without_pools, tmp_path):
    given = {"prompts": write_prompts(tmp_path / "p.txt", 30), "generator": server.url, "encoder": tiny_encoder}
    judging = {"held_out": HELD_OUT, "max_pairs": 8, "judged_prompts": 4, "max_new_tokens": 4, "against": "chosen"}
    privray.synth(HELD_OUT, epsilon=50, out=tmp_path / "judge", **given)
    grid = {"methods": "dpprefsyn,random-reward", "epsilons": 2, "sft": True, "judge": tmp_path / "judge"}
    found = privray.sweep(SAMPLE, **grid, **given, **judging, **small)
    assert charged() == [("dpprefsyn", 2), ("dpprefsyn", 50)] and found["curve"] == []
    assert all(0 <= point[name] <= 1 for point in found["measured"] for name in ("win_rate", "sft_win_rate"))
    real, control = (
        json.loads((small["out"] / "sets" / name / "rewards.json").read_text()) for name in ("eps2", "random-reward")
    )
    assert real["vectors"] != control["vectors"] and all(privray.verify(run["out"])["ok"] for run in found["runs"])


@pytest.mark.parametrize("fault", ["refuses", "rambles", pytest.param("is damaged", marks=pytest.mark.slow)])
def test_a_judge_is_tried_before_a_sweep_spends(fault, small, server, tmp_path):
    judge, server.before = server.url, lambda _: 400 * (fault == "refuses")
    server.reply = lambda *_: ("Well, it depends", "length")
    if fault == "is damaged":
        config = json.loads((small["model"] / "config.json").read_text())
        config |= {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "reward"}}
        (judge := tmp_path / "judge").mkdir()
        (judge / "config.json").write_text(json.dumps(config))
        (judge / "model.safetensors").write_text("cut short")
    with pytest.raises(InputError, match=r"judge cannot be used|does not load as a classifier"):
        privray.sweep(HELD_OUT, epsilons=1, held_out=SAMPLE, judge=judge, **small)
    assert not charged() and not server.asked


@pytest.mark.slow
def test_runs_go_side_by_side_on_ray(small):
    found = privray.sweep(HELD_OUT, methods="privdpo,dp-sgd", epsilon=1, held_out=SAMPLE, **small | {"parallel": 2})
    assert found["ok"] and len(found["measured"]) == 2 and charged() == [("dp-sgd", 1), ("randomized-response", 1)]


def test_each_seeds_best_settings_stand_for_it_unless_choosing_would_cost_privacy():
    def run(method, rate, seed, accuracy):
        validation = {"reward_accuracy": accuracy, "reward_margin": rate} if method == "rr" else None
        point = {"method": method, "epsilon": 1, "learning_rate": rate, "beta": 0.1, "seed": seed, "source": "one"}
        point["unit"] = "vote"
        return point | {"validation": validation, "measured": {"x": rate + seed, "x_interval": [0, 10]}}

    runs = [run(m, r, s, 0.9 if r - 1 == s else 0.6) for m in ("rr", "dp-sgd") for r in (1, 2) for s in (0, 1)]
    found = [(p["method"], p["learning_rate"], p["x"]) for p in measures.curve(runs, "measured")]
    assert found == [("rr", None, 2), ("dp-sgd", 1, 1.5), ("dp-sgd", 2, 2.5)]
    assert measures.curve(runs, "measured")[0]["x_interval"] == pytest.approx([2 - 13.654, 2 + 13.654], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": "privdpo,magic", "epsilons": 1}, "^methods should"),
        ({"methods": "rr"}, "epsilons is required"),
        ({"epsilons": "1,0"}, "^epsilons should"),
        ({"epsilons": 1, "epsilon": 2}, "not both"),
        ({"epsilons": 1, "clip_norm": 1}, "clip_norm is for dp-sgd"),
        ({"epsilons": 1, "methods": "dpprefsyn"}, "needs prompts"),
        ({"epsilons": 1, "held_out": "missing.jsonl"}, "does not exist"),
        ({"epsilons": 1, "max_length": 9999}, "past the model's"),
    ],
)
def test_a_mistake_stops_a_sweep_before_it_spends(options, cause, small):
    with pytest.raises(InputError, match=cause):
        privray.sweep(HELD_OUT, **options, **small)
    assert not charged()
