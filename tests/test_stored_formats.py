"""What format version 1 wrote must open in every release. Never regenerate `stored/1`; add a folder beside it."""

import shutil

import pytest

import privray
from tests.helpers import ROOT, read_jsonl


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
