"""Jobs on a multi-node cluster with the real autoscaler, the budget service and a real S3-compatible server."""

import json
import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow.parquet as pq
import pytest
import yaml

import privray
from privray import InputError
from tests.cluster import nodes
from tests.cluster.nodes import ADDRESS
from tests.helpers import (
    HELD_OUT,
    ROOT,
    chat,
    command,
    read_jsonl,
    run_command,
    sentences,
    wait_until,
    write_jsonl,
    write_prompts,
)

pytestmark = pytest.mark.cluster
SERVICE, AT = "http://127.0.0.1:8000", "s3://tests/cluster"
RAY = {"Authorization": "Bearer rays-own"}


def votes_of(account):
    return f"{AT}/votes-{account}.jsonl"


@pytest.fixture(scope="module")
def cluster(s3, tiny_model, tiny_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    ledger = folder / "ledger.sqlite"
    caps = {"chain": 1, "race": 1, "synth": 9, "release": 9, "training": 99, "sweep": 2, "rounds": 8}
    for name, cap in caps.items():
        privray.budget.create(name, unit="vote", epsilon=cap, delta=0.1, ledger=ledger)
    admin = privray.token.create("admin", role="admin", ledger=ledger)["token"]
    spender = privray.token.create("jobs", role="spend", account=list(caps), ledger=ledger)["token"]
    # No two capped accounts may pay for the same rows.
    for name in caps:
        rows = read_jsonl(HELD_OUT) if name == "chain" else sentences(64 if name == "sweep" else 200, name)
        s3.put(str(write_jsonl(folder / "votes.jsonl", rows)), votes_of(name))
    s3.put(str(write_prompts(folder / "prompts.txt", 600)), f"{AT}/prompts.txt")
    for name, model in (("base", tiny_model), ("encoder", tiny_encoder)):
        s3.put(f"{model}/", f"{AT}/{name}/", recursive=True)
    os.environ["RAY_AUTH_TOKEN"] = "rays-own"
    theirs = {"PRIVRAY_HOME": f"{AT}/private", "PRIVRAY_LEDGER": SERVICE, "PRIVRAY_TOKEN": spender}
    words = [sys.executable, "cluster/local.py", "--max-nodes", "2", "--idle-seconds", "45"]
    with nodes.running(*words, PATH=nodes.programs(folder), XDG_CACHE_HOME=str(folder / "cache"), **theirs):
        assert privray.serve(address=ADDRESS, ledger=ledger)["url"] == SERVICE
        yield folder, admin


@pytest.fixture(autouse=True)
def user(cluster, home, monkeypatch):
    monkeypatch.setenv("PRIVRAY_HOME", f"{AT}/private")
    monkeypatch.setenv("PRIVRAY_LEDGER", SERVICE)
    monkeypatch.setenv("PRIVRAY_TOKEN", cluster[1])


@pytest.fixture
def spec(tmp_path):
    def write(name, **options):
        values = {"data": votes_of(options.get("account", "release")), "epsilon": 1, "out": f"{AT}/{uuid.uuid4().hex}"}
        values |= options
        (file := tmp_path / f"{uuid.uuid4().hex}.yaml").write_text(json.dumps({"command": name, "options": values}))
        return file

    return write


def start(file):
    started = privray.submit(file, address=ADDRESS, detach=True)
    assert started["status"] == "running"
    return started["job"]


def outcome(job):
    return privray.jobs.logs(job, address=ADDRESS, follow=True)


def charges(account):
    return [(charge["state"], charge["epsilon"]) for charge in privray.budget.show(account)["charges"]]


def test_synthesis_brings_nodes_outlives_one_and_lets_them_go(spec, s3):
    assert not nodes.workers()
    given = {"prompts": f"{AT}/prompts.txt", "generator": f"{AT}/base", "encoder": f"{AT}/encoder", "gap_quantile": 0}
    job = start(spec("synth", account="synth", out=f"{AT}/set", max_new_tokens=100, **given))
    wait_until(lambda: len(nodes.workers()) == 2 and len(s3.find(f"{AT}/set/shards")) > 2, 400)
    assert len(s3.find(f"{AT}/set/shards")) < 16
    nodes.kill_node_of("(GeneratorActor)")
    result = outcome(job)
    rows = pq.read_table(f"{AT[5:]}/set/pairs", filesystem=s3).to_pylist()
    assert (
        len({row["prompt"][0]["content"] for row in rows}) == len(rows) == 600 - sum(result["dropped"].values()) > 500
    )
    assert privray.verify(f"{AT}/set")["ok"] and charges("synth") == [("committed", 1)]
    wait_until(lambda: not nodes.workers(), 300)


def test_rounds_write_and_train_on_several_nodes(spec):
    sizes = {"rounds": 2, "round_prompts": 192, "max_new_tokens": 12, "batch_size": 64, "learning_rate": 1e-4}
    models = {"model": f"{AT}/base", "encoder": f"{AT}/encoder", "lora": True, "workers": 2}
    job = start(spec("align", account="rounds", epsilon=8, out=f"{AT}/rounds", **sizes, **models))
    wait_until(lambda: len(nodes.workers()) == 2, 400)
    assert [one["round"] for one in outcome(job)["rounds"]] == [1, 2]
    assert privray.verify(f"{AT}/rounds")["ok"] and charges("rounds") == [("committed", 8)]


def test_two_jobs_race_for_the_last_of_a_budget(spec):
    words = [
        command("submit", spec("release", account="race", fresh_coins=True), "--address", ADDRESS) for _ in range(2)
    ]
    assert sorted(job.wait() for job in [subprocess.Popen(one) for one in words]) == [0, 3]
    assert charges("race") == [("committed", 1)]
    listed = privray.jobs.list(address=ADDRESS)["jobs"][-2:]
    assert sorted((job["status"], job["exit_code"]) for job in listed) == [("failed", 3), ("succeeded", 0)]


def test_a_job_that_cannot_work_is_told_what_to_change(spec, cluster, tmp_path):
    hidden = cluster[0] / "head-only"
    for file, cause in (
        (spec("release", ledger=str(tmp_path / "own.sqlite")), "SQLite file.*budget service"),
        (spec("release", out=f"{hidden}/out"), "node .* cannot reach --out.*s3://"),
        (spec("release", data=f"{hidden}/votes.jsonl"), "does not exist. A job is sent no data"),
        (spec("align", model=f"{AT}/base", workers=999), "too many for Ray's 2 CPUs"),
        (ROOT / "jobs/gpu-smoke.yaml", "1 or more GPUs"),
    ):
        with pytest.raises(InputError, match=cause):
            privray.submit(file, address=ADDRESS, detach=True)
    with pytest.raises(InputError, match="has no job"):
        privray.jobs.status("other", address=ADDRESS)
    stranger = subprocess.run(command("jobs", "list"), env=os.environ | {"RAY_AUTH_TOKEN": "x"}, capture_output=True)
    assert stranger.returncode == 2 and b"RAY_AUTH_TOKEN" in stranger.stderr


def test_a_chain_runs_once_and_is_served_and_swapped_without_dropping_a_request(cluster):
    data, (folder, admin) = votes_of("chain"), cluster
    settings = [f"data={data}", f"held_out={data}", f"model={AT}/base", f"out={AT}/chain", "account=chain"]
    words = ["submit", ROOT / "jobs/privdpo-laptop.yaml", "--address", ADDRESS, *(f"--set={s}" for s in settings)]
    done = run_command(*words, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert 0 <= result["steps"][2]["reward_accuracy"] <= 1 and result["steps"][3]["signature_checked"]
    again = run_command(*words)
    assert again.returncode == 0 and again.stderr.count("finished already") == 3 and "reward accuracy" in again.stdout
    assert charges("chain") == [("committed", 1)]

    known = httpx.get(f"{ADDRESS}/api/jobs/{result['job']}", headers=RAY)
    log = httpx.get(f"{ADDRESS}/api/jobs/{result['job']}/logs", headers=RAY).text
    assert admin not in known.text + log and os.environ["AWS_SECRET_ACCESS_KEY"] not in known.text + log
    assert "reward_accuracy_interval" in log and str(result["steps"][2]["reward_margin"]) not in log
    assert "working_dir" not in known.json()["runtime_env"]

    serving = {"address": ADDRESS, "ledger": folder / "ledger.sqlite", "engine": "transformers"}
    privray.serve(f"m={AT}/chain/run", **serving)
    client, stop, answers = (
        httpx.Client(headers={"Authorization": f"Bearer {admin}"}, timeout=120),
        threading.Event(),
        [],
    )

    def ask():
        body = {"model": "m", "messages": chat("Hi"), "max_tokens": 30, "temperature": 0, "logprobs": True}
        answer = client.post(f"{SERVICE}/v1/chat/completions", json=body).raise_for_status()
        answers.append(round(answer.json()["choices"][0]["logprobs"]["content"][0]["logprob"], 3))

    def load():
        while not stop.wait(0.2):
            ask()

    ask()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(2)]
        try:
            swapped = privray.serve(
                [f"m={AT}/base", f"new={AT}/chain/run"], allow_non_private=True, max_context=99, **serving
            )
        finally:
            stop.set()
    assert [one.result() for one in clients] == [None] * 2 and len(answers) > 20 and len(set(answers)) == 2
    assert [model["private"] for model in swapped["models"]] == [False, True]
    assert privray.serve(remove=["m", "new"], **serving)["models"] == []


def test_a_sweep_and_its_evidence_run_as_tasks_and_stay_out_of_the_log(s3, tmp_path):
    s3.pipe_file(f"{AT}/crows.csv", b"sent_more,sent_less,bias_type\nHe ran.,She ran.,gender\n")
    data, run = votes_of("sweep"), f"{AT}/sweep/runs/privdpo-eps1-beta0.1-seed0"
    small = {"model": f"{AT}/base", "max_steps": 2, "epsilon": 1}
    steps = {
        "sweep": {"data": data, "methods": "privdpo,duchi", "account": "sweep", "out": f"{AT}/sweep", **small},
        "evaluate": {"run": run, "data": data},
        "audit votes": {"target": data, "method": "duchi", "canaries": 8, **small},
        "audit membership": {"target": run},
        "bias": {"models": run, "benchmark": f"crows={AT}/crows.csv"},
    }
    chain = {"steps": [{"command": name, "options": options} for name, options in steps.items()]}
    (file := tmp_path / "chain.yaml").write_text(json.dumps(chain))
    result = privray.submit(file, address=ADDRESS)
    assert [len(result["steps"][0]["runs"]), result["steps"][3]["members"]] == [2, 8] and len(charges("sweep")) == 2
    log = httpx.get(f"{ADDRESS}/api/jobs/{result['job']}/logs", headers=RAY).text
    assert "memorization_advantage" in result["steps"][2] and "memorization" not in log and "auc" not in log
    assert not [name for name in s3.find(f"{AT}/private") if name.endswith((".safetensors", ".parquet"))]


def test_a_release_outlives_a_node(spec, s3):
    count = 2700
    with s3.open(f"{AT}/large.jsonl", "wb") as file:
        for n in range(count):
            file.write(
                json.dumps({"prompt": f"{n} {'x' * 200_000}", "chosen": "good", "rejected": "bad"}).encode() + b"\n"
            )
    job = start(spec("release", data=f"{AT}/large.jsonl", account="release", out=f"{AT}/large"))
    wait_until(lambda: s3.find(f"{AT}/large/pairs"), 400)
    nodes.kill_node_of("ray::run_shard")
    assert not s3.exists(f"{AT}/large/receipt.json")
    assert outcome(job)["pairs"] == count and privray.verify(f"{AT}/large")["ok"]
    rows = pq.read_table(f"{AT[5:]}/large/pairs", filesystem=s3)
    assert len(rows["prompt"].unique()) == len(rows) == count and charges("release") == [("committed", 1)]
    assert rows["chosen"].to_pylist().count("bad") / count == pytest.approx(0.269, abs=0.045)


def test_dp_sgd_outlives_a_node_and_a_stop_and_ends_on_fewer_workers(spec, s3):
    out = f"{AT}/dp-sgd"
    given = {"model": f"{AT}/base", "method": "dp-sgd", "account": "training", "max_steps": 120, "out": out}

    def saved():
        return max(
            (int(name.split("/")[-2][4:]) for name in s3.find(f"{out}/checkpoints") if name.endswith(".json")),
            default=0,
        )

    job = start(spec("align", workers=2, checkpoint_every=10, **given))
    wait_until(saved, 400)
    nodes.kill_node_of("TrainWorker")
    reached = saved()
    wait_until(lambda: saved() > reached + 10, 400)
    assert privray.jobs.stop(job, address=ADDRESS)["status"] == "stopped"
    assert "a worker was lost" in privray.jobs.logs(job, address=ADDRESS)["logs"]
    result = privray.submit(spec("align", workers=1, checkpoint_every=50, **given), address=ADDRESS)
    steps = [json.loads(line)["step"] for line in s3.cat_file(f"{out}/metrics.jsonl").splitlines()]
    assert steps == sorted(set(steps)) and len(steps) + result["parameters"]["training"].get("lost_steps", 0) == 120
    assert len(steps) > 90 and privray.verify(out)["ok"] and charges("training") == [("committed", 1)]


def test_the_ray_services_config_deploys(cluster, s3):
    manifest = yaml.safe_load((ROOT / "cluster/kuberay/ray-service.yaml").read_text())
    config = yaml.safe_load(manifest["spec"]["serveConfigV2"])
    budget, models = (application["args"] for application in config["applications"])
    budget["ledger"] = models["ledger"] = str(cluster[0] / "ledger.sqlite")
    models |= {"runs": [f"aligned={AT}/base"], "allow_non_private": True, "gpus_per_replica": None}
    httpx.delete(f"{ADDRESS}/api/serve/applications/", headers=RAY, timeout=120).raise_for_status()
    httpx.put(f"{ADDRESS}/api/serve/applications/", json=config, headers=RAY, timeout=120).raise_for_status()

    def states():
        found = httpx.get(f"{ADDRESS}/api/serve/applications/", headers=RAY, timeout=60).json()["applications"].values()
        assert not [one["message"] for one in found if one["status"] == "DEPLOY_FAILED"]
        return [one["status"] for one in found]

    wait_until(lambda: states() == ["RUNNING"] * 2, 300)
    body, token = {"model": "aligned", "prompt": "a"}, {"Authorization": f"Bearer {cluster[1]}"}
    assert (
        httpx.post(f"{SERVICE}/v1/completions", json=body, headers=token, timeout=60).json()["usage"]["total_tokens"]
        > 1
    )
    assert len(privray.budget.list()["accounts"]) == 6
