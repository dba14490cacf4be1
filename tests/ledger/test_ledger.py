import os
import shutil
import sqlite3
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from privray import BudgetError, InputError, PrivRayError
from privray.ledger.store import Ledger
from privray.privacy.guarantee import Guarantee, Unit


@pytest.fixture(scope="session")
def postgres():
    """The socket folder of a private server."""
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)

        def run(*words):
            subprocess.run(words, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        control = [Path(initdb).with_name("pg_ctl"), "-D", "data", "-w"]
        run(initdb, "-A", "trust", "-U", "privray", "--no-sync", "data")
        run(*control, "-o", f"-k {folder} -c listen_addresses=", "-l", "log", "start")
        yield folder
        run(*control, "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "ledger.sqlite")
    import psycopg

    folder, name = request.getfixturevalue("postgres"), f"t{uuid.uuid4().hex}"
    with psycopg.connect(host=folder, user="privray", dbname="postgres", autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    return f"postgresql://privray@/{name}?host={folder}"


def cost(epsilon, unit=Unit.VOTE, delta="0"):
    return Guarantee(unit, Decimal(epsilon), Decimal(delta))


def reserve(ledger, amount, account="team", key=None, data=b"data"):
    key = key or uuid.uuid4().hex
    return ledger.reserve(amount, account=account, text_digest=data, idempotency_key=key, mechanism="m", output="o")


def test_ten_tenths_fit_a_cap_of_one_and_nothing_more(location):
    ledger = Ledger(location)
    ledger.create_account("team", cost("1"))
    for _ in range(10):
        ledger.commit(reserve(ledger, cost("0.1")).id)
    with pytest.raises(BudgetError):
        reserve(ledger, cost("1e-40"))
    assert Ledger(location).account("team").spent() == cost("1")


def test_racing_clients_never_pass_the_cap(location):
    with ThreadPoolExecutor(8) as pool:
        ledgers = list(pool.map(Ledger, [location] * 8))
        ledgers[0].create_account("team", cost("5"))

        def attempt(number):
            try:
                return ledgers[number % 8].commit(reserve(ledgers[number % 8], cost("0.25")).id)
            except BudgetError:
                return None

        assert sum(charge is not None for charge in pool.map(attempt, range(64))) == 20
    assert ledgers[0].account("team").spent() == cost("5")


def test_only_an_uncommitted_reservation_can_be_cancelled(location):
    ledger = Ledger(location)
    ledger.create_account("team", cost("1"))
    first = reserve(ledger, cost("1"))
    with pytest.raises(BudgetError):
        reserve(ledger, cost("1"))
    ledger.cancel(first.id)
    second = ledger.commit(reserve(ledger, cost("1")).id)
    for settle, charge in ((ledger.commit, first), (ledger.cancel, second)):
        with pytest.raises(InputError, match="final"):
            settle(charge.id)
    assert ledger.account("team").charges == [second]


def test_an_idempotency_key_is_bound_to_its_parameters(location):
    ledger = Ledger(location)
    ledger.create_account("team", cost("1"))
    charge = ledger.commit(reserve(ledger, cost("1"), key="k").id)
    assert reserve(ledger, cost("1.0"), key="k") == charge == ledger.commit(charge.id)
    for change in ({"amount": cost("0.5")}, {"amount": cost("1"), "data": b"other"}):
        with pytest.raises(InputError, match="other parameters"):
            reserve(ledger, key="k", **change)


def test_units_convert_or_are_refused():
    ledger = Ledger()
    ledger.create_account("records", cost("9", Unit.RECORD, "0.001"))
    ledger.create_account("people", cost("9", Unit.ANNOTATOR_VOTES))
    ledger.create_account("team", cost("9", delta="0.00005"))
    for account, amount in (("records", cost("1")), ("people", cost("1")), ("team", Guarantee(Unit.NONE))):
        with pytest.raises(BudgetError):
            reserve(ledger, amount, account)
    reserve(ledger, cost("1", Unit.RECORD, "0.00001"))
    spent = ledger.account("team").spent()
    assert (spent.epsilon, float(spent.delta)) == (2, pytest.approx(3.718282e-5))
    with pytest.raises(BudgetError, match="δ"):
        reserve(ledger, cost("1", Unit.RECORD, "0.00001"))


def test_the_same_data_finds_its_uncapped_account_which_totals_each_unit(tmp_path):
    ledger = Ledger()
    amounts = [cost("1"), cost("2"), cost("4", Unit.RECORD)]
    [name] = {reserve(ledger, amount, account=None).account for amount in amounts}
    assert ledger.account(name).totals() == [cost("3"), cost("4", Unit.RECORD)]
    assert ledger.account(name).spent() == cost("11")
    assert reserve(ledger, cost("1"), account=None, data=b"other").account != name
    assert reserve(Ledger(str(tmp_path / "elsewhere")), cost("1"), account=None).account != name


def test_a_newer_or_broken_ledger_is_refused(tmp_path):
    path = tmp_path / "ledger"
    Ledger(str(path))
    with sqlite3.connect(path) as db:
        db.execute("UPDATE privray_ledger SET format_version = 99")
    db.close()
    with pytest.raises(PrivRayError, match="upgrade"):
        Ledger(str(path))
    path.write_text("not a database" * 20)
    with pytest.raises(PrivRayError, match="cannot be used"):
        Ledger(str(path))
    with pytest.raises(PrivRayError) as raised:
        Ledger(f"postgresql://me:hunter2@/db?host={tmp_path}")
    assert "hunter2" not in str(raised.value)


def test_racing_clients_lease_each_paid_step_once(location):
    ledger = Ledger(location)
    request = {"account": None, "text_digest": b"d", "idempotency_key": "k", "mechanism": "m", "output": "o"}
    charge = ledger.reserve(cost("1"), steps=20, **request)
    with pytest.raises(InputError, match="no committed charge"):
        ledger.lease_step(charge.id, 99)
    ledger.commit(charge.id)
    assert [ledger.lease_step(charge.id, 2) for _ in range(3)] == [1, 2, None]
    ledger.reserve(cost("1"), steps=50, **request)
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda _: Ledger(ledger.location).lease_step(charge.id, 99), range(30)))
    assert sorted(filter(None, leases)) == list(range(3, 21))
