import json
import shutil

import pytest

import privray
from privray import InputError
from privray.ledger.store import Ledger
from privray.privacy.receipt import Cost, SigningKey, read_receipt
from privray.runtime.storage import file_digest
from tests.helpers import HELD_OUT, files_holding


@pytest.fixture
def release(tmp_path):
    privray.release(HELD_OUT, epsilon=2, out=tmp_path / "release")
    return tmp_path / "release"


def edit(folder, signature):
    """A consistent edit: a file changes, and its digest with it."""
    (folder / "README.md").write_text("edited")
    receipt = json.loads((folder / "receipt.json").read_text())
    receipt["files"]["README.md"] = file_digest(folder / "README.md")
    receipt["signature"] = signature(receipt)
    (folder / "receipt.json").write_text(json.dumps(receipt))


def by_another_ledger(receipt):
    return vars(SigningKey("ab" * 32).sign(receipt))


@pytest.mark.parametrize(
    ("signature", "cause"),
    [(lambda r: r["signature"], "changed after"), (lambda r: None, "not signed"), (by_another_ledger, "another key")],
)
def test_the_public_key_alone_catches_a_consistent_edit(signature, cause, release, home, tmp_path):
    (key := tmp_path / "key.txt").write_text(privray.budget.key()["public_key"] + "\r\n", encoding="utf-8-sig")
    shutil.rmtree(home)
    found = privray.verify(release, public_key=key)
    assert (found["ok"], found["signature_checked"], found["charge_checked"]) == (True, True, False)
    assert not privray.verify(release)["signature_checked"]
    edit(release, signature)
    [problem] = privray.verify(release, public_key=key)["problems"]
    assert cause in problem


def test_a_field_that_this_release_does_not_know_is_covered(release):
    receipt = json.loads((release / "receipt.json").read_text())
    (release / "receipt.json").write_text(json.dumps(receipt, sort_keys=True))
    assert privray.verify(release)["signature_checked"]
    (release / "receipt.json").write_text(json.dumps(receipt | {"approved": True}))
    assert not privray.verify(release)["ok"]


def test_an_edit_cannot_be_laundered_into_a_signature(release, tmp_path):
    edit(release, lambda receipt: receipt["signature"])
    with pytest.raises(InputError, match="changed after"):
        privray.release(release, epsilon=1, out=tmp_path / "a")
    for name, signature in (("a", lambda _: None), ("b", by_another_ledger)):
        edit(release, signature)
        assert privray.release(release, epsilon=1, out=tmp_path / name)["signature"] is None


def test_the_ledger_signs_only_what_it_charged(release):
    receipt = read_receipt(release)
    cheaper = receipt.model_copy(update={"charged": Cost(unit="vote", epsilon=1, delta=0)})
    with pytest.raises(InputError, match="not what the receipt says"):
        Ledger().sign(cheaper.model_dump(mode="json"), "out")


def test_nothing_to_test_a_guess_against_leaves_a_release(release, tmp_path, home):
    privray.release(release, epsilon=1, out=tmp_path / "less")
    assert privray.verify(tmp_path / "less")["signature_checked"]
    parent = read_receipt(release)
    oracles = (parent.signature.value, *(digest for name, digest in parent.files.items() if name.startswith("pairs/")))
    assert not files_holding(tmp_path / "less", *oracles) and not files_holding(home, *oracles)


def test_a_release_trains_where_its_ledger_is_not(release, tmp_path, home, tiny_model, without_ray, capsys):
    shutil.rmtree(home)
    assert privray.align(release, model=tiny_model, max_steps=1, out=tmp_path / "run")["signature"] is None
    assert "not signed" in capsys.readouterr().err and privray.verify(tmp_path / "run")["ok"]
