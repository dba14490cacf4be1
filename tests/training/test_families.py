"""Every family in `tests/families.py`, with LoRA and without. The oracle is the model as transformers builds it."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from peft import PeftModel, get_peft_model

import privray
from privray.mechanisms.dp_sgd import operations
from privray.mechanisms.dp_sgd.gradient import PrivateGradient
from privray.models.loading import load_config, start_policy
from privray.models.policy import why_not_packed
from privray.models.sharding import ShardedModel
from privray.models.source import find_model
from privray.training import checkpoints, loop
from tests import clipped, families, leave_one_out, tiny
from tests.families import FAMILIES
from tests.helpers import ROOT, align_with, crashing, numbered, write_jsonl

CPU, PAIRS = torch.device("cpu"), tiny.random_pairs(4, seed=1)
over_families = pytest.mark.parametrize("name", families.each())
with_lora_and_without = pytest.mark.parametrize("lora", [None, 4], ids=["full", "lora"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: families.save(tmp_path_factory.mktemp(name), name))


def started(folder, name, lora, dtype=torch.float32):
    """As training starts it, but with an adapter that already does something."""
    torch.manual_seed(0)
    policy = start_policy(find_model(str(folder)), dtype, lora, packed=FAMILIES[name].fast_path)
    for key, weight in policy.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.1)
    return policy


def own_model(name, policy):
    """With the policy's adapter. A weight that text does not reach is frozen, so ours must train just the others."""
    model = families.model(name)
    if policy.model is not policy.causal_lm:
        model.name_or_path = policy.causal_lm.name_or_path
        model = get_peft_model(model, deepcopy(policy.model.active_peft_config)).eval()
        adapter = {key: weight for key, weight in policy.model.named_parameters() if weight.requires_grad}
        assert not model.load_state_dict(adapter, strict=False).unexpected_keys
    tiny.naive_log_probs(model, PAIRS[:1]).sum().backward()
    for weight in model.parameters():
        weight.requires_grad_(weight.grad is not None)
    return model


@with_lora_and_without
@over_families
def test_log_probabilities_and_gradients_are_the_models_own(name, lora, saved):
    assert (why_not_packed(load_config(find_model(str(saved(name)))), 128) is None) == FAMILIES[name].fast_path
    policy, pairs = started(saved(name), name, lora), tiny.random_tree(6, seed=1)
    own = own_model(name, policy)
    found, expected = policy(pairs), tiny.naive_log_probs(own, pairs)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    slopes = torch.randn(found.shape)
    tiny.assert_same(
        tiny.gradients(policy.model, (found * slopes).sum()), tiny.gradients(own, (expected * slopes).sum())
    )


@with_lora_and_without
@over_families
def test_dp_sgds_norms_and_sum_are_a_loop_over_pairs(name, lora, saved, monkeypatch, process_group):
    policy = started(saved(name), name, lora)
    expected, norms, clip_norm = clipped.plain_sum(own_model(name, policy), PAIRS)
    clipper = PrivateGradient(ShardedModel(policy, CPU, torch.float32, 1024, recompute=True), clip_norm, 1)
    for bonus in clipped.FORMS.values():
        monkeypatch.setattr(operations, "_DENSE_BONUS", bonus)
        _, found = clipper.set(PAIRS, lambda _, log_probs: clipped.loss_of(log_probs), clipped.NO_NOISE, 1)
        assert sorted(found.tolist()) == pytest.approx(sorted(norms), rel=1e-3)
        tiny.assert_same({key: weight.grad for key, weight in clipper.model.trainable.items()}, expected)


@pytest.mark.parametrize(("lora", "quantize"), [(None, None), (4, None), (4, "nf4")], ids=["full", "lora", "nf4"])
@over_families
def test_leaving_one_out_moves_the_sum_by_at_most_the_clip_norm(name, lora, quantize, saved, process_group):
    model = ShardedModel(started(saved(name), name, lora, torch.bfloat16), CPU, torch.bfloat16, 1024, False, quantize)
    assert any(weight.dtype == torch.uint8 for weight in model.policy.parameters()) == bool(quantize)
    leave_one_out.check(clipped.sum_with_reference(PrivateGradient(model, leave_one_out.CLIP_NORM, 1)), PAIRS[:3], [1])


@pytest.mark.slow
@with_lora_and_without
@over_families
def test_a_run_resumes_exports_and_reloads(name, lora, saved, tmp_path, monkeypatch, without_ray, capsys):
    scores, save, restore, export = {}, checkpoints.save, checkpoints.restore, loop.export

    def saving(folder, stage, step, model, *rest):
        save(folder, stage, step, model, *rest)
        scores["saved"] = model.score(PAIRS)

    def restoring(folder, stage, model, optimizer):
        scores["base"], step = model.score(PAIRS), restore(folder, stage, model, optimizer)
        scores["restored"] = model.score(PAIRS)
        return step

    def exporting(model, *rest):
        scores["trained"] = model.score(PAIRS)
        export(model, *rest)

    monkeypatch.setattr(checkpoints, "save", saving)
    monkeypatch.setattr(checkpoints, "restore", restoring)
    monkeypatch.setattr(loop, "export", exporting)
    data, run = write_jsonl(tmp_path / "votes.jsonl", numbered(8)), tmp_path / "run"
    options = {"model": saved(name), "lora_rank": lora, "method": "dp-sgd", "epsilon": 1, "max_length": 128}
    options |= {"batch_size": 2, "max_steps": 2, "checkpoint_every": 1, "learning_rate": 0.05}
    with crashing(checkpoints, "save"):
        align_with(b"k", data, run, **options)
    align_with(b"k", data, run, resume=True, **options)
    assert ("slower padded path" not in capsys.readouterr().err) == FAMILIES[name].fast_path
    assert torch.equal(scores["restored"], scores["saved"])
    for before, after in (("base", "restored"), ("restored", "trained")):
        assert float((scores[before] - scores[after]).abs().max()) > 0.01

    def load(folder):
        model, info = families.auto_class(name).from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not info["missing_keys"] and not info["unexpected_keys"]
        assert (folder / "preprocessor_config.json").exists() == bool(FAMILIES[name].vision)
        return model

    if lora:
        privray.export(run, out=tmp_path / "merged")
    whole = tmp_path / ("merged" if lora else "run") / "model"
    for model in [load(whole), *([PeftModel.from_pretrained(load(saved(name)), run / "model")] if lora else [])]:
        with torch.no_grad():
            torch.testing.assert_close(tiny.naive_log_probs(model, PAIRS), scores["trained"], rtol=1e-5, atol=1e-3)
    assert privray.verify(whole)["ok"]


def test_the_docs_table_of_models_is_this_list():
    rows = [line for line in (ROOT / "docs/models.md").read_text().splitlines() if line.startswith("|")]
    assert "\n".join(rows) == families.table()
