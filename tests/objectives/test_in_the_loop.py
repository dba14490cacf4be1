"""Each objective under each method, from the file to the sealed run."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from safetensors.torch import load_file

import privray
from privray.objectives import CORRECTIONS, OBJECTIVES
from privray.training.kinds import POLICY
from privray.training.reference import Reference
from privray.training.verdict import validation_metrics
from privray.workflows.align.options import TrainingOptions
from tests.helpers import HELD_OUT, SAMPLE, align_with, as_thumbs, read_jsonl, write_jsonl

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.coarse_epsilon]
METHODS = [
    *({"method": "privdpo", "epsilon": 2, "loss": name} for name in CORRECTIONS),
    {"method": "dp-sgd", "epsilon": 12, "max_steps": 8, "batch_size": 100},
    {"method": "dpo"},
]


def test_the_flags_offer_what_the_tables_hold():
    fields = TrainingOptions.model_fields
    assert set(get_args(get_args(fields["objective"].annotation)[0])) == set(OBJECTIVES)
    assert set(get_args(get_args(fields["loss"].annotation)[0])) == set(CORRECTIONS)


def data_for(name, folder, count=None):
    rows = read_jsonl(SAMPLE)[:count]
    return write_jsonl(folder / "data.jsonl", as_thumbs(rows) if OBJECTIVES[name].takes_thumbs else rows)


def label(options):
    return options.get("loss", options["method"])


# DPO's own runs are tested with the workflows.
@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"dpo"}))
@pytest.mark.parametrize(
    "options", [*METHODS, {"method": "privdpo", "epsilon": 2}, {"method": "rr", "epsilon": 2}], ids=label
)
def test_an_objective_trains_under_every_method(name, options, tiny_model, tmp_path, monkeypatch):
    row, calls, out = OBJECTIVES[name], [], tmp_path / "run"
    monkeypatch.setitem(POLICY.objectives, name, replace(row, loss=lambda *given: calls.append(1) or row.loss(*given)))
    options = options | {"max_steps": 2, "batch_size": 8, "learning_rate": 1e-3, "objective": name}
    result = align_with(b"k", data_for(name, tmp_path, 16), out, model=tiny_model, **options)
    assert calls and [step["stage"] for step in read_jsonl(out / "metrics.jsonl")] == ["dpo", "dpo"]
    training = result["parameters"]["training"]
    assert (training["objective"], training["beta"]) == (name, row.default_beta)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny_model, out / "model"))
    assert all(weight.isfinite().all() and not weight.equal(before[key]) for key, weight in after.items())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, id=f"{name}-{label(options)}")
        for name in sorted(set(OBJECTIVES) - {"dpo"})
        for options in METHODS
        # ORPO's limits, as the docs state them. On this random model it reaches 50% and 72%.
        if (name, label(options)) not in (("orpo", "likelihood"), ("orpo", "dp-sgd"))
    ],
)
@pytest.mark.slow
def test_an_objective_learns_the_preference(name, options, tiny_model, tmp_path):
    align_with(b"k", data_for(name, tmp_path), out := tmp_path / "run", model=tiny_model, objective=name, **options)
    assert privray.evaluate(out, data=HELD_OUT, samples=0)["reward_accuracy"] > 0.8
    assert privray.verify(out)["ok"]


@pytest.mark.parametrize("name", [name for name, row in OBJECTIVES.items() if not row.has_dpo_slope])
@pytest.mark.parametrize("method", ["duchi", "piecewise"])
def test_duchi_and_piecewise_refuse_another_slope_before_anything_is_spent(name, method, tiny_model, tmp_path):
    with pytest.raises(privray.InputError, match="DPO's own slope"):
        privray.align(SAMPLE, model=tiny_model, objective=name, method=method, epsilon=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", [name for name, row in OBJECTIVES.items() if not row.needs_reference])
def test_an_objective_that_needs_no_reference_scores_none(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.delattr(Reference, "scores")
    options = {"method": "dpo", "objective": name, "max_steps": 1, "beta": 0.1, "learning_rate": 1e-3}
    result = privray.align(read_jsonl(SAMPLE)[:8], model=tiny_model, out=tmp_path / "run", **options)
    assert result["parameters"]["training"]["beta"] == 0.1


@pytest.mark.parametrize(("at_start", "now", "is_clear"), [(1, 1, False), (-2, -1, False), (-1, 1, True)])
def test_without_a_reference_a_signal_needs_margins_that_are_right_and_have_moved(at_start, now, is_clear):
    found = validation_metrics(np.full(50, float(now)), np.zeros(50), np.full(50, float(at_start)))
    assert (found["held_out_signal"] > 3) == is_clear
