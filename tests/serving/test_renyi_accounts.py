"""Rényi accounts and running totals as a job meets them, through the budget service."""

import json
from dataclasses import replace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import privray
from privray.artifacts.charging import Payer
from privray.cli import printing
from privray.ledger import charges
from privray.ledger.store import Ledger
from privray.methods import DP_SGD
from privray.privacy.receipt import read_receipt
from tests.api.result_types import typed_results  # noqa: F401
from tests.helpers import numbered
from tests.serving.in_process import TOKEN, service

RUN = {"method": "dp-sgd", "epsilon": 1, "max_steps": 1, "batch_size": 8, "account": "team"}


@pytest.fixture
def http(monkeypatch):
    with service() as url, httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        monkeypatch.setenv("PRIVRAY_LEDGER", url)
        monkeypatch.setenv("PRIVRAY_TOKEN", TOKEN)
        yield client


def test_the_service_works_out_each_divergence_and_takes_none_on_trust(http):
    privray.budget.create("team", unit="record", epsilon=4, delta=1e-5, composition="renyi")
    bare = {"unit": "record", "epsilon": 1, "delta": 1e-5}
    run = bare | {"events": [{"noise_multiplier": 2.42, "sampling_rate": 0.1, "steps": 30}]}
    bodies = [bare, run | {"divergence": 0}, bare | {"events": [{"noise_multiplier": 2.42}]}, *[run] * 16]
    path = "/budget/accounts/team/charges"
    answers = [http.post(path, json=body | {"idempotency_key": str(n)}) for n, body in enumerate(bodies)]
    assert [answer.status_code for answer in answers] == [409, 400, 400, *[201] * 12, *[409] * 4]
    shown = privray.budget.cancel(answers[3].json()["id"])
    assert "room for 1 more" in printing.describe("budget show", shown)
    gauges = {one.name: one.samples for one in text_string_to_metric_families(http.get("/metrics").text)}
    assert gauges["privray_budget_used"][0].value == pytest.approx(shown["renyi"]["used"] / shown["renyi"]["budget"])
    assert {sample.labels["state"]: sample.value for sample in gauges["privray_charges"]}["reserved"] == 11


def test_runs_pay_by_their_noise_and_verify_holds_the_receipt_to_it(http, home, tmp_path, tiny_model, without_ray):
    privray.budget.create("team", unit="record", epsilon=2, delta=1e-5, composition="renyi")
    for n in range(3):
        privray.align(numbered(8), model=tiny_model, out=tmp_path / str(n), **RUN)
        verified = privray.verify(tmp_path / str(n))
        assert (verified["ok"], verified["charge_checked"], verified["runs_left"]) == (True, True, 2 - n)
    with pytest.raises(privray.BudgetError, match="Rényi budget"):
        privray.align(numbered(8), model=tiny_model, out=tmp_path / "over", **RUN)
    plan = DP_SGD.rules.plan_of(read_receipt(tmp_path / "0"))
    payer = Payer(Ledger(str(home / "ledger.sqlite")), "team", tmp_path, tmp_path)
    with pytest.raises(privray.BudgetError):
        payer.require_room(plan.guarantee, plan)
    payer.require_room(plan.guarantee, replace(plan, noise_multiplier=1000.0))
    # More noise still gives the receipt's ε, so only the ledger can tell that it is not what ran.
    receipt = json.loads((path := tmp_path / "0/receipt.json").read_text())
    receipt["parameters"]["noise_multiplier"] *= 2
    path.write_text(json.dumps(receipt))
    assert (
        "the receipt's noise is not the noise that the ledger was paid for" in privray.verify(path.parent)["problems"]
    )


def test_release_verify_and_metrics_read_no_more_charges_as_the_account_grows(http, tmp_path, monkeypatch):
    privray.budget.create("team", unit="vote", epsilon=100)
    privray.release(numbered(8), epsilon=1, account="team", out=tmp_path / "first")
    find, read, counts = charges.find, [], []
    monkeypatch.setattr(charges, "find", lambda *args, **where: read.extend(found := find(*args, **where)) or found)
    for n in range(3):
        read.clear()
        privray.release(numbered(8), epsilon=1, account="team", out=tmp_path / f"named-{n}")
        privray.release(numbered(8), epsilon=1, out=tmp_path / f"found-{n}")
        privray.release(numbered(8), extend=tmp_path / f"named-{n}", out=tmp_path / f"extended-{n}")
        assert privray.verify(tmp_path / "first")["charge_checked"] and http.get("/metrics").is_success
        counts.append(len(read))
    assert counts[1] == counts[2] > 0


def test_a_dry_run_counts_a_sweep_by_its_noise(http, tmp_path, tiny_model):
    privray.budget.create("team", unit="record", epsilon=4, delta=1e-5, composition="renyi")
    grid = RUN | {"model": tiny_model, "out": tmp_path / "sweep", "dry_run": True}
    # Ten such runs fit, so three leave room for six more and not for nine.
    assert privray.sweep(numbered(8), seeds="0,1,2", **grid)["sweeps_left"] == 2
    with pytest.raises(privray.BudgetError, match="nothing was spent"):
        privray.sweep(numbered(8), seeds=list(range(11)), **grid)
    assert privray.budget.show("team")["charges"] == []
