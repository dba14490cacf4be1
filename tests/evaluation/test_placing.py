"""Which GPUs a measurement gets. Ray's GPUs are only numbers, so a machine with none can hand them out."""

import json
import subprocess
import sys

import accelerate
import pytest

from privray.evaluation import inference, subjects
from privray.models.loading import load_model
from privray.models.source import find_model
from privray.runtime import placement, tasks
from privray.runtime.capacity import Capacity
from privray.runtime.errors import InputError
from tests import tiny
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("gpus_filled", "precision", "slots"),
    [(0.7, None, (6, 1)), (0.8, None, (4, 2)), (1.4, "bf16", (6, 1)), (2, "fp32", (2, 3)), (3.5, None, (2, 4))],
)
def test_a_task_gets_the_gpus_that_its_weights_need(gpus_filled, precision, slots, tiny_model, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    for module in (placement, subjects):
        monkeypatch.setattr(module, "find_capacity", lambda: Capacity([({"CPU": 8, "GPU": 4}, 2)]))
    monkeypatch.setattr(tasks, "in_order", lambda _, given: (given.count, given.gpus))
    size, source = 4 * tiny.model("llama").num_parameters(), find_model(str(tiny_model))
    monkeypatch.setattr(placement, "_gpu_bytes", lambda: size / gpus_filled)
    assert subjects.placed_for(source, [print] * 6, precision) == slots
    monkeypatch.setattr(placement, "_gpu_bytes", lambda: size / 4)
    with pytest.raises(InputError, match="too much for the 4 GPU"):
        subjects.placed_for(source, [print])


def test_a_model_that_had_to_be_offloaded_is_refused(tiny_model, monkeypatch):
    def offloaded(source, *_, **__):
        return accelerate.cpu_offload(load_model(source), "cpu")

    monkeypatch.setattr(inference, "load_for_inference", offloaded)
    with pytest.raises(InputError, match="does not fit"):
        inference.load_scorer(find_model(str(tiny_model)), 64)


ON_FOUR_GPUS = """
import json, ray
from privray.runtime import cluster
from privray.runtime.tasks import Slots, in_order, placed

cluster.connect()
def job():
    return placed([lambda: len(ray.get_gpu_ids())], 2)[0]
print(json.dumps([in_order([job] * 2, Slots(2)), in_order([job], Slots(1, 1, 1))]))
"""


@pytest.mark.slow
def test_a_run_with_workers_of_its_own_is_scored_on_gpus_and_one_with_a_gpu_on_that(monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 4}')
    done = subprocess.run([sys.executable, "-c", ON_FOUR_GPUS], capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert json.loads(done.stdout or "null") == [[2, 2], [1]], done.stderr
