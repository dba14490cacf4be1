"""`dp-sgd`, `duchi` and `piecewise` from the file to the sealed run, with the loop in this process."""

import json
from collections import Counter

import numpy as np
import pytest
from safetensors.torch import load_file

import privray
from privray.training import loop, steps
from tests import oracles, tiny
from tests.helpers import (
    HELD_OUT,
    SAMPLE,
    align_with,
    files_holding,
    numbered,
    read_jsonl,
    slow,
    unrecorded,
    write_jsonl,
)

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.coarse_epsilon]


@pytest.fixture
def batches(monkeypatch):
    """Each step's stage and prompts, as the clipper was given them."""
    seen, tokenizer, set_gradient = [], tiny.tokenizer(), steps.DpSgd.set_gradient

    def watch(method, step, pairs, losses):
        seen.append((method.stage.name, [tokenizer.decode(pair.prompt) for pair in pairs]))
        return set_gradient(method, step, pairs, losses)

    monkeypatch.setattr(steps.DpSgd, "set_gradient", watch)
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dp-sgd", "epsilon": 4},
        slow({"method": "dp-sgd", "epsilon": 4, "lora": True}),
        {"method": "duchi", "epsilon": 3},
        slow({"method": "piecewise", "epsilon": 3}),
    ],
    ids=str,
)
def test_each_method_learns_the_preference_with_its_defaults(options, tiny_model, tmp_path):
    result = align_with(b"k", SAMPLE, tmp_path / "run", model=tiny_model, **options)
    assert privray.evaluate(tmp_path / "run", data=HELD_OUT)["reward_accuracy"] > 0.8
    assert result["unit"] == ("record" if options["method"] == "dp-sgd" else "vote")
    assert privray.verify(tmp_path / "run")["ok"] and privray.verify(tmp_path / "run/model")["ok"]
    foreseen = privray.plan(rows=400, method=options["method"], epsilon=options["epsilon"])
    for name in {"steps", "noise_multiplier", "sampling_rate", "epsilon_per_visit"} & set(foreseen):
        assert foreseen[name] == result["parameters"][name]


@pytest.mark.exact_epsilon
def test_the_steps_and_rates_that_ran_are_the_receipts_and_meet_its_epsilon(batches, tiny_model, tmp_path):
    # A skipped row counts as a record, so the rate does not show how many were usable.
    rows = [*numbered(15), *[{"prompt": "p", "chosen": "same", "rejected": "same"}] * 5]
    options = {"method": "dp-sgd", "epsilon": 2, "sft": True, "batch_size": 2, "max_steps": 150}
    result = align_with(b"k", write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run", model=tiny_model, **options)
    receipt = json.loads((tmp_path / "run/receipt.json").read_text())["parameters"]
    assert (receipt["records"], receipt["sampling_rate"], receipt["steps"], result["pairs"]) == (20, 0.1, 300, None)
    assert Counter(stage for stage, _ in batches) == {"sft": 150, "dpo": 150}
    visits = Counter(prompt for _, prompts in batches for prompt in prompts)
    assert len(visits) == 15
    assert visits.total() / 15 / 300 == pytest.approx(0.1, abs=0.015)
    sizes = [len(prompts) for _, prompts in batches]
    assert sizes.count(0) / 300 == pytest.approx(0.9**15, abs=0.07)
    assert sizes[:150] != sizes[150:]
    events = [(receipt["noise_multiplier"], 0.1, len(batches))]
    assert 1.99 < oracles.pld_epsilon(events, result["delta"]) <= 2
    assert oracles.prv_epsilon(events, result["delta"]) == pytest.approx(2, abs=2 * oracles.PRV_ERROR)
    assert len(privray.budget.show(result["account"])["charges"]) == 1


def test_annotators_are_sampled_and_each_gives_one_pair(batches, tiny_model, tmp_path):
    people = [0] * 40 + list(range(1, 10))
    rows = [row | {"prompt": f"by <{n}>", "who": f"w{n}"} for row, n in zip(numbered(49), people, strict=True)]
    options = {"method": "dp-sgd", "epsilon": 2, "annotator_column": "who", "batch_size": 5, "max_steps": 80}
    result = align_with(b"k", write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run", model=tiny_model, **options)
    assert (result["unit"], result["parameters"]["records"]) == ("annotator-records", 10)
    assert all(len(set(prompts)) == len(prompts) for _, prompts in batches)
    rates = np.array(list(Counter(prompt for _, prompts in batches for prompt in prompts).values())) / 80
    assert len(rates) == 10 and np.abs(rates - 0.5).max() < 0.2


@pytest.mark.parametrize("method", ["dp-sgd", "duchi", "piecewise"])
def test_nothing_without_noise_is_published_and_no_text_is_left_behind(method, tiny_model, tmp_path, home, capfd):
    rows = [{key: f"zebrafish {text}" for key, text in row.items()} for row in numbered(20)]
    out, data = tmp_path / "run", write_jsonl(tmp_path / "secret-name.jsonl", rows)
    result = privray.align(data, model=tiny_model, method=method, epsilon=1, sft=True, max_steps=2, out=out)
    published = {key for row in read_jsonl(out / "metrics.jsonl") if row["stage"] == "dpo" for key in row}
    timings = set() if method == "dp-sgd" else {"pairs_per_second", "peak_memory_bytes", "reference_seconds"}
    assert published == {"step", "stage", "learning_rate"} | timings
    assert "loss" in read_jsonl(home / "owner/charges" / result["charge_id"] / "metrics.jsonl")[-1]
    assert not files_holding(out, "zebrafish", "secret-name") and not (out / "pairs").exists()
    kept = {"metrics.jsonl", "source.json"} | ({"questions.npy"} if method == "dp-sgd" else set())
    assert {path.name for path in (home / "owner").rglob("*.*")} == kept
    assert not files_holding(home, "zebrafish")
    assert "zebrafish" not in "".join(capfd.readouterr())


def test_under_dp_sgd_only_the_weights_depend_on_the_records(tiny_model, tmp_path):
    rows = numbered(30)
    neighbour = [rows[0] | {"rejected": rows[0]["chosen"]}, *rows[1:]]
    options = {"model": tiny_model, "method": "dp-sgd", "epsilon": 1, "max_steps": 3, "account": "team"}
    privray.budget.create("team", unit="record", epsilon=2)
    for name, data in (("a", rows), ("b", neighbour)):
        with unrecorded():
            align_with(b"k", write_jsonl(tmp_path / "data.jsonl", data), tmp_path / "run", **options)
        (tmp_path / "run").rename(tmp_path / name)

    def texts(run):
        receipt = json.loads((run / "receipt.json").read_text())
        fields = {key: receipt[key] for key in receipt.keys() - {"created", "charge_id", "files", "signature"}}
        pages = [(run / name).read_text() for name in ("metrics.jsonl", "README.md", "config.yaml", "model/README.md")]
        return fields, list(receipt["files"]), [page.replace(receipt["charge_id"], "") for page in pages]

    assert texts(tmp_path / "a") == texts(tmp_path / "b")


def test_the_seed_fixes_neither_batches_nor_noise(batches, tiny_model, tmp_path):
    for name in "ab":
        privray.align(SAMPLE, model=tiny_model, method="dp-sgd", epsilon=1, seed=1, max_steps=1, out=tmp_path / name)
    a, b = (load_file(tmp_path / name / "model/model.safetensors")["model.embed_tokens.weight"] for name in "ab")
    assert batches[0] != batches[1]
    assert 0.3 < float(((a - b).abs() > 1e-5).float().mean()) < 0.7


def test_opacus_clips_to_the_same_weights(tiny_model, tmp_path, capsys):
    options = {"model": tiny_model, "method": "dp-sgd", "epsilon": 1, "max_steps": 2, "batch_size": 6}
    for clipping in ("auto", "opacus"):
        align_with(b"k", HELD_OUT, tmp_path / clipping, clipping=clipping, **options)
    assert "because --clipping opacus asks for it" in capsys.readouterr().err
    tiny.assert_same(*(load_file(tmp_path / name / "model/model.safetensors") for name in ("auto", "opacus")))


def crash_in_step(monkeypatch, number):
    step, taken = loop.StageRun._step, []

    def crash_once(run, index):
        taken.append((run.stage.name, index))
        figures = step(run, index)
        if len(taken) == number:
            raise KeyboardInterrupt
        return figures

    monkeypatch.setattr(loop.StageRun, "_step", crash_once)
    return taken


@pytest.mark.parametrize(("method", "sft"), [("dp-sgd", False), slow("dp-sgd", True), ("duchi", False)])
def test_steps_lost_in_a_crash_stay_spent(method, sft, tiny_model, tmp_path, monkeypatch):
    data, out = write_jsonl(tmp_path / "a.jsonl", numbered(40)), tmp_path / "run"
    options = {"model": tiny_model, "method": method, "sft": sft, "epsilon": 1, "max_steps": 8, "checkpoint_every": 3}
    options |= {"batch_size": 50}
    taken = crash_in_step(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        privray.align(data, out=out, **options)

    # More rows, or less noise, would not be what was paid for.
    receipt = (out / "receipt.json").read_text()
    for path, text in (
        (data, data.read_text() * 2),
        (out / "receipt.json", receipt.replace('"steps": ', '"steps": 1')),
    ):
        before = path.read_text()
        path.write_text(text)
        with pytest.raises(privray.InputError, match="has changed since this run began"):
            privray.align(data, out=out, resume=True, **options)
        path.write_text(before)

    result = privray.align(data, out=out, resume=True, **options)
    assert len(taken) == len(set(taken)) == result["parameters"]["steps"] == 8 * (1 + sft)
    assert result["parameters"]["training"]["lost_steps"] == 2
    assert [row["step"] for row in read_jsonl(out / "metrics.jsonl")][:5] == [1, 2, 3, 6, 7]
    assert len(privray.budget.show(result["account"])["charges"]) == 1
    assert privray.verify(out)["ok"]


def test_a_run_whose_steps_were_all_lost_is_not_sealed(tiny_model, tmp_path, monkeypatch):
    options = {"model": tiny_model, "method": "dp-sgd", "epsilon": 1, "max_steps": 1, "out": tmp_path / "run"}
    taken = crash_in_step(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        privray.align(HELD_OUT, **options)
    with pytest.raises(privray.PrivRayError, match=r"every step .* was lost"):
        privray.align(HELD_OUT, resume=True, **options)
    assert len(taken) == 1


@pytest.mark.parametrize(
    ("method", "edits"),
    [
        ("dp-sgd", {"noise_multiplier": 0.9, "sampling_rate": 1.5, "steps": 3}),
        ("piecewise", {"epsilon_per_visit": 1.1, "visits": 2, "steps": 30}),
    ],
)
def test_verify_redoes_the_sums(method, edits, tiny_model, tmp_path):
    privray.align(HELD_OUT, model=tiny_model, method=method, epsilon=1, max_steps=2, out=tmp_path / "run")
    path = tmp_path / "run/receipt.json"
    receipt = json.loads(path.read_text())
    for name, factor in edits.items():
        parameters = receipt["parameters"] | {name: receipt["parameters"][name] * factor}
        path.write_text(json.dumps(receipt | {"parameters": parameters}))
        assert any(word in privray.verify(path.parent)["problems"][0] for word in ("ε = 1,", "more steps")), name


def test_what_cannot_be_private_is_refused_before_anything_is_spent(tiny_model, tmp_path):
    privray.budget.create("team", unit="record", epsilon=1.5)
    base = {"model": tiny_model, "method": "dp-sgd", "epsilon": 1, "account": "team", "out": tmp_path / "x"}
    for change, error, cause in [
        ({"validation_pairs": 5}, privray.InputError, "would publish true votes"),
        ({"drop_quoting_rows": True}, privray.InputError, "lets one record remove others"),
        ({"epsilon": None}, privray.InputError, "epsilon is required"),
        ({"method": "rr", "clip_norm": 1}, privray.InputError, "is for method='dp-sgd'"),
        ({"epsilon": 2}, privray.BudgetError, "cap"),
        ({"delta": 0.001}, privray.BudgetError, "cap"),
        ({"method": "duchi"}, privray.BudgetError, "record"),
    ]:
        with pytest.raises(error, match=cause):
            privray.align(HELD_OUT, **base | change)
    assert not privray.budget.show("team")["charges"] and not (tmp_path / "x").exists()
