"""`align --rounds`: training on the model's own answers, under a reward that was paid for once."""

import json
from pathlib import Path

import pytest

import privray
from privray import InputError
from privray.privacy.receipt import read_receipt
from privray.synthesis import steering
from privray.workflows.align import rounds
from tests.helpers import (
    align_with,
    crashing,
    files_holding,
    read_jsonl,
    release_with,
    sentences,
    slow,
    spent,
    swapped,
    unrecorded,
    write_jsonl,
    write_prompts,
)

pytestmark = pytest.mark.coarse_epsilon

ROWS = sentences(40)


@pytest.fixture
def quick(tiny_model, tiny_encoder, monkeypatch):
    monkeypatch.setenv("PRIVRAY_ENCODER", str(tiny_encoder))
    sizes = {"rounds": 2, "round_prompts": 24, "candidates": 3, "max_new_tokens": 12, "batch_size": 8}
    return {"model": tiny_model, "engine": "transformers", "learning_rate": 1e-4, **sizes}


def weights(out):
    [file] = Path(out, "model").glob("*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("source", ["data", slow("release"), "central", "reward", slow("synthetic")])
def test_rounds_begin_from_anything_that_was_paid_for_and_add_nothing(source, quick, tiny_model, tmp_path):
    made, public, more = tmp_path / "made", write_prompts(tmp_path / "public.txt", 30), {}
    if source in ("release", "central"):
        privray.release(ROWS, epsilon=2, method=source if source == "central" else None, out=made)
    elif source == "reward":
        privray.fit_reward(ROWS, model=tiny_model, epsilon=2, max_steps=2, out=made)
    elif source == "synthetic":
        privray.synth(ROWS, epsilon=2, prompts=public, generator=tiny_model, max_new_tokens=6, out=made)
        more = {"prompts": public, "lora": True}
    else:
        made, more = ROWS, {"epsilon": 2}
    found = privray.align(made, out=tmp_path / "run", **quick, **more)
    assert [one["round"] for one in found["rounds"]] == [1, 2]
    [account] = privray.budget.list()["accounts"]
    assert (found["epsilon"], account["spent_epsilon"], [one["epsilon"] for one in found["totals"]]) == (2, 2, [2])
    assert privray.verify(tmp_path / "run")["problems"] == [] and not (tmp_path / "run/rounds").exists()
    assert read_receipt(tmp_path / "run/model").training.rounds == 2
    assert (tmp_path / "run/model/adapter_config.json").exists() == ("lora" in more)
    assert "Verdict" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_rounds_raise_the_reward_and_stop_at_the_target(quick, tmp_path):
    release_with(b"k", [str(write_jsonl(tmp_path / "a.jsonl", ROWS))], tmp_path / "made", epsilon=8, method="central")
    options = quick | {"rounds": 12, "round_prompts": 80, "candidates": 6, "learning_rate": 1e-3, "kl": 3}
    found = privray.align(tmp_path / "made", out=tmp_path / "run", **options)
    *earlier, last = (one for one in found["rounds"] if one["is_kept"])
    assert last["reward_gain"] > 3 and last["kl"] <= 1.5 * 3 and all(one["kl"] < 0.9 * 3 for one in earlier)


def test_swapping_the_true_votes_under_a_fixed_release_changes_nothing(quick, tmp_path):
    data = write_jsonl(tmp_path / "votes.jsonl", ROWS)
    privray.release(data, epsilon=1, out=tmp_path / "made")
    first = privray.align(data, epsilon=1, out=tmp_path / "a", **quick)
    write_jsonl(data, map(swapped, ROWS))
    second = privray.align(tmp_path / "made", out=tmp_path / "b", **quick)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") and first["rounds"] == second["rounds"]
    # The test can fail: other released votes do give another model.
    with unrecorded():
        align_with(b"k" * 32, data, tmp_path / "c", epsilon=1, fresh_coins=True, **quick)
    assert weights(tmp_path / "c") != weights(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "call"), [slow("_answer", 1), slow("_train", 1), slow("_measure", 2), ("_train", 2), slow("run", 1)]
)  # fmt: skip
def test_a_stopped_run_resumes_to_the_same_model(name, call, quick, tmp_path):
    privray.release(ROWS, epsilon=2, out=tmp_path / "made")
    whole, before = privray.align(tmp_path / "made", out=tmp_path / "whole", **quick), spent()
    with crashing(rounds.Rounds, name, on_call=call):
        privray.align(tmp_path / "made", out=tmp_path / "run", **quick)
    resumed = privray.align(tmp_path / "made", out=tmp_path / "run", model=quick["model"], resume=True)
    assert weights(tmp_path / "run") == weights(tmp_path / "whole") and resumed["rounds"] == whole["rounds"]
    assert spent() == before


def test_a_round_that_games_the_reward_is_undone(quick, tmp_path, monkeypatch, capfd):
    privray.release(ROWS, epsilon=2, out=tmp_path / "made")
    verdicts = iter([None, "its answers repeat", "its answers repeat"])
    kept, remove = {}, rounds.remove_folder

    def remembering(folder):
        if folder.name == "model" and folder.exists():
            kept[folder.parent.name] = weights(folder.parent)
        remove(folder)

    monkeypatch.setattr(steering.Change, "gaming", lambda *_: next(verdicts))
    monkeypatch.setattr(rounds, "remove_folder", remembering)
    found = privray.align(tmp_path / "made", out=tmp_path / "run", **quick | {"rounds": 6})
    assert [one["is_kept"] for one in found["rounds"]] == [True, False, False]
    assert set(kept) == {"002", "003"} and weights(tmp_path / "run") not in kept.values()
    assert "round 2 is undone, because its answers repeat" in "".join(capfd.readouterr())
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["kept_step"] == 3


def test_secret_text_needs_public_prompts_and_stays_out_of_the_run(quick, tiny_model, tmp_path):
    given = {"model": tiny_model, "method": "dp-sgd", "epsilon": 2, "max_steps": 2, "batch_size": 8}
    privray.fit_reward(ROWS, out=tmp_path / "reward", **given)
    private = write_jsonl(tmp_path / "private.jsonl", [{"prompt": row["prompt"].upper()} for row in ROWS[:2]])
    for more, message in (({}, "needs prompts"), ({"prompts": private}, "in the private data too")):
        with pytest.raises(InputError, match=message):
            privray.align(tmp_path / "reward", out=tmp_path / "run", **quick, **more)
        assert not (tmp_path / "run").exists()
    public = write_prompts(tmp_path / "public.txt", 30)
    found = privray.align(tmp_path / "reward", out=tmp_path / "run", prompts=public, **quick)
    assert found["unit"] == "record" and not files_holding(tmp_path / "run", *(row["prompt"] for row in ROWS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dp-sgd"}, "fit-reward"),
        ({"prompts": "missing.txt"}, "prompts.*missing.txt"),
        ({"max_new_tokens": 100_000}, "max_new_tokens=100000"),
        ({"rounds": None, "kl": 3}, "kl needs rounds"),
    ],
)
def test_what_rounds_cannot_do_is_refused_before_the_charge(options, message, quick, tmp_path):
    with pytest.raises(InputError, match=message):
        privray.align(ROWS, epsilon=1, out=tmp_path / "run", **quick | options)
    assert not spent() and not (tmp_path / "run").exists()


def test_a_rounds_unsealed_model_still_carries_the_runs_charge(quick, tmp_path):
    with crashing(rounds.Rounds, "_train"):
        privray.align(ROWS, epsilon=1, out=tmp_path / "run", **quick)
    given = {"model": tmp_path / "run/rounds/001/model", "epsilon": 2, "max_steps": 1}
    assert privray.align(sentences(8, seed=4), out=tmp_path / "next", **given)["totals"][0]["epsilon"] == 3


def test_a_resume_on_other_prompts_or_a_later_format_is_refused(quick, tmp_path):
    public, out = write_prompts(tmp_path / "public.txt", 30), tmp_path / "run"
    with crashing(rounds.Rounds, "_train"):
        privray.align(ROWS, epsilon=1, prompts=public, out=out, **quick)
    write_prompts(public, 31)
    with pytest.raises(InputError, match="prompts has changed"):
        privray.align(ROWS, model=quick["model"], out=out, resume=True)
    file = out / "rounds/000/answers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade PrivRay"):
        privray.align(ROWS, model=quick["model"], out=out, resume=True)
