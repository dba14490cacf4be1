"""The Ray that PrivRay starts, each time in a fresh process, since libraries read their settings once."""

import inspect
import os
import site
import subprocess
import sys
import textwrap

import pytest

from privray.runtime.cluster import NO_TELEMETRY, ONE_MACHINE


def in_a_fresh_process(function, home):
    """Runs the function's source alone, with none of the settings that other tests have left."""
    code = f"{textwrap.dedent(inspect.getsource(function))}\n{function.__name__}()"
    # MLflow is silent anyway where it sees the marks of a test run.
    left_out = {*NO_TELEMETRY, *ONE_MACHINE, "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "PYTEST_CURRENT_TEST", "CI"}
    variables = {name: value for name, value in os.environ.items() if name not in left_out}
    variables |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def start_after_importing_everything():
    import os
    import threading
    from pathlib import Path

    import huggingface_hub.utils
    import mlflow.telemetry
    import psutil
    import ray.data
    import ray.serve
    import ray.train
    import transformers.utils.hub

    from privray.runtime.capacity import find_capacity
    from privray.runtime.cluster import connect

    def are_silent():
        return {
            "torch/" not in huggingface_hub.utils.build_hf_headers()["user-agent"],
            "telemetry/off" in transformers.utils.hub.http_user_agent(),
            mlflow.telemetry.get_telemetry_client() is None,
        }

    def refuse(_address):
        raise SystemExit("Ray was about to aim a socket at a public address")

    assert False in are_silent()
    ray._private.services.node_ip_address_from_perspective = refuse
    # As after a Ray of the caller's own.
    ray._raylet.AuthenticationTokenLoader.instance().create_token_if_missing()
    # Ray must also outlive the thread that starts it.
    (thread := threading.Thread(target=connect)).start()
    thread.join()
    assert ray.is_initialized()

    assert are_silent() == {True}
    address, niceness = ray.get(ray.remote(lambda: (ray.util.get_node_ip_address(), os.nice(0))).remote(), timeout=120)
    assert niceness == os.nice(0)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == [address] == ["127.0.0.1"]
    assert not find_capacity().can_grow
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = {one.laddr.ip for member in family for one in member.net_connections() if one.status == "LISTEN"}
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
    [variables] = [member.environ() for member in family if member.name() == "raylet"]
    assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_AUTH_MODE"]) == ("0", "token")
    home = Path(variables["HOME"])
    assert (
        home != Path.home() and (home / "ray_bootstrap_config.yaml").exists() and home.stat().st_mode & 0o777 == 0o700
    )


def test_it_is_on_loopback_and_silent_whatever_was_imported_first(tmp_path):
    in_a_fresh_process(start_after_importing_everything, tmp_path)


def start_with_a_raylet_that_hangs():
    import os
    import time
    from pathlib import Path
    from types import SimpleNamespace
    from unittest.mock import patch

    from privray import PrivRayError
    from privray.runtime.cluster import ONE_MACHINE, connect

    os.environ.update(ONE_MACHINE, RAY_raylet_start_wait_time_s="1")
    import psutil
    import ray

    start, started, folders = ray._private.node.Node.start_raylet, [], []

    def hang(node, *arguments, **options):
        start(node, *arguments, **options)
        started.extend(psutil.Process().children(recursive=True))
        psutil.Process(node.all_processes["raylet"][0].process.pid).suspend()
        folders.append(Path(node.get_temp_dir_path()))

    # That variable shortens each look for the raylet, but nothing shortens the 30 s of looking.
    hurried = SimpleNamespace(**vars(time) | {"monotonic": lambda: 30 * time.monotonic()})
    with patch("ray._private.node.Node.start_raylet", hang), patch("ray._private.node.time", hurried):
        try:
            connect()
        except PrivRayError as error:
            print(error)
    assert len(started) > 2 and not psutil.wait_procs(started, timeout=30)[1] and not folders[0].exists()
    connect()
    assert ray.get(ray.put(1)) == 1


@pytest.mark.slow
def test_a_start_that_times_out_says_so_in_a_line_leaves_nothing_and_can_be_tried_again(tmp_path):
    done = in_a_fresh_process(start_with_a_raylet_that_hangs, tmp_path)
    [line] = done.stdout.splitlines()
    assert "timed out" in line and "Try again" in line and "Traceback" not in done.stderr
