"""The real pools on Ray. The generator is a URL, so that a test can hold its answers back."""

import json
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import pytest

import privray
from privray.data import pair_files
from privray.reward import embedding
from privray.reward.embedding import Embedder
from privray.reward.encoder import Describers
from privray.reward.linear import Features
from privray.workflows.inputs import PrivateData
from privray.workflows.options import ReadingOptions
from tests.chat_server import is_trial
from tests.helpers import (
    HELD_OUT,
    actors,
    command,
    files_holding,
    read_jsonl,
    released,
    run_command,
    wait_until,
    write_jsonl,
    write_prompts,
)


def prompts_in(out):
    return Counter(row["prompt"][0]["content"] for row in released(out))


@pytest.mark.slow
def test_both_pools_grow_and_shrink_and_a_killed_actor_loses_no_prompt(server, tiny_encoder, tmp_path):
    backlog, last, out = Event(), Event(), tmp_path / "set"

    def hold(request):
        if not is_trial(request):
            (last if server.asked[-1] == "public question 7" and backlog.is_set() else backlog).wait(200)

    def shards():
        return len(list(out.glob("shards/shard-*")))

    server.before, prompts = hold, write_prompts(tmp_path / "prompts.txt", 256)
    options = {"generator": server.url, "encoder": tiny_encoder, "max_actors": 2, "gap_quantile": 0}
    with ThreadPoolExecutor() as background:
        job = background.submit(privray.synth, HELD_OUT, prompts=prompts, epsilon=1, out=out, **options)
        try:
            # Each generator has eight requests open.
            wait_until(lambda: len(server.asked) == 16 or job.done())
            [victim, _] = actors("GeneratorActor")
            victim.kill()
            backlog.set()
            wait_until(lambda: len(actors("ScorerActor")) == 2)
            actors("ScorerActor")[0].kill()
            wait_until(lambda: shards() == 15)
            wait_until(lambda: len(actors("GeneratorActor")) == len(actors("ScorerActor")) == 1)
        finally:
            backlog.set()
            last.set()
    assert job.result()["pairs"] == 256
    assert prompts_in(out) == Counter(prompts.read_text().splitlines())


@pytest.mark.slow
def test_a_killed_command_goes_on_without_repeating_a_finished_prompt(server, tiny_encoder, tmp_path):
    out, killed = tmp_path / "set", Event()
    server.before = lambda _: len(server.asked) > 40 and not killed.wait(200)
    flags = ["--generator", server.url, "--encoder", tiny_encoder, "--max-actors", 1, "--gap-quantile", 0, "--json"]
    words = [
        "synth",
        HELD_OUT,
        "--prompts",
        write_prompts(tmp_path / "a.txt", 64),
        "--epsilon",
        1,
        "--out",
        out,
        *flags,
    ]
    with subprocess.Popen(command(*words)) as process:
        wait_until(lambda: process.poll() is not None or len(list(out.glob("shards/shard-*"))) >= 2)
        family = actors("GeneratorActor", process.pid)
        process.kill()
    assert not [p for p in psutil.wait_procs(family, timeout=30)[1] if p.status() != psutil.STATUS_ZOMBIE]
    killed.set()
    finished = [row for path in out.glob("shards/shard-*") for row in json.loads(path.read_text())["outcomes"]]
    server.requests.clear()
    done = run_command(*words)
    assert done.returncode == 0, done.stderr
    assert len(server.asked) == 64 - len(finished) and not {row["prompt"][0][1] for row in finished} & {*server.asked}
    assert list(prompts_in(out).values()) == [1] * 64
    assert len(privray.budget.show(json.loads(done.stdout)["account"])["charges"]) == 1


@pytest.mark.slow
def test_an_actors_failure_comes_back_as_one_line(server, tiny_encoder, tmp_path):
    server.before = lambda request: 404 * (not is_trial(request))
    options = {"prompts": write_prompts(tmp_path / "a.txt", 2), "generator": server.url, "encoder": tiny_encoder}
    with pytest.raises(privray.PrivRayError, match=r"^a generator stopped: .*404.*at no new cost") as raised:
        privray.synth(HELD_OUT, epsilon=1, out=tmp_path / "set", **options)
    [log] = (tmp_path / "home/owner/failures").iterdir()
    assert str(log) in str(raised.value) and "\n" not in str(raised.value) and "Traceback" in log.read_text()


@pytest.mark.ray
def test_embedding_on_ray_data_gives_the_same_rows_and_leaves_no_text_with_ray(tiny_encoder, tmp_path, monkeypatch):
    rows = [row | {"prompt": f"zebrafish {row['prompt']}"} for row in read_jsonl(HELD_OUT)]
    data = PrivateData.open([str(write_jsonl(tmp_path / "a.jsonl", rows))], ReadingOptions())

    def embedded(name):
        (folder := tmp_path / name).mkdir()
        embedder = Embedder(Describers.find(str(tiny_encoder), None), Features(True, 0.2), True, public=False)
        parts, _ = embedder.embed_pairs(data.read(folder), folder)
        return len(parts), np.concatenate([np.load(part) for part in parts]).view("f4")

    one, here = embedded("here")
    monkeypatch.setattr(pair_files, "_PART_CHARACTERS", 4000)
    monkeypatch.setattr(embedding, "FEW_PAIRS", 0)
    several, on_ray = embedded("ray")
    assert one == 1 < several
    np.testing.assert_allclose(on_ray, here, atol=1e-5)
    [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
    assert not files_holding(Path(raylet.environ()["HOME"], "ray"), "zebrafish")
