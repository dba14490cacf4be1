"""`privray synth` from the file to the sealed folder, with the engine and the scorer in this process."""

import json
import shutil

import numpy as np
import pytest

import privray
from privray.mechanisms.dpprefsyn import recipes
from privray.reward import embedding
from privray.synthesis import pools
from privray.synthesis.output import ShardStore
from tests import oracles
from tests.chat_server import DISLIKED, LIKED, help_desk
from tests.helpers import (
    HELD_OUT,
    SAMPLE,
    align_with,
    files_holding,
    read_jsonl,
    released,
    slow,
    swapped,
    synth_with,
    write_jsonl,
    write_prompts,
)

pytestmark = [pytest.mark.usefixtures("without_pools"), pytest.mark.coarse_epsilon]


@pytest.fixture
def public(server, tmp_path):
    return {"prompts": write_prompts(tmp_path / "prompts.txt", 40), "generator": server.url}


@pytest.fixture
def make(public, tiny_encoder, tmp_path):
    def run(out="set", data=SAMPLE, key=b"k", **options):
        return synth_with(key, data, tmp_path / out, **public | {"encoder": tiny_encoder, "epsilon": 4} | options)

    return run


def charges():
    return [c for a in privray.budget.list()["accounts"] for c in privray.budget.show(a["name"])["charges"]]


def said(row, side):
    return row[side][0]["content"]


def test_the_pairs_carry_the_private_preference_and_its_opposite(make, tmp_path):
    make()
    make("opposite", write_jsonl(tmp_path / "swapped.jsonl", map(swapped, read_jsonl(SAMPLE))), fresh_coins=True)
    for out, (good, bad) in (("set", (LIKED, DISLIKED)), ("opposite", (DISLIKED, LIKED))):
        agreeing = [said(row, "chosen") in good and said(row, "rejected") in bad for row in released(tmp_path / out)]
        assert len(agreeing) > 30 and np.mean(agreeing) > 0.85


@pytest.mark.exact_epsilon
@pytest.mark.parametrize("options", [{"protect": "row"}, slow({"recipe": "paper"})], ids=str)
def test_one_charge_covers_it_and_no_private_string_gets_out(options, make, server, home, tmp_path, capsys):
    rows = [{k: f"zebrafish {v}" for k, v in row.items()} for row in read_jsonl(SAMPLE)]
    rows = [row | {"who": f"zebrafish {n % 90}"} for n, row in enumerate(rows)]
    rows += [{"prompt": "zebrafish", "chosen": "same", "rejected": "same", "who": "zebrafish 90"}]
    result = make(data=write_jsonl(tmp_path / "zebrafish.jsonl", rows), **options)
    assert "zebrafish" not in str([result, server.requests, capsys.readouterr()])
    assert not files_holding(tmp_path / "set", "zebrafish")
    assert [path.name for path in files_holding(home, "zebrafish")] == ["source.json"]
    [charge], receipt = charges(), json.loads((tmp_path / "set/receipt.json").read_text())
    unit, count = ("annotator-records", 91) if "recipe" in options else ("record", 401)
    assert (charge["unit"], charge["epsilon"], charge["delta"]) == (unit, 4, 1e-5)
    assert (receipt["unit"], receipt["epsilon"], receipt["parameters"]["records"]) == (unit, 4, count)
    events = [tuple(event.values()) for event in receipt["parameters"]["sums"].values()]
    assert 3.9 < oracles.prv_epsilon(events, receipt["delta"]) < 4 + 2 * oracles.PRV_ERROR
    assert privray.verify(tmp_path / "set")["ok"]
    min(receipt["parameters"]["sums"].values(), key=lambda one: one["noise_multiplier"])["noise_multiplier"] *= 0.9
    (tmp_path / "set/receipt.json").write_text(json.dumps(receipt))
    assert "its noise gives" in privray.verify(tmp_path / "set")["problems"][0]


def test_the_noise_is_fresh_whatever_the_seed(make, public, tiny_encoder, tmp_path):
    for out in "ab":
        privray.synth(HELD_OUT, epsilon=1, encoder=tiny_encoder, seed=1, fresh_coins=True, out=tmp_path / out, **public)
    first, second = (json.loads((tmp_path / out / "rewards.json").read_text())["vectors"] for out in "ab")
    assert not np.allclose(first, second) and len(charges()) == 2


def test_an_annotators_many_votes_weigh_as_one(make, tmp_path, monkeypatch):
    totals, fit = [], recipes.fit

    def watch(plan, noisy, features):
        totals.append(noisy._contributors.total(recipes.bounded_sums.difference_moment))
        return fit(plan, noisy, features)

    monkeypatch.setattr(recipes, "fit", watch)
    rows = [row | {"who": n % 20 if n < 60 else "busy"} for n, row in enumerate(read_jsonl(SAMPLE))]
    for name, kept in (("all", rows), ("less", rows[:60])):
        make(name, write_jsonl(tmp_path / f"{name}.jsonl", kept), annotator_column="who", fresh_coins=True)
    assert np.linalg.norm(totals[0] - totals[1]) == pytest.approx(1, abs=1e-3)


def test_responses_that_the_encoder_cannot_tell_apart_give_nothing(make, tmp_path, monkeypatch):
    """Their difference is rounding error, which depends on the other rows."""
    seen, responses = [], embedding.Encoder.responses

    def rounded_badly(encoder, *texts):
        return (features := responses(encoder, *texts)) + np.random.default_rng(0).normal(0, 1e-6, features.shape)

    monkeypatch.setattr(embedding.Encoder, "responses", rounded_badly)
    monkeypatch.setattr(embedding.np, "save", lambda path, rows, save=np.save: seen.append(rows) or save(path, rows))
    rows = [{"prompt": "p", "chosen": "word " * 99 + "a", "rejected": "word " * 99 + "b"}]
    make(data=write_jsonl(tmp_path / "a.jsonl", rows))
    assert not seen[0]["difference"].any()


def test_more_pairs_and_training_cost_nothing(make, tiny_model, tmp_path, without_ray):
    first = make()
    more = {"prompts": write_prompts(tmp_path / "more.txt", 9), "max_new_tokens": 8, "candidates": 3}
    trained = align_with(b"k", tmp_path / "set", tmp_path / "run", model=tiny_model, sft=True, epochs=3)
    assert privray.evaluate(tmp_path / "run", data=HELD_OUT)["reward_accuracy"] > 0.8
    assert privray.evaluate(tmp_path / "run", data=tmp_path / "set")["votes"] == "synthetic"
    # A run holds the rewards too, and its model can generate.
    again = privray.synth(tmp_path / "run", generator=tmp_path / "run", out=tmp_path / "more", **more)
    repeated = privray.submit(tmp_path / "more/config.yaml", set=[f"out={tmp_path}/repeated"])
    assert released(tmp_path / "repeated") == released(tmp_path / "more") and again["pairs"] >= 8
    for result in (trained, again, repeated):
        assert (result["charge_id"], result["epsilon"], result["totals"]) == (first["charge_id"], 4, first["totals"])
        assert privray.verify(result["out"])["ok"]
    assert (tmp_path / "more/rewards.json").read_text() == (tmp_path / "set/rewards.json").read_text()
    assert len(charges()) == 1


def test_sft_on_synthetic_pairs_takes_the_chosen_response(make, tiny_model, tmp_path, without_ray, monkeypatch):
    make()
    stages = []
    monkeypatch.setattr("privray.workflows.align.workflow.launch", lambda plan, *_: stages.extend(plan.stages) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        privray.align(tmp_path / "set", model=tiny_model, sft=True, out=tmp_path / "run")
    assert stages[0].objective == "sft-chosen"


def test_a_generator_that_was_trained_without_privacy_shows_on_the_receipt(make, tiny_model, tmp_path, without_ray):
    privray.align(HELD_OUT, model=tiny_model, method="dpo", lora=True, max_steps=1, out=tmp_path / "leaky")
    result = make(generator=tmp_path / "leaky", max_prompts=3, max_new_tokens=4)
    assert {total["unit"] for total in result["totals"]} == {"record", "none"}
    assert any("generator was trained on: a run in its lineage" in limit for limit in result["not_protected"])
    assert privray.verify(tmp_path / "set")["ok"]


def test_what_a_release_cannot_do_is_refused(make, public, tiny_model, tmp_path):
    make()
    privray.release(HELD_OUT, epsilon=1, out=tmp_path / "votes")
    ours, out = tmp_path / "set", tmp_path / "next"
    for attempt, cause in (
        (lambda: privray.synth(ours, epsilon=1, out=out, **public), "leave out epsilon"),
        (lambda: privray.synth(ours, recipe="paper", out=out, **public), "fitted with recipe='default'"),
        (lambda: privray.synth(ours, encoder=tiny_model, out=out, **public), "needs encoder"),
        (lambda: privray.synth(tmp_path / "votes", out=out, **public), "holds no rewards"),
        (lambda: privray.release(ours, epsilon=4, out=out), "synthetic"),
        (lambda: privray.align(ours, model=tiny_model, method="dp-sgd", out=out), "no true votes"),
    ):
        with pytest.raises(privray.InputError, match=cause):
            attempt()
    (ours / "rewards.json").write_text((ours / "rewards.json").read_text().replace("1", "2"))
    with pytest.raises(privray.InputError, match=r"rewards\.json has changed"):
        privray.rewards(ours)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": None}, "epsilon is required"),
        ({"prompts": "/no/such.txt"}, "--prompts /no/such.txt cannot be read"),
        ({"prompts": SAMPLE}, "names the private data"),
        ({"generator": "/no/such/model"}, "not a folder"),
        ({"generator": "tiny", "tensor_parallel": 2}, "GPUs"),
        ({"generator": "tiny", "engine": "vllm"}, "vLLM is not installed"),
        ({"generator": "tiny", "max_new_tokens": 256}, "no prompt leaves room"),
        ({"generator": "tiny", "generator_model": "x"}, "only for a --generator that is a URL"),
        ({"tensor_parallel": 2}, "not for a --generator that is a URL"),
        ({"encoder": "damaged"}, "not a sentence encoder"),
        ({"candidates": 1}, "--candidates"),
        ({"min_actors": 3, "max_actors": 2}, "--min-actors"),
        ({"drop_quoting_rows": True}, "one record remove others"),
    ],
    ids=str,
)
def test_bad_input_spends_nothing(options, cause, make, tiny_model, tiny_encoder, tmp_path):
    (shutil.copytree(tiny_encoder, tmp_path / "damaged") / "model.safetensors").write_text("cut")
    folders = {"tiny": tiny_model, "damaged": tmp_path / "damaged"}
    with pytest.raises(privray.InputError, match=cause):
        make(**{name: folders.get(value, value) for name, value in options.items()})
    assert not charges() and not (tmp_path / "set").exists()


def test_a_full_account_refuses_before_the_generator_is_asked(make, server):
    privray.budget.create("team", unit="record", epsilon=3)
    with pytest.raises(privray.BudgetError):
        make(account="team")
    assert not server.requests


def test_a_stopped_job_goes_on_where_it_was_without_the_private_data(make, public, server, tmp_path):
    data = shutil.copy(SAMPLE, tmp_path / "private.jsonl")
    server.before = lambda _: 404 * (len(server.asked) > 20)
    with pytest.raises(privray.PrivRayError, match="Repeat the command"):
        make(data=data)
    done = {pair.prompt[0][1] for pair in ShardStore(tmp_path / "set").outcomes()}
    assert len(done) == 16 and privray.verify(tmp_path / "set")["ok"]
    server.before, server.requests = lambda _: None, []
    data.unlink()
    with pytest.raises(privray.InputError, match="began with --candidates 5"):
        make(data=data, candidates=3)
    with pytest.raises(privray.InputError, match="--prompts has changed"):
        make(data=data, prompts=write_prompts(tmp_path / "other.txt", 41))
    with pytest.raises(privray.InputError, match="no pairs yet"):
        privray.align(tmp_path / "set", model="any", out=tmp_path / "run")
    result = make(data=data, key=b"other")
    assert len(server.asked) == 24 and not done & set(server.asked)
    privray.synth(tmp_path / "set", out=tmp_path / "whole", **public)
    assert released(tmp_path / "set") == released(tmp_path / "whole")
    assert make(data=data, resume=True) == result and len(charges()) == 1
    assert privray.verify(tmp_path / "set")["ok"] and not (tmp_path / "set/shards").exists()
    with pytest.raises(privray.InputError, match="already holds"):
        make(data=data)


def test_a_crash_after_the_charge_replays_the_same_noise_for_free(make, tmp_path, monkeypatch):
    fits, fit = [], recipes.fit
    monkeypatch.setattr(recipes, "fit", lambda *given: fits.append(fit(*given)) or (fits[1:] and fits[1]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make(key=b"first")
    assert not (tmp_path / "set").exists()
    make(key=b"second")
    np.testing.assert_array_equal(fits[0].vectors, fits[1].vectors)
    assert len(charges()) == 1


def test_every_prompt_is_a_pair_or_a_counted_drop_and_the_report_shows_text_as_text(make, server, tmp_path):
    def reply(prompt, number):
        odd = {"0": ("", "stop"), "1": ("same", "stop"), "2": (f"cut {number}", "length")}
        return odd.get(prompt[-1], (f"<script>{help_desk(prompt, number)[0]}", "stop"))

    server.reply = reply
    result = make(gap_quantile=0.25, clusters=1, drop_cut_off=True)
    reasons = {pools.EMPTY: 4, pools.IDENTICAL: 4, pools.CUT_OFF: 4, pools.SMALL_GAP: 7}
    assert (result["dropped"], result["pairs"], result["prompts"]) == (reasons, 21, 40)
    assert sum(row["prompts"] for row in read_jsonl(tmp_path / "set/metrics.jsonl")) == 40
    page = (tmp_path / "set/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("<svg") == 3
    assert f"Dropped 7 because {pools.SMALL_GAP}" in page

    unfiltered = {"prompts": tmp_path / "prompts.txt", "generator": server.url, "gap_quantile": 0, "drop_cut_off": True}
    privray.synth(tmp_path / "set", out=tmp_path / "all", **unfiltered)
    rows, reward = released(tmp_path / "all"), privray.rewards(tmp_path / "set")
    scores = [reward([row["prompt"] for row in rows], [row[side] for row in rows]) for side in ("chosen", "rejected")]
    gaps, kept = np.subtract(*scores), np.array([row in released(tmp_path / "set") for row in rows])
    assert 0 < gaps[~kept].max() <= gaps[kept].min() + 1e-6


def test_a_generator_that_gives_nothing_leaves_the_rewards_to_use_again(make, public, server, tmp_path):
    server.reply = lambda *_: ("same", "stop")
    with pytest.raises(privray.PrivRayError, match="no prompt gave a pair: dropped 40 because"):
        make()
    server.reply = help_desk
    assert privray.synth(tmp_path / "set", out=tmp_path / "again", **public)["pairs"] and len(charges()) == 1


def test_private_prompts_are_refused_before_paying_and_by_later_runs_on_the_rewards(make, tmp_path):
    copied = write_prompts(tmp_path / "copied.txt", 20)
    copied.write_text(copied.read_text() + max((row["prompt"] for row in read_jsonl(SAMPLE)), key=len).upper() + "\n")
    with pytest.raises(privray.InputError, match="--prompts are in the private data"):
        make(prompts=copied)
    assert not charges() and not (tmp_path / "set").exists()

    make()
    with pytest.raises(privray.InputError, match="--prompts are in the private data"):
        make("later", tmp_path / "set", prompts=copied)
    assert make("allowed", prompts=copied, allow_shared_prompts=True)["pairs"] and len(charges()) == 1


def test_the_same_data_gets_the_same_rewards_for_free_and_other_options_are_asked_about(make, tmp_path):
    make()
    make("again", key=b"other")
    assert (tmp_path / "again/rewards.json").read_bytes() == (tmp_path / "set/rewards.json").read_bytes()
    with pytest.raises(privray.InputError, match="--fresh-coins"):
        make("other", clusters=2)
    assert len(charges()) == 1
