"""Jobs on hosts that share nothing but a network, an S3 server and PostgreSQL."""

import json
import subprocess
from contextlib import ExitStack

import pytest

import privray
from tests import store
from tests.cluster import hosts
from tests.cluster.nodes import ADDRESS
from tests.helpers import sentences, wait_until, write_jsonl

pytestmark = pytest.mark.cluster
AT, STEPS = "s3://tests/hosts", 400


@pytest.fixture
def site(tiny_model, tmp_path, monkeypatch):
    """Yields the store, and a function that boots a host."""

    def set_variables(values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)

    def boot(number):
        held.callback((host := hosts.Host(number)).cut_power)
        return host

    with ExitStack() as held:
        held.enter_context(hosts.switch())
        (tmp_path / "s3").mkdir()
        s3 = held.enter_context(store.serving(tmp_path / "s3", hosts.SWITCH, set_variables))
        ledger = held.enter_context(hosts.postgres(tmp_path / "postgres"))
        set_variables({"PRIVRAY_HOME": f"{AT}/private", "PRIVRAY_LEDGER": ledger, "RAY_AUTH_TOKEN": "rays-own"})
        s3.put(str(write_jsonl(tmp_path / "votes.jsonl", sentences(200))), f"{AT}/votes.jsonl")
        s3.put(f"{tiny_model}/", f"{AT}/base/", recursive=True)
        yield s3, boot


def start_ray(head, *others):
    quiet = {"stdout": subprocess.DEVNULL}
    head.start("cluster/start-node.sh", head.address, "--num-cpus=0", **quiet)
    wait_until(lambda: not head.run("privray", "jobs", "list", "--address", ADDRESS).returncode)
    for other in others:
        other.start("cluster/start-node.sh", other.address, f"{head.address}:6379", "--num-cpus=1", **quiet)
    counting = ("env", "RAY_AUTH_MODE=token", "ray", "status", "--address", f"{head.address}:6379")
    wait_until(lambda: f"/{len(others)}.0 CPU" in head.run(*counting).stdout)


def write_spec(host, **options):
    values = {"data": f"{AT}/votes.jsonl", "model": f"{AT}/base", "epsilon": 1, "out": f"{AT}/run"} | options
    host.run("sh", "-c", "cat > /tmp/spec.yaml", given=json.dumps({"command": "align", "options": values}))


def charges():
    [account] = privray.budget.list()["accounts"]
    return [(charge["state"], charge["epsilon"]) for charge in privray.budget.show(account["name"])["charges"]]


def test_dp_sgd_outlives_a_slow_link_a_partition_and_a_lost_head_on_one_charge(site):
    def saved():
        indexes = (name for name in s3.find(f"{AT}/run/checkpoints") if name.endswith(".json"))
        return max((int(name.split("/")[-2][4:]) for name in indexes), default=0)

    s3, boot = site
    head, near, far = boot(2), boot(3), boot(4)
    far.slow_down("20mbit")
    start_ray(head, near, far)
    settings = {"method": "dp-sgd", "max_steps": STEPS, "batch_size": 4, "checkpoint_every": 10}
    write_spec(head, workers=2, **settings)
    submit = ("privray", "submit", "/tmp/spec.yaml", "--address", ADDRESS, "--json")
    started = head.run(*submit, "--detach")
    assert not started.returncode, started.stderr
    log = ("privray", "jobs", "logs", json.loads(started.stdout)["job"], "--address", ADDRESS)

    def reaches(step):
        try:
            wait_until(lambda: saved() >= step, 300)
        except AssertionError:
            pytest.fail(head.run(*log).stdout)

    reaches(20)
    far.unplug()
    reaches(saved() + 30)
    head.cut_power()
    assert saved() < STEPS - 10
    near.cut_power()

    start_ray(head := boot(5), boot(6))
    write_spec(head, workers=1, **settings)
    ended = head.run(*submit)
    assert not ended.returncode, ended.stderr
    steps = [json.loads(line)["step"] for line in s3.cat_file(f"{AT}/run/metrics.jsonl").splitlines()]
    lost = json.loads(ended.stdout)["parameters"]["training"].get("lost_steps", 0)
    assert steps == sorted(set(steps)) and len(steps) + lost == STEPS and lost < 60
    assert charges() == [("committed", 1)] and not head.run("privray", "verify", f"{AT}/run").returncode


def test_the_slurm_script_runs_a_spec(site):
    """Slurm's two commands are stood in for, on an allocation of one node."""
    host = site[1](2)
    write_spec(host, max_steps=2)
    stand_ins = {"scontrol": f"echo {host.address}", "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"'}
    for name, line in stand_ins.items():
        host.run("sh", "-c", f"cat > /tmp/{name}; chmod +x /tmp/{name}", given=f"#!/bin/sh\n{line}\n")
    batch = "PATH=/tmp:$PATH SLURM_JOB_NODELIST=one bash cluster/slurm.sbatch /tmp/spec.yaml > /tmp/log 2>&1"
    assert not host.run("sh", "-c", batch).returncode, host.run("cat", "/tmp/log").stdout
    assert charges() == [("committed", 1)] and site[0].exists(f"{AT}/run/model/receipt.json")
