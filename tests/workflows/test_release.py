import json
import os
import signal
import subprocess
import sys

import pytest

import privray
from privray.ledger.store import Ledger
from privray.runtime.home import claim
from tests.helpers import chat, numbered, release_with, released, spent, swapped, write_jsonl


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "private-name.jsonl", numbered(200))


def killed_release(data, out, at):
    """Run a release in a process that is killed on reaching the named function."""
    module, name = at.split(":")
    script = (
        f"import os, privray, {module}\n"
        f"{module}.{name} = lambda *_, **__: os.kill(os.getpid(), 9)\n"
        f"privray.release({str(data)!r}, epsilon=1, out={str(out)!r})"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL


def test_the_charge_is_committed_before_any_coin_is_tossed(data, tmp_path):
    killed_release(data, tmp_path / "out", "privray.privacy.coins:Coins.toss")
    assert [charge.state for charge in Ledger().accounts()[0].charges] == ["committed"]


@pytest.mark.parametrize(
    "at",
    [
        "privray.ledger.store:Ledger.commit",
        "privray.runtime.storage:_sync",
        "privray.privacy.receipt:Receipt.seal",
    ],
)
def test_a_killed_release_leaves_nothing_and_is_charged_once(at, data, tmp_path, home):
    killed_release(data, tmp_path / "out", at)
    assert not (tmp_path / "out").exists()
    unpublished = released(tmp_path / ".out.partial")
    privray.release(data, epsilon=1, out=tmp_path / "out")
    assert spent() == 1
    assert privray.verify(tmp_path / "out")["ok"]
    assert unpublished in ([], released(tmp_path / "out"))
    assert not [*tmp_path.glob(".out*"), *home.rglob("pending.json"), *home.rglob("*.arrow")]


@pytest.mark.parametrize("change", ["epsilon", "vote"])
def test_a_key_is_never_replayed_for_anything_else(change, data, tmp_path):
    killed_release(data, tmp_path / "out", "privray.privacy.receipt:Receipt.seal")
    unpublished = released(tmp_path / ".out.partial")
    if change == "vote":
        write_jsonl(data, [*numbered(200)[:-1], swapped(numbered(200)[-1])])
    epsilon = 1.01 if change == "epsilon" else 1
    with pytest.raises(privray.InputError, match="never finished"):
        privray.release(data, epsilon=epsilon, out=tmp_path / "out")
    privray.release(data, epsilon=epsilon, fresh_coins=True, out=tmp_path / "out")
    assert spent() == pytest.approx(1 + epsilon)
    assert sum(old != new for old, new in zip(unpublished, released(tmp_path / "out"), strict=True)) > 30


def test_a_full_disk_leaves_no_release(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    data = write_jsonl(tmp_path / "a.jsonl", [row | {"prompt": os.urandom(500).hex()} for row in numbered(500)])
    script = (
        f"mount -t tmpfs -o size=64k tmpfs {disk} || exit 77; "
        f"{sys.executable} -m privray release {data} --epsilon 1 --out {disk}/out; echo $?; ls -A {disk}"
    )
    done = subprocess.run(["bash", "-c", f"unshare -rm bash -c '{script}' || exit 77"], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this user cannot mount a small disk")
    assert done.stdout == "1\n"
    assert "the disk is full" in done.stderr.splitlines()[-1]
    privray.release(data, epsilon=1, out=disk / "out")
    assert spent() == 1


def test_a_refused_or_misdirected_release_spends_nothing(data, tmp_path):
    privray.budget.create("team", unit="vote", epsilon=1.5)
    privray.release(data, epsilon=1, account="team", out=tmp_path / "a")
    with pytest.raises(privray.BudgetError):
        privray.release(data, epsilon=1, account="team", fresh_coins=True, out=tmp_path / "b")
    for source, options, cause in [
        (data, {"out": tmp_path / "a"}, "already holds"),
        (data, {"out": data / "below"}, "cannot be created"),
        (data, {"account": "typo"}, "no account"),
        (tmp_path / "a/pairs", {}, "released already"),
        (tmp_path / "a", {"ties": "drop"}, "is for private data"),
    ]:
        with pytest.raises(privray.InputError, match=cause):
            privray.release(source, **{"epsilon": 0.1, "out": tmp_path / "b"} | options)
    with claim(tmp_path / "b"), pytest.raises(privray.InputError, match="another privray"):
        privray.release(data, epsilon=0.1, out=tmp_path / "b")
    assert spent() == 1


def test_paths_ids_and_keys_stay_in_the_owners_folder(tmp_path, home):
    rows = [row | {"id": f"row-{n}"} for n, row in enumerate(numbered(20))]
    data, key = write_jsonl(tmp_path / "private-name.jsonl", rows), b"\x01\xfe" * 16
    release_with(key, data, tmp_path / "out", epsilon=1, id_column="id")
    published = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    assert not any(secret in published for secret in (b"private-name", b"row-1", key, key.hex().encode()))
    assert not any(key.hex().encode() in path.read_bytes() for path in home.rglob("*.*"))
    assert (home / "owner").stat().st_mode & 0o777 == 0o700
    again = privray.submit(tmp_path / "out/config.yaml", set=[f"out={tmp_path}/again", "epsilon=2", "fresh_coins=true"])
    assert (again["pairs"], spent()) == (20, 3)


def test_conversations_are_released_as_messages_that_trl_recognises(tmp_path):
    from trl.data_utils import is_conversational

    data = write_jsonl(tmp_path / "a.jsonl", [{"chosen": chat("q ", " x"), "rejected": chat("q ", "y")}])
    privray.release(data, epsilon=50, out=tmp_path / "out")
    [row] = released(tmp_path / "out")
    assert row == {"prompt": chat("q "), "chosen": chat("", "x")[1:], "rejected": chat("", "y")[1:]}
    assert is_conversational(row)


def test_markup_in_an_account_name_stays_text(data, tmp_path):
    name = "<script>alert(1)</script>'; DROP TABLE privray_charges; --"
    privray.budget.create(name, unit="vote", epsilon=1)
    privray.release(data, epsilon=1, account=name, out=tmp_path / "out")
    assert "&lt;script&gt;" in (tmp_path / "out/report.html").read_text()
    assert "<script" not in (tmp_path / "out/report.html").read_text()
    assert privray.budget.show(name)["spent_epsilon"] == 1


def _halve_consistently(receipt):
    receipt["parameters"]["flip_probability"] = 0.3775406687981454
    receipt["epsilon"] = receipt["charged"]["epsilon"] = receipt["totals"][0]["epsilon"] = 0.5


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda r: r.update(epsilon=0.5), "flip probability gives ε = 1"),
        (lambda r: r.update(unit="record"), "its parameters give"),
        (lambda r: r.update(totals=[]), "totals"),
        (lambda r: r.update(charge_id="none"), "no charge"),
        (lambda r: r.update(files={}), "covers no files"),
        (lambda r: r["parameters"].clear(), "lacks the parameters"),
        (_halve_consistently, "the ledger has ε = 1"),
    ],
)
def test_verify_catches_an_edited_receipt(edit, problem, data, tmp_path):
    privray.release(data, epsilon=1, out=tmp_path / "out")
    receipt = json.loads((tmp_path / "out/receipt.json").read_text())
    edit(receipt)
    (tmp_path / "out/receipt.json").write_text(json.dumps(receipt))
    assert problem in str(privray.verify(tmp_path / "out")["problems"])


def test_verify_and_later_steps_catch_changed_files(data, tmp_path, monkeypatch):
    out = tmp_path / "out"
    privray.release(data, epsilon=1, out=out)
    assert privray.verify(out)["charge_checked"]
    monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / "elsewhere"))
    assert (privray.verify(out)["ok"], privray.verify(out)["charge_checked"]) == (True, False)
    (out / "pairs/extra.parquet").write_bytes(b"x")
    (out / "pairs/part-00000.parquet").write_bytes(b"x")
    (out / "README.md").unlink()
    assert privray.verify(out)["problems"] == [
        "README.md is missing",
        "pairs/part-00000.parquet has changed",
        "pairs/extra.parquet is not on the receipt",
    ]
    with pytest.raises(privray.InputError, match="does not match its receipt"):
        privray.release(out, epsilon=0.5, out=tmp_path / "less")
