"""A cap holds without --account, and files that can be edited are checked against what was paid for."""

import json
import shutil

import pytest
import yaml

import privray
from privray import BudgetError, InputError
from privray.training import loop
from tests.helpers import HELD_OUT, crashing, numbered, real_data, spent

pytestmark = pytest.mark.coarse_epsilon

LOOKALIKES = {
    "the same": lambda rows: rows,
    "grown": lambda rows: numbered(2 * len(rows))[len(rows) // 10 :],
    "a tenth": lambda rows: rows[::10],
    "other line ends": lambda rows: [row | {"prompt": row["prompt"].replace(" ", "\r\n")} for row in rows],
}


@pytest.mark.parametrize("size", [30, 5000])
@pytest.mark.parametrize("change", LOOKALIKES)
def test_data_whose_cap_is_spent_gets_no_second_account(change, size, tmp_path):
    privray.budget.create("team", unit="vote", epsilon=1.5)
    privray.release(numbered(size), epsilon=1, account="team", out=tmp_path / "a")
    rows = LOOKALIKES[change](numbered(size))
    with pytest.raises(BudgetError, match="account 'team' has spent"):
        privray.release(rows, epsilon=1, fresh_coins=True, out=tmp_path / "b")
    assert privray.release(rows, epsilon=0.5, fresh_coins=True, out=tmp_path / "b")["account"] == "team"
    assert privray.release(numbered(3 * size)[2 * size :], epsilon=1, out=tmp_path / "c")["account"] != "team"


def test_nor_does_it_train_without_privacy(tiny_model, tmp_path, without_ray):
    for name, rows in (("team", numbered(10)), ("other team", numbered(20)[10:])):
        privray.budget.create(name, unit="vote", epsilon=1)
        privray.release(rows, epsilon=0.5, account=name, out=tmp_path / name)
        with pytest.raises(BudgetError, match="not private" if name == "team" else "have paid for this data"):
            privray.align(numbered(20), model=tiny_model, method="dpo", max_steps=1, out=tmp_path / "run")
    assert len(privray.budget.list()["accounts"]) == 2


def edit_receipt(folder, change):
    receipt = json.loads((folder / "receipt.json").read_text())
    change(receipt)
    (folder / "receipt.json").write_text(json.dumps(receipt))


def unsign(receipt):
    receipt["signature"] = None


@pytest.mark.parametrize("is_old", [False, True], ids=["today's run", "a run with no settings file"])
@pytest.mark.parametrize(
    ("method", "edit"),
    [
        ("duchi", {"max_steps": 1}),
        ("duchi", {"method": "dpo", "epsilon": None}),
        ("dp-sgd", {"method": "dpo", "epsilon": None, "clip_norm": None}),
        ("dp-sgd", {"max_steps": 9}),
        ("privdpo", {"method": "dpo", "epsilon": None, "loss": None, "denoise": None, "encoder": None}),
    ],
    ids=str,
)
def test_a_run_does_not_resume_under_an_edited_config(
    method, edit, is_old, tiny_model, tmp_path, without_ray, monkeypatch
):
    out = tmp_path / "run"
    if is_old:
        monkeypatch.setattr("privray.artifacts.specs.SETTINGS", ".unsealed", raising=False)
    with crashing(loop.StageRun, "_step"):
        privray.align(HELD_OUT, model=tiny_model, method=method, epsilon=1, max_steps=3, batch_size=8, out=out)
    before = (out / "config.yaml").read_text()
    config = yaml.safe_load(before)
    (out / "config.yaml").write_text(yaml.safe_dump(config | {"options": config["options"] | edit}))
    with pytest.raises(InputError, match=r"has changed since|has no true votes"):
        privray.align(HELD_OUT, model=tiny_model, out=out, resume=True)
    (out / "config.yaml").write_text(before + "# A note changes nothing.\n")
    assert privray.align(HELD_OUT, model=tiny_model, out=out, resume=True)["epsilon"] == spent() == 1
    assert privray.verify(out)["ok"] and not (out / "settings.json").exists()


def test_a_removed_signature_fails_but_a_receipt_that_never_had_one_passes(
    tiny_model, tmp_path, without_ray, monkeypatch
):
    privray.release(HELD_OUT, epsilon=1, out=tmp_path / "a")
    privray.release(tmp_path / "a", epsilon=0.5, out=tmp_path / "less")
    privray.align(tmp_path / "a", model=tiny_model, max_steps=1, out=tmp_path / "run")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PRIVRAY_HOME", str(tmp_path / "elsewhere"))
        for epsilon in (1, 0.5):
            assert not privray.release(tmp_path / "a", epsilon=epsilon, out=tmp_path / f"{epsilon}")["signature"]
    assert privray.verify(tmp_path / "1")["ok"] and privray.verify(tmp_path / "0.5")["ok"]
    for number, name in enumerate(["a", "less", "run", "run/model"]):
        edit_receipt(moved := shutil.copytree(tmp_path / name, tmp_path / f"moved-{number}"), unsign)
        assert "signature has been removed" in str(privray.verify(moved)["problems"]), name


def test_under_a_record_guarantee_a_tree_is_one_record(tiny_model, tmp_path, without_ray, capsys):
    [trees] = real_data("formats/oasst_trees*")
    found = privray.align(
        trees, model=tiny_model, method="dp-sgd", epsilon=1, max_steps=1, max_length=16, out=tmp_path / "a"
    )
    assert found["parameters"]["records"] == 20 and "Read 20 pairs" in capsys.readouterr().err
    assert privray.inspect(trees)["pairs"] > 20


def test_a_jobs_log_is_the_same_however_many_records_were_usable(tiny_model, tmp_path, without_ray, monkeypatch, capfd):
    monkeypatch.setenv("PRIVRAY_JOB", "")
    rows = [*numbered(137), *[{"prompt": "p", "chosen": "same", "rejected": "same"}] * 63]
    options = {"method": "dp-sgd", "epsilon": 1, "max_steps": 1, "batch_size": 200, "account": "team"}
    privray.budget.create("team", unit="record", epsilon=1)
    privray.align(rows, model=tiny_model, out=tmp_path / "a", **options)
    log = "".join(capfd.readouterr())
    assert "Charged" in log and "137" not in log and " 63 " not in log
