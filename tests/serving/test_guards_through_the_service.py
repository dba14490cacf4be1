"""The guards that ask the ledger about other charges, when the ledger is a service and the token sees one account."""

import uuid

import pytest

import privray
from tests.helpers import people, winners


def test_caps_second_coins_and_erasures_are_guarded(site, tmp_path, monkeypatch):
    ours, theirs = (uuid.uuid4().hex for _ in range(2))
    rows = [row | {"prompt": f"{ours} {row['prompt']}"} for row in people(30)]
    monkeypatch.setenv("PRIVRAY_LEDGER", site.url)
    monkeypatch.setenv("PRIVRAY_TOKEN", site.token)
    for name in (ours, theirs):
        privray.budget.create(name, unit="vote", epsilon=2)
    privray.release(rows[20:], epsilon=1, account=theirs, out=tmp_path / "theirs")
    with pytest.raises(privray.BudgetError, match=theirs):
        privray.release(rows[21:], epsilon=2, fresh_coins=True, out=tmp_path / "unnamed")

    monkeypatch.setenv("PRIVRAY_TOKEN", privray.token.create(ours, role="spend", account=ours)["token"])
    privray.release(rows[:10], epsilon=1, account=ours, annotator_column="who", out=tmp_path / "a")
    with pytest.raises(privray.InputError, match="released already, on account that this token cannot see"):
        privray.release(rows, extend=tmp_path / "a", out=tmp_path / "b")
    privray.forget(tmp_path / "a", annotator="p3", out=tmp_path / "less")
    assert "still holds someone" in privray.verify(tmp_path / "a")["warnings"][0]
    privray.release(rows[:10], epsilon=1, account=ours, fresh_coins=True, out=tmp_path / "again")
    assert winners(tmp_path / "again").keys() == winners(tmp_path / "less").keys()
