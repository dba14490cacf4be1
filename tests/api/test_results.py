"""The tests of `plan`, `evaluate`, `sweep`, `audit` and `bias` check those commands' results likewise."""

import pytest

import privray
from privray.workflows.results import Account
from tests.api.result_types import mismatches, typed_results  # noqa: F401
from tests.helpers import numbered, write_prompts

pytestmark = pytest.mark.coarse_epsilon

ROWS = [row | {"who": n} for n, row in enumerate(numbered(40))]


def test_a_result_that_drifts_from_its_type_is_noticed():
    account = privray.budget.create("team", unit="vote", epsilon=1)
    assert mismatches(account | {"new": 1}, Account) == ["result has the undeclared key new"]
    assert mismatches(account | {"totals": ["1"]}, Account) == ["result.totals[] is a str"]
    del account["name"]
    assert mismatches(account, Account) == ["result lacks name"]


def test_releases_accounts_and_tokens(tmp_path):
    privray.budget.create("team", unit="annotator-votes", epsilon=1)
    assert privray.inspect(ROWS)["pairs"] == 40
    privray.release(ROWS, epsilon=1, annotator_column="who", account="team", out=tmp_path / "a")
    assert privray.forget(tmp_path / "a", annotator=3, out=tmp_path / "b")["removed"] == 1
    assert privray.verify(tmp_path / "b", public_key=privray.budget.key()["public_key"])["ok"]
    assert privray.budget.list()["accounts"] == [privray.budget.show("team")]
    assert privray.budget.history(out=tmp_path / "history.csv")["events"]
    privray.token.create("reader", role="read")
    assert [privray.token.revoke("reader")] == privray.token.list()["tokens"]


def test_scrub(tmp_path):
    pytest.importorskip("en_core_web_sm")
    assert privray.scrub(ROWS[:3], out=tmp_path / "clean.jsonl")["pairs"]


def test_synth_and_align(tiny_model, tiny_encoder, tmp_path, without_pools, without_ray):
    making = {"prompts": write_prompts(tmp_path / "p.txt", 12), "generator": tiny_model, "encoder": tiny_encoder}
    assert privray.synth(ROWS, epsilon=4, max_new_tokens=4, out=tmp_path / "set", **making)["pairs"]
    assert privray.align(ROWS, model=tiny_model, epsilon=1, max_steps=1, out=tmp_path / "run")["validation"]
