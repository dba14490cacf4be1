"""What each format version wrote must open in every release. Never regenerate a folder in `stored/`; add one."""

import shutil

import pytest

import privray
from privray.ledger.store import Ledger
from tests.helpers import ROOT, read_jsonl, released


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored/1", tmp_path / "stored")
    monkeypatch.setenv("PRIVRAY_HOME", str(folder / "home"))
    for path in (folder / "unfinished/config.yaml", *folder.glob("home/owner/charges/*/source.json")):
        path.write_text(path.read_text().replace("/tmp/stored-1", str(folder)))
    return folder


def test_the_ledger_release_spec_and_owners_record_open(stored):
    assert privray.budget.show("team")["spent_epsilon"] == 2
    verified = privray.verify(stored / "release")
    assert (verified["ok"], verified["charge_checked"], verified["epsilon"]) == (True, True, 2)
    assert privray.release(stored / "release", epsilon=1, out=stored / "less")["pairs"] == 8
    assert privray.submit(stored / "release/config.yaml", set=["epsilon=1", f"out={stored}/again"])["pairs"] == 8
    with pytest.raises(privray.BudgetError):
        privray.release(stored / "votes.jsonl", epsilon=0.1, account="team", out=stored / "over")


def test_the_ledger_still_knows_its_data(stored, capsys):
    privray.release(stored / "votes.jsonl", epsilon=1, out=stored / "again")
    assert "released before" in capsys.readouterr().err


def test_a_ledger_with_no_table_of_steps_pays_for_dp_sgd(stored, without_ray):
    options = {"model": stored / "base", "method": "dp-sgd", "epsilon": 1, "max_steps": 1, "out": stored / "run"}
    privray.align(stored / "votes.jsonl", **options)
    assert privray.verify(stored / "run")["charge_checked"] and privray.verify(stored / "release")["charge_checked"]


def test_a_checkpoint_resumes(stored, without_ray):
    out = stored / "unfinished"
    first_step = read_jsonl(out / "metrics.jsonl")[0]
    privray.align(stored / "release", model=stored / "base", out=out, resume=True)
    steps = read_jsonl(out / "metrics.jsonl")
    assert (steps[0], len(steps)) == (first_step, 3)
    assert privray.verify(out)["ok"]


@pytest.fixture
def records(stored, monkeypatch):
    """A DP-SGD run and a synthesis, both cut short, on the data and the model of `stored/1`."""
    folder = shutil.copytree(ROOT / "tests/stored/1-records", stored / "records")
    monkeypatch.setenv("PRIVRAY_HOME", str(folder / "home"))
    for path in (*folder.glob("*/config.yaml"), *folder.glob("home/owner/charges/*/source.json")):
        path.write_text(path.read_text().replace("/tmp/stored-1", str(stored)))
    return folder


def test_a_dp_sgd_run_resumes_within_its_steps(records, stored, without_ray):
    result = privray.align(stored / "votes.jsonl", model=stored / "base", out=records / "dp-sgd", resume=True)
    assert [row["step"] for row in read_jsonl(records / "dp-sgd/metrics.jsonl")] == [2, 3]
    assert result["parameters"]["training"]["lost_steps"] == 1
    assert privray.verify(records / "dp-sgd")["ok"] and privray.budget.show("team")["spent_epsilon"] == 5


def test_rewards_score_as_they_did_and_a_synthesis_goes_on_from_its_shards(records, stored, without_pools):
    given = {"prompts": records / "prompts.txt", "generator": stored / "base", "encoder": records / "encoder"}
    outcomes = read_jsonl(records / "synth/shards/shard-00000000.json")[0]["outcomes"]
    reward = privray.rewards(records / "synth", encoder=given["encoder"])
    for pair in outcomes:
        better, worse = reward([pair["prompt"][0][1]] * 2, [pair["chosen"], pair["rejected"]])
        assert better - worse == pytest.approx(pair["gap"], rel=1e-3)
    assert privray.synth(stored / "votes.jsonl", out=records / "synth", **given)["pairs"] == 10
    assert [row["chosen"][0]["content"] for row in released(records / "synth")[:8]] == [o["chosen"] for o in outcomes]
    assert privray.verify(records / "synth")["ok"]


def test_a_ledger_of_version_2_keeps_its_key_tokens_and_history(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored/2", tmp_path / "stored")
    assert privray.verify(folder / "release", public_key=folder / "ledger.pub")["signature_checked"]
    monkeypatch.setenv("PRIVRAY_LEDGER", str(folder / "ledger.sqlite"))
    assert privray.budget.key()["public_key"] == (folder / "ledger.pub").read_text().strip()
    assert Ledger().identify((folder / "token.txt").read_text().strip()).accounts == ["team"]
    assert [event["event"] for event in privray.budget.history(account="team")["events"]] == [
        "opened",
        "reserved",
        "committed",
        "signed",
    ]
    privray.release(folder / "release", epsilon=1, out=tmp_path / "less")
    assert privray.verify(tmp_path / "less", public_key=folder / "ledger.pub")["ok"]
    assert privray.budget.show("team")["spent_epsilon"] == 2
