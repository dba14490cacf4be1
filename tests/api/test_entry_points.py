"""Clients, clusters and manifests of other versions rely on these names, and on the form of a job's request."""

import base64
import json
import os
import subprocess
import sys
from pkgutil import resolve_name

import pytest

import privray
from tests.helpers import SAMPLE


def drive(request, folder, **variables):
    """As a cluster starts a job."""
    encoded = base64.b64encode(json.dumps(request | {"folder": str(folder), "places": {}}).encode()).decode()
    words = [sys.executable, "-P", "-m", "privray.jobs.driver"]
    done = subprocess.run(words, env=os.environ | variables | {"PRIVRAY_JOB": encoded}, capture_output=True, text=True)
    [line] = [line for line in done.stderr.splitlines() if line.startswith("privray-result: ")]
    return done.returncode, json.loads(line.removeprefix("privray-result: "))


def test_the_driver_runs_a_job(tmp_path):
    privray.release(SAMPLE, epsilon=1, out=tmp_path / "released")
    steps = [{"name": "verify", "command": "verify", "values": {"folder": "released"}}]
    code, result = drive({"job": {"steps": steps, "is_chain": False, "gpus": 0}, "only_check": False}, tmp_path)
    assert (code, result.get("command"), result.get("ok")) == (0, "verify", True), result


def test_serve_sends_what_any_clusters_driver_reads(tmp_path, monkeypatch):
    class Cluster:
        def __init__(self, address):
            pass

        def submit_job(self, **job):
            sent.update(job)
            raise KeyboardInterrupt

    sent, address = {}, "http://127.0.0.1:1"
    monkeypatch.setattr("ray.job_submission.JobSubmissionClient", Cluster)
    with pytest.raises(KeyboardInterrupt):
        privray.serve(tmp_path / "missing", port=8001, address=address)
    assert sent["entrypoint"].endswith(" -m privray.jobs.driver") and "py_modules" not in sent["runtime_env"]
    request = json.loads(base64.b64decode(sent["runtime_env"]["env_vars"]["PRIVRAY_JOB"]))
    assert request["serve"] == {"runs": [str(tmp_path / "missing")], "port": 8001}
    code, result = drive(request, tmp_path, RAY_ADDRESS="127.0.0.1:1")
    assert code == 2 and str(tmp_path / "missing") in result["error"]


@pytest.mark.parametrize("application", ["budget", "models"])
def test_a_manifest_finds_its_applications(application):
    with pytest.raises(privray.InputError, match="--max-queued"):
        resolve_name(f"privray.workflows.ray_service:{application}")({"max_queued": 0})
