"""Inputs, outputs and the owner's folder on a real S3-compatible server."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

import privray
from privray import InputError
from privray.runtime import home, locks
from privray.runtime.locations import listing, locate
from privray.training import loop
from tests import tiny
from tests.helpers import HELD_OUT, align_with, read_jsonl, release_with, released, write_prompts


@pytest.fixture
def data(s3, bucket):
    s3.put(str(HELD_OUT), f"{bucket}/votes.jsonl")
    return f"{bucket}/votes.jsonl"


def fetched(s3, uri, folder):
    s3.get(f"{uri}/", f"{folder}/", recursive=True)
    return folder


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(locks, "LAPSE_SECONDS", 1.5)


def test_a_release_is_what_a_disk_would_hold_and_leaves_no_scratch(s3, bucket, data, tmp_path):
    result = release_with(b"k", data, f"S3{bucket[2:]}//release/", epsilon=2)
    release_with(b"k", HELD_OUT, tmp_path / "local", epsilon=2)
    assert result["out"] == f"{bucket}/release" and privray.verify(result["out"])["ok"]
    copy = fetched(s3, result["out"], tmp_path / "copy")
    assert released(copy) == released(tmp_path / "local") and privray.verify(copy)["signature_checked"]
    assert not list(copy.glob(".*")) and not listing(locate(f"{bucket}/private/owner/scratch"))
    assert privray.release(result["out"], epsilon=1, out=tmp_path / "less")["charge_id"] == result["charge_id"]
    for given, out, cause in (
        (data, result["out"], "already holds"),
        (data, data, "is a file"),
        (data, f"{data}/inside", "is a file"),
        (data, bucket, "owner's folder"),
        (data, "s3://no-such-bucket/out", "cannot be reached"),
        (data, "ftp://host/out", "folder or an s3://"),
        (f"{result['out']}/pairs", f"{bucket}/new", "released already"),
    ):
        with pytest.raises(InputError, match=cause):
            privray.release(given, epsilon=1, out=out)
    assert len(privray.budget.show(result["account"])["charges"]) == 1 and s3.cat(data) == HELD_OUT.read_bytes()


@pytest.mark.slow
def test_a_killed_release_is_no_release_and_its_repeat_is_free(s3, bucket, data, tmp_path, short_leases):
    code = (
        "import os, sys, privray; from privray.privacy.receipt import Receipt; seal = Receipt.seal\n"
        "Receipt.seal = lambda *a, **k: (seal(*a, **k), os._exit(9))\n"
        "privray.release(sys.argv[1], epsilon=1, out=sys.argv[2])"
    )
    out = f"{bucket}/release"
    assert subprocess.run([sys.executable, "-c", code, data, out]).returncode == 9
    seen = released(fetched(s3, out, tmp_path / "partial"))
    for given in (out, f"{out}/pairs", tmp_path / "partial"):
        with pytest.raises(InputError, match="never finished"):
            privray.release(given, epsilon=0.5, out=tmp_path / "less")
    with pytest.raises(InputError):
        privray.verify(out)
    result = privray.release(data, epsilon=1, out=out)
    assert released(fetched(s3, out, tmp_path / "whole")) == seen and len(seen) == 64
    assert privray.budget.show(result["account"])["spent_epsilon"] == 1 and privray.verify(out)["ok"]


def test_a_live_lease_is_refused_however_long_it_is_held(bucket, data, short_leases):
    with home.claim(locate(f"{bucket}/out")):
        time.sleep(2)
        with pytest.raises(InputError, match="another privray process"):
            privray.release(data, epsilon=1, out=f"{bucket}/out")
    assert privray.budget.list()["accounts"] == []


def lose_the_lease(s3, bucket):
    with locks.locked(locate(f"{bucket}/lock")):
        s3.pipe_file(f"{bucket}/lock", b"another")
        for _ in range(50):
            time.sleep(0.1)


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"])
def test_a_holder_whose_lease_was_taken_is_interrupted(handler, s3, bucket, short_leases, request):
    before = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        lose_the_lease(s3, bucket)
    assert s3.cat_file(f"{bucket}/lock") == b"another"


def test_a_thread_whose_lease_was_taken_is_interrupted_and_no_other(s3, bucket, short_leases, request):
    in_main = []
    before = signal.signal(signal.SIGINT, lambda *_: in_main.append("interrupted"))
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(lose_the_lease, s3, bucket).exception()
    assert isinstance(ending, KeyboardInterrupt) and not in_main


def test_a_killed_runs_scratch_is_removed_once_it_is_surely_abandoned(s3, bucket, monkeypatch):
    left = f"{bucket}/private/owner/scratch/old"
    s3.pipe({f"{left}.lock": b"1", f"{left}/text.arrow": b"secret"})
    with home.scratch():
        assert s3.exists(f"{left}/text.arrow")
    monkeypatch.setattr(home, "_ABANDONED_SECONDS", 0.5)
    time.sleep(2)
    with home.scratch():
        assert not listing(locate(left))


@pytest.mark.parametrize("settings", [{"sft": True}, {"method": "dp-sgd", "lora": True}], ids=["privdpo", "dp-sgd"])
@pytest.mark.slow
def test_training_resumes_from_the_store_to_the_weights_of_a_local_run(
    settings, s3, bucket, data, tiny_model, tmp_path, without_ray, monkeypatch
):
    s3.put(f"{tiny_model}/", f"{bucket}/base/", recursive=True)
    settings, out = settings | {"epsilon": 2, "max_steps": 4, "checkpoint_every": 2}, f"{bucket}/run"
    save = loop.checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.checkpoints, "save", lambda *arguments: (save(*arguments), 1 / 0))
        align_with(b"k", data, out, model=f"{bucket}/base", **settings)
    # A checkpoint with no index was cut short.
    s3.pipe({f"{out}/checkpoints/{stage}-3/__0_0.distcp": b"" for stage in ("sft", "dpo")})
    align_with(b"k", data, out, model=f"{bucket}/base", resume=True, **settings)
    align_with(b"k", HELD_OUT, tmp_path / "local", model=tiny_model, **settings)
    copy = fetched(s3, out, tmp_path / "copy")
    tiny.assert_same(*(load_file(next(run.glob("model/*.safetensors"))) for run in (copy, tmp_path / "local")), 0)
    assert len(read_jsonl(copy / "metrics.jsonl")) == len(read_jsonl(tmp_path / "local/metrics.jsonl"))
    assert privray.verify(out)["ok"] and not listing(locate(f"{out}/checkpoints"))
    remote, local = (privray.evaluate(run, data=data) for run in (out, tmp_path / "local"))
    assert remote["reward_margin"] == local["reward_margin"] and s3.exists(remote["saved"])


@pytest.mark.slow
def test_synthesis_writes_its_shards_and_pairs_there(
    s3, bucket, data, tiny_model, tiny_encoder, tmp_path, without_pools
):
    s3.put(str(write_prompts(tmp_path / "prompts.txt", 12)), f"{bucket}/prompts.txt")
    given = {"prompts": f"{bucket}/prompts.txt", "generator": tiny_model, "encoder": tiny_encoder, "max_new_tokens": 8}
    result = privray.synth(data, epsilon=4, out=f"{bucket}/set", **given)
    assert len(released(fetched(s3, result["out"], tmp_path / "copy"))) == result["pairs"] > 0
    assert privray.verify(result["out"])["ok"] and not listing(locate(f"{bucket}/set/shards"))
    assert privray.synth(result["out"], out=f"{bucket}/more", **given)["charge_id"] == result["charge_id"]
