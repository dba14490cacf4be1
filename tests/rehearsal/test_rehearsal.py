"""The GPU path, on pretend devices: it runs to its export, and stays within bounds on syncs, traffic and memory."""

import json
import shutil
import subprocess
import sys

import pytest

from privray.methods import ALIGN_METHODS
from tests.helpers import ROOT, slow

pytestmark = pytest.mark.long
WAYS = {method: {"method": method} for method in ALIGN_METHODS} | {
    "lora": {"adapter": "lora"},
    "qlora": {"adapter": "qlora"},
    "dp-sgd lora": {"method": "dp-sgd", "adapter": "lora"},
    "dp-sgd qlora": {"method": "dp-sgd", "adapter": "qlora"},
    "dp-sgd sft": {"method": "dp-sgd", "objective": "sft-chosen"},
    "thumbs": {"objective": "kto"},
    "reward model": {"kind": "reward-model", "objective": "bradley-terry"},
    "round": {"method": "central", "adapter": "lora", "scores_answers": True},
}
CASES = {
    f"{name} on {workers}": way | {"workers": workers, "batch_size": 2 if workers == 1 else 8}
    for name, way in WAYS.items()
    for workers in (1, 8, 64)
}
# `make test` has every way on 8 workers, and on 1 and 64 those whose steps differ most.
EVERYWHERE = ("privdpo", "dp-sgd", "lora", "qlora", "round")
SLOW = {f"{name} on {workers}" for name in WAYS if name not in EVERYWHERE for workers in (1, 64)}


@pytest.fixture(scope="module")
def rehearsed(request):
    if not shutil.which("g++") or shutil.which("nvidia-smi"):
        pytest.skip("the rehearsal needs g++, and torch's CPU build")
    names = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    words = [sys.executable, "-m", "benchmarks.rehearsal.small", json.dumps({name: CASES[name] for name in names})]
    return json.loads(subprocess.check_output(words, cwd=ROOT, text=True).splitlines()[-1])


@pytest.mark.parametrize("name", [slow(name) if name in SLOW else name for name in CASES])
def test_a_run_reaches_its_export_within_bounds(name, rehearsed):
    found, case = rehearsed[name], CASES[name]
    assert "error" not in found, found["error"]
    assert any(file.endswith("model.safetensors") for file in found["files"]) and {"dpo-1", "sft-1"} & {*found["files"]}
    assert found["syncs"] <= 16 + 16 * found["passes"]
    # Weights are gathered twice in bf16, and gradients go once in float32, however many passes DP-SGD takes.
    gathers = 3 if case.get("objective") == "kto" else 2
    assert found["network_bytes"] <= 1.1 * (2 * gathers * found["weights"] + 4 * found["trained"])
    # Only tokens cross from the host, and under DP-SGD this worker's share of the noise.
    noise = 8 * found["trained"] / case["workers"] if case.get("method") == "dp-sgd" else 0
    assert found["host_bytes"] <= 1.1 * noise + 64 * found["tokens"] + 100_000
    # The forecast without its allowance for the process, and with what DP-SGD holds in the room that is left.
    held = 2 * found["weights"] + 4 * found["trained"] if noise else 0
    assert found["peak_bytes"] <= found["forecast_bytes"] - (3 << 28) + held
