"""Servers of their own, which are raced, killed and loaded."""

import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import privray
from privray import BudgetError
from privray.ledger.client import RemoteLedger
from privray.ledger.store import Ledger
from privray.privacy.guarantee import Guarantee, Unit
from tests.helpers import wait_until
from tests.server import Server
from tests.serving.test_budget import fuzz, race
from tests.serving.test_models import NEVER_ENDS

pytestmark = pytest.mark.slow


def test_the_cap_holds_in_a_race_and_a_kill_loses_and_doubles_nothing(location, home, tmp_path, request):
    privray.budget.create("raced", unit="vote", epsilon=1, ledger=location)
    privray.budget.create("loaded", unit="vote", epsilon=6, ledger=location)
    words, told, asked = ("--ledger", location, "--budget-replicas", 2), {}, set()
    with Server(*words, home=home) as server, ThreadPoolExecutor(64) as pool:
        assert len(race(server.http, "/budget/accounts/raced")) == 10 and len(server.replicas("privray-budget")) == 2

        def spend(_):
            ledger = RemoteLedger(server.url, server.token, patient=True)
            while True:
                asked.add(key := uuid.uuid4().hex)
                details = {"text_digest": b"d", "idempotency_key": key, "mechanism": "test", "output": key, "steps": 2}
                try:
                    charge = ledger.reserve(Guarantee(Unit.VOTE, Decimal("0.01")), account="loaded", **details)
                except BudgetError:
                    return
                told[key] = ledger.commit(charge.id).id
                assert [ledger.lease_step(charge.id, 9) for _ in range(3)] == [1, 2, None]

        clients = [pool.submit(spend, n) for n in range(64)]
        wait_until(lambda: len(told) > 100)
        random.choice(server.replicas("privray-budget")).kill()
        wait_until(lambda: len(told) > 250)
        server.kill()
        acknowledged = set(told.values())
        kept = {charge.id for charge in Ledger(location).account("loaded").charges if charge.state == "committed"}
        assert acknowledged <= kept and len(kept) < 600
        with Server(*words, home=home, port=server.port, token=server.token) as again:
            for client in clients:
                client.result()
            assert again.started["admin_token"] is None
            account = Ledger(location).account("loaded")
            assert sorted((charge.output, charge.id) for charge in account.charges) == sorted(told.items())
            assert (len(told), account.spent().epsilon) == (600, 6)
            assert sum(e["event"] == "committed" for e in Ledger(location).history("loaded")) == 600
            if "postgres" in request.node.name:
                fuzz(again, tmp_path, 49)


def test_models_alone_take_another_services_tokens_grow_with_load_and_outlive_a_replica(runs, home, tmp_path):
    with Server("--ledger", runs / "home/ledger.sqlite", home=home, token="the-admin") as budget:
        assert list(budget.openai.models.list()) == []
        reader = budget.http.post("/budget/tokens", json={"name": uuid.uuid4().hex, "role": "read"}).json()
        words = (
            "--no-budget",
            "--ledger",
            budget.url,
            "--max-replicas",
            2,
            "--max-concurrent",
            2,
            "--engine",
            "transformers",
        )
        with Server(runs / "lora", *words, home=tmp_path, token=reader["token"]) as server:
            assert [server.http.get(path).status_code for path in ("/", "/healthz", "/budget/accounts")] == [
                200,
                200,
                404,
            ]
            done, statuses = threading.Event(), set()

            def ask():
                return server.http.post(
                    "/v1/completions", json={"model": "lora", "prompt": "a", **NEVER_ENDS}
                ).status_code

            def load():
                while not done.is_set():
                    statuses.add(ask())

            assert len(server.replicas("privray-engine")) == 1
            with ThreadPoolExecutor(6) as pool:
                for _ in range(6):
                    pool.submit(load)
                try:
                    wait_until(lambda: len(server.replicas("privray-engine")) == 2)
                finally:
                    done.set()
            assert statuses == {200}
            for replica in server.replicas("privray-engine"):
                replica.kill()
            wait_until(lambda: ask() == 200)
            budget.http.delete(f"/budget/tokens/{reader['name']}")
            assert ask() == 401
