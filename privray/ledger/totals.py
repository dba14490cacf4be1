"""What the ledger keeps up to date so that no run reads all the charges: each account's tally, and each data's uses.

Both follow from the charges, and change in the same transaction as those.
"""

import json
from decimal import Decimal
from typing import Any

import sqlalchemy as sql

from privray.ledger import tables
from privray.ledger.accounts import MissingError, State
from privray.ledger.balances import Balance, Tally, Terms, guarantee_of
from privray.privacy.guarantee import Guarantee

_charges, _USE = tables.charges, ("fingerprint", "account", "mechanism")


def balances(db: sql.Connection, *conditions: Any) -> list[Balance]:
    query = sql.select(tables.accounts, tables.totals.c.tally).join(tables.totals).where(*conditions)
    rows = db.execute(query.order_by(tables.accounts.c.name))
    return [Balance(row.name, _terms(row), Tally.from_json(json.loads(row.tally))) for row in rows]


def balance(db: sql.Connection, name: str) -> Balance:
    if not (found := balances(db, tables.accounts.c.name == name)):
        raise MissingError(f"there is no account {name!r}; `privray budget create` opens one")
    return found[0]


def keep(db: sql.Connection, name: str, tally: Tally) -> None:
    stored = json.dumps(tally.as_json())
    if not db.execute(tables.totals.update().filter_by(account=name).values(tally=stored)).rowcount:
        db.execute(tables.totals.insert().values(account=name, tally=stored))


def recount(db: sql.Connection, name: str) -> None:
    """Work the totals out from the charges. The database counts those, and they are added here as decimals."""
    tally = Tally(Guarantee(_terms(db.execute(sql.select(tables.accounts).filter_by(name=name)).one()).unit))
    kind = [_charges.c[column] for column in ("state", "extends", "divergence", "unit", "epsilon", "delta")]
    standing = sql.select(*kind, sql.func.count()).filter_by(account=name).where(kind[0] != State.CANCELLED.value)
    for state, extends, divergence, *amount, count in db.execute(standing.group_by(*kind)):
        tally = tally.counting(**{state: count})
        if extends is None:
            tally = tally.plus(guarantee_of(*amount), divergence and Decimal(divergence), count)
    keep(db, name, tally)


def note_use(db: sql.Connection, number: int) -> None:
    """Note the charge that is being committed as its data's latest use."""
    use = db.execute(sql.select(*_charges.c[_USE]).filter_by(number=number)).mappings().one()
    latest = db.scalar(sql.select(tables.uses.c.charge).filter_by(**use))
    if latest is None:
        db.execute(tables.uses.insert().values(**use, charge=number))
    elif latest < number:
        db.execute(tables.uses.update().filter_by(**use).values(charge=number))


def rebuild(db: sql.Connection) -> None:
    for name in db.scalars(sql.select(tables.accounts.c.name)).all():
        recount(db, name)
    latest = sql.select(*_charges.c[_USE], sql.func.max(_charges.c.number)).filter_by(state=State.COMMITTED.value)
    db.execute(tables.uses.delete())
    db.execute(tables.uses.insert().from_select([*_USE, "charge"], latest.group_by(*_charges.c[_USE])))


def _terms(row: sql.Row[Any]) -> Terms:
    cap = guarantee_of(row.unit, row.cap_epsilon, row.cap_delta) if row.unit else None
    return Terms(cap, row.renyi_order, row.purpose)
