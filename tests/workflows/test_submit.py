"""Job specs, in this process. tests/cluster submits them to a cluster."""

import pytest
import yaml
from transformers import AutoConfig

import privray
from privray import BudgetError, InputError
from privray.artifacts.specs import load_spec
from privray.jobs import memory_check as fit
from privray.jobs.steps import Step, read_job
from privray.models.sizing import ModelSize
from privray.runtime.capacity import Capacity
from privray.runtime.placement import Workers
from tests import tiny
from tests.helpers import HELD_OUT, ROOT, people, read_jsonl, swapped, write_jsonl

CHAIN = ROOT / "jobs/privdpo-laptop.yaml"
QWEN_32B = {
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
}


@pytest.mark.parametrize("spec", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_bundled_job_specs_are_valid(spec):
    needed = [name for name, value in load_spec(spec).get("variables", {"data": None}).items() if value is None]
    assert read_job(spec, [f"{name}=given" for name in needed]).steps


def test_a_finished_step_is_not_run_or_charged_again(tiny_model, tmp_path, without_ray, monkeypatch):
    privray.budget.create("team", unit="vote", epsilon=1)
    held_out = write_jsonl(tmp_path / "held.jsonl", read_jsonl(HELD_OUT))
    settings = [f"data={HELD_OUT}", f"held_out={held_out}", f"out={tmp_path}/job", "account=team", "align.max-steps=1"]
    with pytest.raises(InputError, match="step align: "):
        privray.submit(CHAIN, set=[*settings, f"model={tmp_path}"])
    settings.append(f"model={tiny_model}")
    first = privray.submit(CHAIN, set=settings)
    assert [step["name"] for step in first["steps"]] == ["release", "align", "evaluate", "verify"]
    monkeypatch.setattr("privray.workflows.align.workflow.launch", None)
    assert privray.submit(CHAIN, set=settings) == first and len(privray.budget.show("team")["charges"]) == 1
    write_jsonl(held_out, map(swapped, read_jsonl(HELD_OUT)))
    margin = privray.submit(CHAIN, set=settings)["steps"][2]["reward_margin"]
    assert margin == pytest.approx(-first["steps"][2]["reward_margin"])
    with pytest.raises(InputError, match=r"began with epsilon=1"):
        privray.submit(CHAIN, set=[*settings, "epsilon=0.5"])
    with pytest.raises(BudgetError, match="step release"):
        privray.submit(CHAIN, set=[*settings, f"out={tmp_path}/other", "fresh-coins=true"])


@pytest.mark.parametrize(
    ("change", "overrides", "cause"),
    [
        (lambda spec: spec["steps"][2]["options"].update(colour=1), [], "step evaluate: --colour is not an option"),
        (lambda spec: spec["steps"][1]["options"].update(out="$out/release"), [], "two steps have the out"),
        (lambda spec: spec["steps"].append(spec["steps"][3]), [], "two steps have the name verify"),
        (lambda spec: spec["steps"][1].update(command="serve"), [], "`command` should be"),
        (lambda spec: spec["steps"][1].pop("options"), [], "step 2: it needs"),
        (lambda spec: spec["variables"].pop("model"), [], "not under `variables`"),
        (lambda spec: spec["variables"].update(model=None), [], "needs set='model=VALUE'"),
        (lambda spec: spec.update(steps=[]), [], "`steps` should be a list"),
        (lambda spec: spec.update(format_version=99), [], "upgrade PrivRay"),
        (lambda spec: None, ["epsilom=2"], "no such variable or option"),
        (lambda spec: None, ["train.epochs=2"], "no such step"),
        (lambda spec: None, ["epochs=-1"], "step align: epochs"),
    ],
)
def test_a_mistake_in_any_step_stops_the_first(change, overrides, cause, tmp_path):
    change(spec := load_spec(CHAIN))
    (file := tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    with pytest.raises(InputError, match=cause):
        privray.submit(file, set=[f"out={tmp_path}/job", *overrides])
    assert privray.budget.list()["accounts"] == []


def test_a_password_is_not_sent_to_a_cluster(monkeypatch):
    url = "postgresql://me:hunter2@db/ledger"
    with pytest.raises(InputError, match="holds a password") as raised:
        privray.submit(CHAIN, set=f"ledger={url}", address="http://127.0.0.1:1")
    monkeypatch.setenv("PRIVRAY_LEDGER", url)
    with pytest.raises(InputError, match="pass_env PRIVRAY_LEDGER"):
        privray.submit(CHAIN, address="http://127.0.0.1:1")
    assert "hunter2" not in str(raised.value)


def test_an_autoscalers_limits_are_its_capacity():
    kinds = {
        "head": {"resources": {"CPU": 2}, "max_workers": 0},
        "cpu": {"resources": {"CPU": 8}, "max_workers": 4},
        "gpu": {"resources": {"CPU": 16, "GPU": 4}, "max_workers": 2},
    }
    capacity = Capacity.of_autoscaler({"available_node_types": kinds, "head_node_type": "head", "max_workers": 3})
    assert (capacity.total("GPU"), capacity.total("CPU"), capacity.can_grow) == (8, 42, False)
    assert Capacity.of_autoscaler({}) is None


def test_a_models_size_is_what_transformers_and_peft_count():
    model = tiny.model("qwen2")
    size, total = ModelSize.of(model.config), model.num_parameters()
    assert (size.parameters, 4 * size.lora) == (total, tiny.with_lora(model).get_nb_trainable_parameters()[0])


def test_a_model_that_does_not_fit_is_refused_with_what_would(tmp_path, monkeypatch):
    AutoConfig.for_model("qwen2", **QWEN_32B).save_pretrained(tmp_path / "32b")
    monkeypatch.setattr(fit, "find_workers", lambda count: Workers(count, 8, 80 * 10**9, True))
    monkeypatch.setattr(fit, "find_capacity", lambda: Capacity([({"GPU": 8, "CPU": 64}, 1)]))
    monkeypatch.setattr(fit, "describe_gpu", lambda: (40 * 10**9, True))

    def room(command, **values):
        return fit.require_room(Step("big", command, {"data": "d", "out": "o", **values}), lambda _: None)

    with pytest.raises(InputError, match=r"use --workers 1\d \(Ray can have 8 GPUs\) or --lora"):
        room("align", model=tmp_path / "32b", workers=8)
    # Weights, gradients and two moments in float32 are 16 bytes for each of 32.8 billion parameters.
    assert 32.8e9 < room("align", model=tmp_path / "32b", workers=16)["bytes_each"] < 2 * 32.8e9
    assert room("align", model=tmp_path / "32b", workers=8, lora=True)["workers"] == 8
    with pytest.raises(InputError, match="--tensor-parallel 2"):
        room("synth", generator=tmp_path / "32b", prompts="p")


@pytest.mark.parametrize("spec", ["privdpo-laptop", "reward-model", "synth-then-train", "baselines"])
def test_an_answer_to_a_question_goes_to_the_steps_that_read_private_data(spec):
    path = ROOT / f"jobs/{spec}.yaml"
    unset = [f"{name}={name}" for name, value in load_spec(path)["variables"].items() if value is None]
    steps = read_job(path, [*unset, "data=votes", "protect=row"]).steps
    paying = [step for step in steps if step.command in ("release", "align", "fit-reward", "synth")]
    assert [step.options.protect for step in paying] == [
        "row" if step.values["data"] == "votes" else None for step in paying
    ]


def test_the_shipped_specs_protect_each_person(tiny_model, tmp_path, without_ray):
    data = write_jsonl(tmp_path / "votes.jsonl", people(300, 2))
    settings = [f"data={data}", f"model={tiny_model}", f"out={tmp_path}/job", "max-steps=1"]
    released, trained = privray.submit(CHAIN, set=settings)["steps"][:2]
    assert (released["unit"], released["pairs"], trained["unit"]) == ("annotator-votes", 150, "annotator-votes")
