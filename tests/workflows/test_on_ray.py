"""The real thing: Ray Train workers, and the command in a process of its own."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch.distributed as dist
from safetensors.torch import load_file

import privray
from privray.data import pair_files
from privray.models.source import find_model
from privray.models.token_store import TokenStore
from privray.runtime.errors import root_cause
from privray.training import on_ray, preparation
from tests import tiny
from tests.helpers import (
    HELD_OUT,
    SAMPLE,
    align_with,
    command,
    files_holding,
    read_jsonl,
    released,
    run_command,
    write_jsonl,
)


def weights(run):
    return load_file(run / "model/model.safetensors")


@pytest.mark.slow
def test_two_fsdp_workers_reach_the_weights_that_one_does_on_an_odd_row_count(tiny_model, tmp_path):
    privray.release(write_jsonl(tmp_path / "a.jsonl", read_jsonl(HELD_OUT)[:28]), epsilon=1, out=tmp_path / "votes")
    # 25 rows to train on leave a last batch of one, and so a worker with none.
    options = {
        "model": tiny_model,
        "sft": True,
        "batch_size": 8,
        "validation_pairs": 3,
        "learning_rate": 1e-3,
    }
    one, two = (privray.align(tmp_path / "votes", workers=n, out=tmp_path / str(n), **options) for n in (1, 2))
    start = load_file(tiny_model / "model.safetensors")
    moved = [{name: tensor - start[name] for name, tensor in weights(tmp_path / n).items()} for n in "12"]
    tiny.assert_same(*moved, tolerance=0.01)
    assert two["validation"]["reward_margin"] == pytest.approx(one["validation"]["reward_margin"], abs=1e-3)


@pytest.mark.slow
def test_a_killed_command_resumes_to_the_same_weights_and_is_charged_once(tiny_model, tmp_path):
    out = tmp_path / "killed"
    flags = ["--model", tiny_model, "--epochs", 3, "--batch-size", 4, "--checkpoint-every", 5, "--workers", 2]
    words = ["align", HELD_OUT, "--epsilon", 1, "--out", out, "--json", *flags]
    with subprocess.Popen(command(*words)) as process:
        while process.poll() is None and not list(out.glob("checkpoints/dpo-*")):
            time.sleep(0.02)
        family = psutil.Process(process.pid).children(recursive=True)
        workers = [member for member in family if "TrainWorker" in "".join(member.cmdline())]
        sockets = [one for worker in workers for one in worker.net_connections() if one.status == psutil.CONN_LISTEN]
        process.kill()
    assert len(workers) == 2
    # Ray's, gloo's, and any at which torch's workers meet.
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
    # Nothing that the command started may outlive it, and go on writing to the run.
    _, survivors = psutil.wait_procs(workers, timeout=10)
    assert not [member for member in survivors if member.status() != psutil.STATUS_ZOMBIE]
    assert not (out / "model").exists()

    done = run_command(*words, "--resume")
    assert done.returncode == 0, done.stderr
    assert "Training: 100%" in done.stderr
    result = json.loads(done.stdout)
    assert [row["step"] for row in read_jsonl(out / "metrics.jsonl")] == list(range(1, result["steps"] + 1))
    account = privray.budget.show(result["account"])
    assert (account["spent_epsilon"], len(account["charges"])) == (1, 1)
    assert privray.verify(out)["ok"]
    privray.align(out, model=tiny_model, epochs=3, batch_size=4, workers=2, out=tmp_path / "whole")
    tiny.assert_same(weights(out), weights(tmp_path / "whole"), tolerance=0)


@pytest.mark.slow
def test_dp_sgd_on_two_workers_learns_and_leaves_no_text_with_ray(tiny_model, tmp_path):
    rows = [row | {"prompt": f"zebrafish {row['prompt']}"} for row in read_jsonl(SAMPLE)]
    data, out = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run"
    result = align_with(b"k", data, out, model=tiny_model, method="dp-sgd", epsilon=8, max_steps=12, workers=2)
    assert privray.evaluate(out, data=HELD_OUT)["reward_accuracy"] > 0.8
    assert privray.verify(out)["ok"] and len(read_jsonl(out / "metrics.jsonl")) == result["parameters"]["steps"]
    [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
    assert not files_holding(Path(raylet.environ()["HOME"], "ray"), "zebrafish")


@pytest.mark.slow
def test_a_workers_failure_comes_back_as_one_line(tiny_model, tmp_path):
    with pytest.raises(privray.PrivRayError, match=r"diverged.*resume=True"):
        privray.align(HELD_OUT, model=tiny_model, epsilon=1, learning_rate=1e30, workers=1, out=tmp_path / "run")
    [log] = (tmp_path / "home/owner/failures").iterdir()
    assert "set_gradient" in log.read_text()


def test_a_closed_port_is_not_taken_for_a_lack_of_memory():
    refused = dist.DistBackendError("NCCL error, unhandled system error\nLast error:\nConnect to 10.0.0.2 failed")
    said = on_ray._why_lost([on_ray._PeerLostError(root_cause(refused))] * 2)
    assert "cannot reach each other" in said and said.endswith("Connect to 10.0.0.2 failed") and "memory" not in said


@pytest.mark.slow
def test_tokenising_on_ray_keeps_every_row_in_order(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(pair_files, "_PART_CHARACTERS", 2000)
    monkeypatch.setattr(preparation, "DIRECT_PAIRS", 0)
    privray.release(HELD_OUT, epsilon=1, out=tmp_path / "votes")
    sets = {"odd": np.arange(1, 64, 2)}
    paths = preparation.tokenize(tmp_path / "votes/pairs", sets, find_model(str(tiny_model)), 256, tmp_path)["odd"]
    store, tokenizer = TokenStore(paths), tiny.tokenizer()
    chosen = [pair.responses[int(won)] for pair, won in zip(store.pairs(range(32)), store.second_won, strict=True)]
    assert len(paths) > 1
    assert [tokenizer.decode(tokens) for tokens in chosen] == [
        row["chosen"] + "<|im_end|>\n" for row in released(tmp_path / "votes")[1::2]
    ]
