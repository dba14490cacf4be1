"""Ledgers of each earlier version upgrade whole, and `stored/3` opens. Never regenerate that folder; add one."""

import shutil
from collections import Counter
from fractions import Fraction

import pytest
import sqlalchemy as sql

import privray
from privray.ledger import tables
from privray.ledger.store import Ledger
from tests.helpers import ROOT, read_jsonl, released
from tests.ledger.test_ledger import cost, reserve


def engine_at(location):
    is_url = "://" in location
    return sql.create_engine(location.replace("ql:", "ql+psycopg:") if is_url else f"sqlite:///{location}")


def rows_of(engine):
    (schema := sql.MetaData()).reflect(engine)
    with engine.connect() as db:
        rows = {t.name: db.execute(t.select().order_by(*t.primary_key)).mappings().all() for t in schema.sorted_tables}
    return schema, rows


@pytest.mark.parametrize("stored", ["1/home", "1-editions/home", "2", "2-interrupted/home"])
def test_an_old_ledger_keeps_every_row_and_gains_the_totals_of_its_charges(location, tmp_path, stored):
    old = shutil.copy(ROOT / "tests/stored" / stored / "ledger.sqlite", tmp_path / "old")
    (schema, rows), engine = rows_of(engine_at(str(old))), engine_at(location)
    schema.create_all(engine)
    with engine.begin() as db:
        for table in (table for table in schema.sorted_tables if rows[table.name]):
            db.execute(table.insert(), [{k: v for k, v in row.items() if k != "number"} for row in rows[table.name]])
    ledger, (upgraded, now) = Ledger(location), rows_of(engine)
    for name in set(rows) - {"privray_ledger"}:
        assert [{column: row[column] for column in schema.tables[name].c.keys()} for row in now[name]] == rows[name]  # noqa: SIM118
    assert now["privray_ledger"][0]["fingerprint_key"] == rows["privray_ledger"][0]["fingerprint_key"]
    for name, table in tables.metadata.tables.items():
        assert set(upgraded.tables[name].c.keys()) == set(table.c.keys())
        assert {index.name for index in table.indexes} <= {index.name for index in upgraded.tables[name].indexes}
    assert len(ledger.balances()) == len(rows["privray_accounts"])
    for balance in ledger.balances():
        own = [row for row in rows["privray_charges"] if row["account"] == balance.name and row["state"] != "cancelled"]
        sums = Counter()
        for row in (row for row in own if not row.get("extends")):
            sums[row["unit"]] += Fraction(row["epsilon"])
        assert {total.unit: total.epsilon for total in balance.totals()} == sums
        assert (balance.terms.composition, balance.tally.reserved + balance.tally.committed) == ("sum", len(own))
    paid = {(row["fingerprint"], row["account"]) for row in rows["privray_charges"] if row["state"] == "committed"}
    assert {(row["fingerprint"], row["account"]) for row in now["privray_uses"]} == paid
    free = {row["id"] for row in rows["privray_charges"] if row.get("extends")}
    assert {event["epsilon"] for event in ledger.history() if event["charge"] in free} == ({"0"} if free else set())
    ledger.create_account("new", cost("4", delta="0.00001"), "renyi")
    assert ledger.commit(reserve(ledger, cost("1"), "new").id).divergence == 1


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored/3", tmp_path / "stored")
    monkeypatch.setenv("PRIVRAY_HOME", str(folder / "home"))
    return folder


def test_a_renyi_account_of_version_3_keeps_its_order_its_sum_and_its_charges_noise(stored):
    shown = privray.budget.show("records")
    assert (shown["purpose"], shown["renyi"]["order"], shown["runs_left"]) == ("Tuning an assistant", 6, 11)
    assert shown["charges"][0]["events"] == [{"noise_multiplier": 2.42, "sampling_rate": 0.1, "steps": 30}]


@pytest.mark.parametrize("edition", ["first", "third"])
def test_an_index_of_version_2_knows_its_rows_and_who_was_forgotten(stored, edition):
    rows = [*read_jsonl(stored / "export.jsonl"), {"prompt": "new", "chosen": "x", "rejected": "y", "id": 0, "who": 1}]
    assert privray.release(rows, extend=stored / edition, out=stored / "next")["parameters"]["new_pairs"] == 0
    assert released(stored / "next") == released(stored / "third") and len(released(stored / "next")) == 10
    assert "still holds" in privray.verify(stored / "second")["warnings"][0] and privray.verify(stored / "next")["ok"]


def test_a_ledger_of_version_3_knows_a_part_of_its_data_by_the_sample(stored):
    with pytest.raises(privray.BudgetError, match="known to the ledger"):
        privray.release(read_jsonl(stored / "export.jsonl")[4:7], epsilon=1, fresh_coins=True, out=stored / "again")
