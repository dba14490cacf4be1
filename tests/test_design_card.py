"""Each clause of the design, by what Ray itself reports. A part that was bypassed would leave no such trace.

`tests/serving/test_budget.py` has the last clause, since it has a server to ask.
"""

import os
import sys
import time

import numpy as np
import pytest
import ray
import ray.data

import privray
from privray.data import prompts, scanning
from privray.data.files import sources
from privray.training import on_ray
from tests.helpers import HELD_OUT, numbered, released, write_jsonl, write_prompts

pytestmark = pytest.mark.ray


@pytest.fixture
def plans(monkeypatch):
    """For each data set that Ray Data has run to its end, the names of its operators."""
    seen, iterate = [], ray.data.Dataset.iter_batches

    def watched(dataset, **options):
        yield from iterate(dataset, **options)
        seen.append(dataset.stats())

    monkeypatch.setattr(ray.data.Dataset, "iter_batches", watched)
    return seen


def refuse_here(monkeypatch, module, name):
    """Workers import the module anew, so only this process is refused."""
    driver, function = os.getpid(), getattr(module, name)

    def elsewhere(*arguments, **options):
        assert os.getpid() != driver, f"{name} ran on the driver"
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, elsewhere)


def test_ray_data_shards_a_large_private_corpus(plans, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "votes.jsonl", numbered(400))
    privray.release(data, epsilon=50, out=tmp_path / "small")
    assert not plans

    monkeypatch.setattr(scanning, "DIRECT_BYTES", 0)
    monkeypatch.setattr(sources, "SHARD_BYTES", data.stat().st_size // 3)
    refuse_here(monkeypatch, scanning, "_scan")
    privray.release(data, epsilon=50, fresh_coins=True, out=tmp_path / "large")
    # One plan reads, and one writes.
    assert len(plans) == 2 and all("MapBatches(run_shard)" in plan for plan in plans)
    assert released(tmp_path / "large") == released(tmp_path / "small")


def test_ray_data_shards_public_prompts_and_actors_generate_and_score(
    plans, server, tiny_encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(prompts, "DIRECT_BYTES", 0)
    monkeypatch.setattr(prompts, "_FILE_PROMPTS", 10)
    refuse_here(monkeypatch, prompts, "_read")
    refuse_here(monkeypatch, prompts.Stretch, "__iter__")
    given = {"prompts": write_prompts(tmp_path / "prompts.txt", 30), "generator": server.url, "encoder": tiny_encoder}
    result = privray.synth(HELD_OUT, epsilon=12, max_actors=1, out=tmp_path / "set", **given)
    assert result["prompts"] == 30 and result["pairs"] > 20
    assert "MapBatches(run_shard)" in plans[0]
    assert "MapBatches(GeneratorActor)" in plans[-1] and "MapBatches(ScorerActor)" in plans[-1]


def _noting_its_model(plan, work=on_ray._work):
    """Runs on a worker, in place of the loop's own entry."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    from privray.training import loop

    step, context = loop.StageRun._step, ray.train.get_context()

    def noting(run, number):
        weights = run.model.trainable.values()
        is_sharded = all(isinstance(own, DTensor) and own.device_mesh.size() == 2 for own in weights)
        has_fsdp = any(isinstance(module, FSDPModule) for module in run.model.policy.modules())
        with (plan.out.parent / f"rank-{context.get_world_rank()}").open("a") as file:
            print(number, is_sharded and has_fsdp, file=file)
        if plan.has_secret_text and (number, context.get_world_rank()) == (3, 1):
            # By then the other worker has noted this step too.
            time.sleep(1)
            os._exit(1)
        return step(run, number)

    loop.StageRun._step = noting
    work(plan)


@pytest.mark.parametrize(("method", "lost"), [("privdpo", 0), ("dp-sgd", 1)])
def test_ray_train_runs_fsdp_and_restarts_a_lost_worker_without_repeating_a_step(
    method, lost, tiny_model, tmp_path, monkeypatch
):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    monkeypatch.setattr(on_ray, "_work", _noting_its_model)
    options = {"model": tiny_model, "epsilon": 12, "max_steps": 5, "checkpoint_every": 1, "workers": 2}
    result = privray.align(HELD_OUT, method=method, out=tmp_path / "run", **options)
    for rank in (0, 1):
        notes = np.loadtxt(tmp_path / f"rank-{rank}", str)
        assert notes.tolist() == [[str(step), "True"] for step in range(1, 6)]
    assert result["parameters"]["training"].get("lost_steps", 0) == lost
    assert privray.verify(tmp_path / "run")["ok"]
