import csv
import errno
import select
import shutil
import signal
import sqlite3
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sql
from hypothesis import given, settings
from hypothesis import strategies as st

import privray
from privray import BudgetError, InputError, PrivRayError
from privray.ledger.database import Database
from privray.ledger.datasets import Contents
from privray.ledger.store import Ledger
from privray.privacy.guarantee import Guarantee, Unit
from tests.helpers import ROOT, command, files_holding


def cost(epsilon, unit=Unit.VOTE, delta="0"):
    return Guarantee(unit, Decimal(epsilon), Decimal(delta))


def reserve(ledger, amount, account="team", key=None, data=b"data", **more):
    key = key or uuid.uuid4().hex
    return ledger.reserve(
        amount, account=account, text_digest=data, idempotency_key=key, mechanism="m", output="o", **more
    )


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


def test_a_repeated_lease_is_the_same_step(location):
    ledger = Ledger(location)
    charge = ledger.commit(reserve(ledger, cost("1"), account=None, steps=2).id)
    assert [ledger.lease_step(charge.id, 9, key) for key in "aabbca"] == [1, 1, 2, 2, None, 1]


def test_each_account_has_its_own_idempotency_keys():
    ledger = Ledger()
    for name in ("a", "b"):
        ledger.create_account(name, cost("1"))
    assert reserve(ledger, cost("1"), "a", key="k").id != reserve(ledger, cost("1"), "b", key="k", data=b"other").id


def test_an_extension_adds_nothing_and_needs_a_paid_parent_of_its_own_size(location):
    ledger = Ledger(location)
    for name in ("team", "other"):
        ledger.create_account(name, cost("1"))
    parent = reserve(ledger, cost("1"))
    with pytest.raises(InputError, match="committed"):
        reserve(ledger, cost("1"), extends=parent.id)
    ledger.commit(parent.id)
    for amount, account in ((cost("2"), "team"), (cost("1", Unit.ANNOTATOR_VOTES), "team"), (cost("1"), "other")):
        with pytest.raises(InputError):
            reserve(ledger, amount, account, extends=parent.id)
    child = ledger.commit(reserve(ledger, cost("1"), extends=parent.id).id)
    reserve(ledger, cost("1"), extends=child.id)
    assert (ledger.account("team").spent(), len(ledger.account("team").charges)) == (cost("1"), 3)
    with pytest.raises(BudgetError):
        reserve(ledger, cost("0.1"))


@given(st.lists(st.tuples(st.sampled_from(["0.1", "0.25", "0.3", "1"]), st.sampled_from("rcx"), st.integers(0, 9))))
def test_any_sequence_of_calls_leaves_the_total_that_its_history_gives(tmp_path_factory, calls):
    ledger = Ledger(str(tmp_path_factory.mktemp("ledger") / "file"))
    ledger.create_account("team", cost("1.5"))
    for epsilon, ending, key in calls:
        with suppress(BudgetError, InputError):
            charge = reserve(ledger, cost(epsilon), key=str(key))
            {"r": ledger.charge, "c": ledger.commit, "x": ledger.cancel}[ending](charge.id)
    signs = {"reserved": 1, "cancelled": -1}
    replayed = sum(signs.get(event["event"], 0) * Fraction(event["epsilon"]) for event in ledger.history())
    assert ledger.account("team").spent().epsilon == replayed <= Fraction(3, 2)


def test_the_database_refuses_to_rewrite_history(location):
    ledger = Ledger(location)
    ledger.create_account("team", cost("1"))
    charge = reserve(ledger, cost("1"), key="k")
    for _ in range(2):
        ledger.commit(reserve(ledger, cost("1"), key="k").id)
    for statement in ("UPDATE privray_history SET epsilon = '0'", "DELETE FROM privray_history"):
        with pytest.raises(PrivRayError, match="append-only"), ledger._transaction(write=True) as db:
            db.exec_driver_sql(statement)
    seen = [(event["event"], event["charge"]) for event in ledger.history("team")]
    assert seen == [("opened", None), ("reserved", charge.id), ("committed", charge.id)]


def test_an_exported_name_is_no_formula(tmp_path):
    privray.budget.create("=1+1,é", unit="vote", epsilon=1)
    privray.budget.history(out=tmp_path / "history.csv")
    with (tmp_path / "history.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["account"] for row in csv.DictReader(file)] == ["'=1+1,é"]
    with pytest.raises(InputError, match="a new"):
        privray.budget.history(out=tmp_path / "history.csv")


def test_a_token_is_stored_only_as_a_digest(home):
    secret = privray.token.create("officer", role="read")["token"]
    assert Ledger().identify(secret).name == "officer" and Ledger().identify(secret + "0") is None
    assert not files_holding(home, secret.removeprefix("privray-"))
    assert privray.token.revoke("officer")["revoked"] == privray.token.list()["tokens"][0]["revoked"] is not None
    for options, cause in (({"role": "spend"}, "account"), ({"role": "spend", "account": "x"}, "no account")):
        with pytest.raises(InputError, match=cause):
            privray.token.create("job", **options)


def test_racing_processes_upgrade_a_version_1_ledger_once_and_it_knows_its_keys(location, tmp_path):
    old = sql.create_engine(
        f"sqlite:///{shutil.copy(ROOT / 'tests/stored/1-records/home/ledger.sqlite', tmp_path / 'old')}"
    )
    new = sql.create_engine(
        location.replace("postgresql:", "postgresql+psycopg:") if "://" in location else f"sqlite:///{location}"
    )
    schema = sql.MetaData()
    schema.reflect(old)
    schema.create_all(new)
    with old.connect() as source, new.begin() as target:
        for table in schema.sorted_tables:
            rows = [dict(row) for row in source.execute(table.select()).mappings()]
            target.execute(table.insert(), [{k: v for k, v in row.items() if k != "number"} for row in rows])
        before = source.execute(schema.tables["privray_charges"].select()).all()
    with ThreadPoolExecutor(4) as pool:
        [ledger, *others] = pool.map(Ledger, [location] * 4)
    assert {other.public_key() for other in others} == {ledger.public_key()}
    assert [charge.id for charge in ledger.account("team").charges] == [row.id for row in before]
    assert [e["charge"] for e in ledger.history() if e["event"] == "committed"] == [row.id for row in before]
    with pytest.raises(InputError, match="other parameters"):
        reserve(ledger, cost("0.001"), key=before[0].idempotency_key)


def listed(ledger, name, rows, people=()):
    ledger.list_data(Contents(np.array(rows, np.uint64), np.array(people, np.uint64)), text_digest=name)
    return name


def test_one_shared_row_in_ten_thousand_ties_data_to_its_cap(location):
    ledger = Ledger(location)
    for name in ("team", "other"):
        ledger.create_account(name, cost("1"))
    first = ledger.commit(reserve(ledger, cost("1"), data=listed(ledger, b"first", range(10_000))).id)
    for account in (None, "other"):
        with pytest.raises(BudgetError, match="'team'"):
            reserve(ledger, cost("1"), account, data=listed(ledger, b"second", range(9_999, 20_000)))

    apart = ledger.commit(reserve(ledger, cost("1"), "other", data=listed(ledger, b"third", range(10_000, 15_000))).id)
    assert [[one.id for one in ledger.charges_beside(own.id)] for own in (first, apart)] == [[first.id], [apart.id]]


@settings(max_examples=20)
@given(st.lists(st.sets(st.integers(0, 40), max_size=6), min_size=1, max_size=5), st.sets(st.integers(0, 40)))
def test_a_search_finds_just_the_charges_that_share_a_row(tmp_path_factory, datasets, asked):
    ledger = Ledger(str(tmp_path_factory.mktemp("rows") / "ledger.sqlite"))
    ledger.create_account("team", cost("9"))
    paid = [
        ledger.commit(reserve(ledger, cost("1"), data=listed(ledger, bytes([n]), list(rows))).id).id
        for n, rows in enumerate(datasets)
    ]
    found = ledger.charges_on(b"new", contents=Contents(np.array(list(asked), np.uint64)))
    assert {one.id for one in found} == {id for id, rows in zip(paid, datasets, strict=True) if rows & asked}


def test_a_locked_ledger_says_so_and_yields_to_ctrl_c(tmp_path):
    privray.budget.create("a", unit="vote", epsilon=1, ledger=(file := tmp_path / "locked.sqlite"))
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        words = command("budget", "show", "a", "--ledger", file)
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as waiting:
            assert "locked the ledger" in waiting.stderr.readline()
            waiting.send_signal(signal.SIGINT)
            assert "interrupted" in waiting.communicate(timeout=30)[1]


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
def test_a_locked_postgres_ledger_says_so_and_then_goes_on(location):
    privray.budget.create("a", unit="vote", epsilon=1, ledger=location)
    words = command("budget", "create", "b", "--unit", "vote", "--epsilon", 1, "--ledger", location)
    with Database(location, create=False, pooled=False).transaction(write=True):
        waiting = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
        select.select([waiting.stderr], [], [], 60)
        is_waiting = waiting.poll() is None
    assert "locked the ledger" in waiting.communicate(timeout=60)[1] and is_waiting and waiting.returncode == 0


def test_a_history_that_did_not_fit_on_the_disk_can_be_written_again(tmp_path, monkeypatch):
    def half(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    privray.budget.create("a", unit="vote", epsilon=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="is full"):
        patch.setattr(Path, "write_bytes", half)
        privray.budget.history(out=tmp_path / "history.csv")
    assert len(privray.budget.history(out=tmp_path / "history.csv")["events"]) == 1
