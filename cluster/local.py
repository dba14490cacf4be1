"""Run a multi-node Ray cluster on this machine, with Ray's real autoscaler, until Ctrl-C.

Its nodes are processes, on loopback. Set RAY_AUTH_TOKEN first, and any variables that jobs should find.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from privray.runtime.cluster import ONE_MACHINE, private_home, silence_telemetry


def autoscaler_config(options: argparse.Namespace) -> dict[str, Any]:
    from ray.autoscaler._private.fake_multi_node import node_provider

    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    phases = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    worker = {
        "resources": {"CPU": options.cpus, "memory": 4 << 30, "object_store_memory": 2 * 10**8},
        "min_workers": options.min_nodes,
        "max_workers": options.max_nodes,
    }
    return {
        "cluster_name": "local",
        "max_workers": options.max_nodes,
        "idle_timeout_minutes": options.idle_seconds / 60,
        "provider": {
            "type": "external",
            "module": "local_nodes.Provider",
            "head_node_id": node_provider.FAKE_HEAD_NODE_ID,
            **dict.fromkeys(switches, True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}},
            "worker": worker | {"node_config": {}},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{phase}_commands": [] for phase in phases},
    }


def run(options: argparse.Namespace, root: Path) -> None:
    config, home = autoscaler_config(options), private_home(root)
    (file := root / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    programs, head = Path(sys.executable).parent, config["provider"]["head_node_id"]
    variables = {
        "PATH": f"{os.environ['PATH']}:{programs}",
        "PYTHONPATH": ":".join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])),
        "RAY_TMPDIR": str(root),
        "RAY_AUTH_MODE": "token",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": head,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
        "AUTOSCALER_UPDATE_INTERVAL_S": "2",
    }
    # The provider's nodes look for port 6379.
    flags = ["--head", "--block", "--port=6379", "--num-cpus=0", "--num-gpus=0", "--dashboard-host=127.0.0.1"]
    words = [programs / "ray", "start", *flags, f"--autoscaling-config={file}"]
    print("Submit with --address http://127.0.0.1:8265 and the same RAY_AUTH_TOKEN.", flush=True)
    try:
        subprocess.run(words, env=os.environ | ONE_MACHINE | home | variables)
    finally:
        end_processes(root)


def end_processes(root: Path) -> None:
    """Those of this cluster alone, known by their folder. `ray stop` would end every Ray on the machine."""
    import psutil  # Ray brings its own.

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RAY_TMPDIR") == str(root):
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--min-nodes", type=int, default=0, help="worker nodes that always run")
    parser.add_argument("--max-nodes", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="each worker node's")
    parser.add_argument("--idle-seconds", type=float, default=60, help="before an idle node goes")
    options = parser.parse_args()
    if not os.environ.get("RAY_AUTH_TOKEN"):
        parser.error("set RAY_AUTH_TOKEN to a secret, such as the output of `openssl rand -hex 32`")
    silence_telemetry()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="privray-", dir="/tmp", ignore_cleanup_errors=True) as root,
        suppress(KeyboardInterrupt),
    ):
        run(options, Path(root))


if __name__ == "__main__":
    main()
