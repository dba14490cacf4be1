"""Ray's real autoscaler, over nodes that are processes, in a network and a process table of their own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import privray
from privray.runtime import cluster
from privray.runtime.capacity import find_capacity
from tests.helpers import HELD_OUT, ROOT, wait_until, write_prompts

APART = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.slow
def test_a_backlog_brings_nodes_to_an_empty_cluster_and_they_go_afterwards(tiny_model, tiny_encoder, tmp_path):
    if subprocess.run([*APART, "ip", "link", "set", "lo", "up"]).returncode:
        pytest.skip("this needs `unshare` and `ip`")
    script = 'ip link set lo up; "$@"; exit $?'
    words = [sys.executable, "-m", "tests.synthesis.test_autoscaler", tiny_model, tiny_encoder, tmp_path]
    subprocess.run([*APART, "bash", "-c", script, "-", *words], cwd=ROOT, check=True, timeout=900)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (seen["nodes"][0], max(seen["nodes"]), seen["nodes"][-1]) == (0, 2, 0)
    assert seen["prompts"] == 400 and privray.verify(tmp_path / "set")["ok"]


def start_head(folder):
    from ray.autoscaler._private.fake_multi_node import node_provider

    head = node_provider.FAKE_HEAD_NODE_ID
    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    provider = {"type": "external", "module": f"{node_provider.__name__}.FakeMultiNodeProvider", "head_node_id": head}
    steps = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.2,
        "provider": provider | dict.fromkeys(switches, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}},
            "worker": {"resources": {"CPU": 1, "object_store_memory": 10**8}, "max_workers": 2, "node_config": {}},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{step}_commands": [] for step in steps},
    }
    (file := folder / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    os.environ.update(cluster._ONE_MACHINE, HOME=str(folder), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="test")
    os.environ.update(RAY_FAKE_CLUSTER="1", AUTOSCALER_UPDATE_INTERVAL_S="1", RAY_enable_autoscaler_v2="1")
    own = {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    flags = ["--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={file}"]
    subprocess.run([Path(sys.executable).with_name("ray"), "start", *flags], env=os.environ | own, check=True)
    os.environ["RAY_ADDRESS"] = "127.0.0.1:6379"


def main(model, encoder, folder):
    cluster.silence_telemetry()
    import ray

    start_head(folder)
    assert find_capacity().can_grow
    nodes = []

    def count():
        nodes.append(sum(node["Alive"] for node in ray.nodes()) - 1)
        return nodes[-1]

    options = {"prompts": write_prompts(folder / "prompts.txt", 400), "generator": model, "encoder": encoder}
    with ThreadPoolExecutor() as background:
        job = background.submit(privray.synth, HELD_OUT, epsilon=1, max_actors=2, out=folder / "set", **options)
        wait_until(lambda: (count(), job.done())[1], 600)
    prompts = job.result()["prompts"]
    wait_until(lambda: not count(), 280)
    (folder / "seen.json").write_text(json.dumps({"nodes": nodes, "prompts": prompts}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
