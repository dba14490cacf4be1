"""Several releases in one run, sinks, chat templates, and models that are pinned or gated."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import privray
from privray import InputError
from privray.objectives.losses import Outcomes, dpo_loss
from privray.training.steps import Steps
from tests.helpers import HELD_OUT, SAMPLE, align_with, chat, files_holding, read_jsonl, release_with

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.coarse_epsilon]


def test_releases_at_different_epsilons_train_together_and_their_sum_is_claimed(tiny_model, tmp_path, monkeypatch):
    rows, releases = read_jsonl(SAMPLE), [tmp_path / "sharp", tmp_path / "noisy"]
    privray.release(rows[:200], epsilon=4, out=releases[0])
    privray.release(rows[200:], epsilon=0.1, out=releases[1])
    losses, seen = Steps.preference_losses, []

    def watched(method, outcomes, second_won, rows):
        zero = torch.zeros(len(rows), requires_grad=True)
        at_rest = Outcomes(zero, dpo_loss(zero, 0.1), dpo_loss(-zero, 0.1), zero.detach())
        slopes = torch.autograd.grad(losses(method, at_rest, second_won, rows).sum(), zero)[0]
        seen.extend(zip(rows.tolist(), slopes.tolist(), strict=True))
        return losses(method, outcomes, second_won, rows)

    monkeypatch.setattr(Steps, "preference_losses", watched)
    result = privray.align(releases, model=tiny_model, loss="unbiased", out=(out := tmp_path / "run"))
    # At h = 0 the unbiased slope is −1/(2(1 − 2p)), and a row's weight is (1 − 2p)² over the mean of that.
    sharp = sum(slope < -0.5 for _, slope in seen)
    assert 170 < sharp < 190
    signals = np.repeat(np.tanh([2, 0.05]), [sharp, 360 - sharp])
    expected = -signals / 2 / np.mean(signals**2)
    assert [slope for _, slope in sorted(seen)] == pytest.approx(expected, rel=1e-3)
    assert (result["epsilon"], result["totals"][0]["epsilon"], result["validation"]["pairs"]) == (4.1, 4.1, 40)
    assert privray.verify(out)["signature_checked"] and privray.verify(out)["ok"]
    assert privray.evaluate(out, data=HELD_OUT)["reward_accuracy"] > 0.8
    assert privray.align(releases, model=tiny_model, out=out, resume=True) == result
    assert privray.align(out, model=tiny_model, max_steps=1, out=tmp_path / "again")["epsilon"] == 4.1
    (out / "receipt.json").write_text((out / "receipt.json").read_text().replace("4.1", "4"))
    assert any("mixes come to" in problem for problem in privray.verify(out)["problems"])
    privray.release(releases[0], epsilon=1, out=tmp_path / "derived")
    with pytest.raises(InputError, match="one charge"):
        privray.align([releases[0], tmp_path / "derived"], model=tiny_model, out=tmp_path / "twice")


@pytest.mark.parametrize("method", ["privdpo", "dp-sgd"])
def test_sinks_get_what_the_mechanism_lets_out_and_no_more(method, tiny_model, tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri, out = (tmp_path / "mlflow").as_uri(), tmp_path / "run"
    sinks = [f"mlflow={uri}", f"TensorBoard={tmp_path}/board"]
    align_with(b"k", HELD_OUT, out, model=tiny_model, method=method, epsilon=1, max_steps=3, report_to=sinks)
    public, client = read_jsonl(out / "metrics.jsonl"), MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("privray").experiment_id])
    board, names = EventAccumulator(str(tmp_path / "board/run")).Reload(), set(run.data.metrics)
    assert names == set(board.Tags()["scalars"]) and (run.info.status, run.data.params["epsilon"]) == (
        "FINISHED",
        "1.0",
    )
    name = "learning_rate" if method == "dp-sgd" else "loss"
    history = client.get_metric_history(run.info.run_id, f"dpo/{name}")
    for found in (history, board.Scalars(f"dpo/{name}")):
        assert {one.step: one.value for one in found} == pytest.approx({row["step"]: row[name] for row in public})
    if method == "dp-sgd":
        assert names == {"dpo/learning_rate"} and len({one.timestamp for one in history}) == 1
    assert not any(files_holding(tmp_path / sink, HELD_OUT.name) for sink in ("mlflow", "board"))
    assert not files_holding(out, uri)


def test_wandb_gets_the_loss_and_not_the_command_line(tiny_model, tmp_path, monkeypatch, capsys):
    pytest.importorskip("wandb")
    for name, value in {"WANDB_MODE": "offline", "WANDB_DIR": tmp_path, "WANDB_CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "argv", ["privray", "align", str(HELD_OUT)])
    privray.align(HELD_OUT, model=tiny_model, epsilon=1, max_steps=2, report_to="wandb", out=tmp_path / "run")
    assert files_holding(tmp_path / "wandb", "dpo/loss") and not files_holding(tmp_path / "wandb", HELD_OUT.name)


def test_a_sink_that_is_unknown_stops_the_run_and_one_that_fails_does_not(tiny_model, tmp_path, capsys):
    given = {"model": tiny_model, "epsilon": 1, "max_steps": 1, "out": tmp_path / "run"}
    with pytest.raises(InputError, match="report_to takes"):
        privray.align(HELD_OUT, report_to="comet", **given)
    assert privray.budget.list()["accounts"] == []
    assert privray.align(HELD_OUT, report_to=f"tensorboard={HELD_OUT}", **given)["steps"] == 1
    assert "--report-to tensorboard failed" in capsys.readouterr().err


def test_a_chat_template_is_trained_with_and_saved(tiny_model, tmp_path):
    release_with(b"k", HELD_OUT, tmp_path / "release", epsilon=1)
    (file := tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}")
    given = {"data": tmp_path / "release", "model": tiny_model, "max_steps": 1, "sft": True}
    for name, template in (("own", None), ("other", file)):
        privray.align(out=tmp_path / name, chat_template=template, **given)
    own, other = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("own", "other"))
    assert own[0]["loss"] != other[0]["loss"] and other[1]["loss"] == pytest.approx(math.log(2))
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "other/model").apply_chat_template(chat("Hi"), tokenize=False)
        == "[user] Hi"
    )
    for template, cause in (
        ("{{ messages", "not valid Jinja"),
        ("{{ 1 }}", "leaves out"),
        ("missing", "not a readable"),
    ):
        with pytest.raises(InputError, match=cause):
            privray.align(out=tmp_path / "bad", chat_template=template, **given)


def find_model(name, **variables):
    code = "import sys; from privray.models.source import find_model; print(find_model(sys.argv[1]).revision)"
    env = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run([sys.executable, "-c", code, name], env=env, capture_output=True, text=True)


def test_a_pinned_model_is_found_in_the_cache_with_no_network(tiny_model, tmp_path):
    repository, old, new = tmp_path / "models--team--base", "a" * 40, "b" * 40
    for commit in (old, new):
        shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    found = (find_model(name, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=1) for name in ("team/base", f"team/base@{old}"))
    assert [one.stdout.strip() for one in found] == [new, old]


def test_a_gated_model_is_asked_for_with_the_token_which_no_error_shows(server, tmp_path):
    handler, tokens = server._http.RequestHandlerClass, set()
    handler.do_GET = lambda self: (tokens.add(self.headers["Authorization"]), self.answer(401, {"error": "gated"}))
    done = find_model("team/gated", HF_ENDPOINT=server.url.removesuffix("/v1"), HF_HOME=tmp_path, HF_TOKEN="hf_secret")
    assert "Bearer hf_secret" in tokens and "needs HF_TOKEN" in done.stderr and "hf_secret" not in done.stderr
