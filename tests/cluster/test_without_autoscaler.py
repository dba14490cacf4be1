"""Nodes that `cluster/start-node.sh` started, which nothing replaces."""

import json
import os
import subprocess

import pytest
from safetensors.torch import load_file

import privray
from tests import tiny
from tests.cluster import nodes
from tests.helpers import HELD_OUT, ROOT, read_jsonl, wait_until

pytestmark = pytest.mark.cluster


def test_training_goes_on_with_the_node_that_is_left_to_the_same_weights(
    tiny_model, tmp_path, without_ray, monkeypatch
):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "rays-own")
    privray.release(HELD_OUT, epsilon=1, out=tmp_path / "release")
    settings = {"model": str(tiny_model), "max_steps": 80, "batch_size": 4, "checkpoint_every": 10}
    options = settings | {"data": str(tmp_path / "release"), "workers": 2, "out": str(out := tmp_path / "run")}
    (spec := tmp_path / "spec.yaml").write_text(json.dumps({"command": "align", "options": options}))
    variables = {"PATH": nodes.programs(tmp_path), "HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    start = [ROOT / "cluster/start-node.sh", "127.0.0.1"]
    wait_until(lambda: not nodes.titled("gcs_server"))
    with nodes.running(*start, "--num-cpus=0", **variables):
        others = []
        for count in (1, 2):
            words = [*start, "127.0.0.1:6379", "--num-cpus=1", "--dashboard-agent-listen-port=0"]
            others.append(subprocess.Popen(words, env=os.environ | variables, stdout=subprocess.DEVNULL))
            wait_until(lambda: len(nodes.workers()) == count)  # noqa: B023
        job = privray.submit(spec, address=nodes.ADDRESS, detach=True)["job"]
        wait_until(lambda: list(out.glob("checkpoints/dpo-*")), 300)
        nodes.kill_node_of("TrainWorker")
        privray.jobs.logs(job, address=nodes.ADDRESS, follow=True)
        assert "on 1 worker(s)" in privray.jobs.logs(job, address=nodes.ADDRESS)["logs"]
        for other in others:
            other.terminate()
    assert [row["step"] for row in read_jsonl(out / "metrics.jsonl")] == list(range(1, 81)) and privray.verify(out)[
        "ok"
    ]
    privray.align(tmp_path / "release", out=tmp_path / "whole", **settings)
    before, *after = (load_file(f / "model.safetensors") for f in (tiny_model, out / "model", tmp_path / "whole/model"))
    tiny.assert_same(*({name: weights[name] - before[name] for name in before} for weights in after), tolerance=0.02)
