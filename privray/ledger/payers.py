"""Which account pays for some data. Rows that a capped account has paid for can be spent on no other."""

import secrets
from collections.abc import Callable

import sqlalchemy as sql

from privray.ledger import charges, datasets, tables, totals
from privray.ledger.accounts import UNSEEN_ACCOUNT, State
from privray.ledger.balances import Terms
from privray.ledger.datasets import PEOPLE, ROWS
from privray.runtime.errors import BudgetError

_charges = tables.charges


def account_for(
    db: sql.Connection, actor: str, fingerprint: str, named: str | None, key: str, sees: Callable[[str], bool]
) -> str:
    """Check the `named` account, or else find the one that knows this data, or open one with no cap."""
    payers = _payers(db, [fingerprint, *datasets.linked(db, [fingerprint], ROWS)])
    if named is None and not payers:
        # An id such as 17 may be another person's elsewhere, so naming an account overrules this.
        payers = _payers(db, datasets.linked(db, [fingerprint], PEOPLE))
    own = db.scalar(sql.select(tables.accounts.c.name).filter_by(fingerprint=fingerprint))
    every = set().union(*payers.values())
    for name in [named] if named else filter(None, [own, *every]):
        # A run that has paid goes on where it did.
        if charges.with_key(db, name, key):
            return name

    capped = {name for name in every if totals.balance(db, name).cap}
    if named:
        for accounts in payers.values():
            # Version 3 let two capped accounts pay for one data set. Each of those may go on to its cap.
            if (others := accounts & capped) and named not in others:
                other = min(others)
                raise BudgetError(
                    f"account {repr(other) if sees(other) else UNSEEN_ACCOUNT} has paid for rows of this data, and its "
                    f"cap covers them, so account {named!r} cannot; charge that account, or leave those rows out"
                )
        return named

    choices = capped or payers.get(fingerprint) or every
    if len(choices) > 1:
        listed = " and ".join(map(repr, sorted(choices)))
        raise BudgetError(f"the accounts {listed} have paid for this data; choose one with --account")
    if name := min(choices, default=own):
        return name
    charges.open_account(db, actor, name := f"data-{secrets.token_hex(6)}", Terms(), fingerprint)
    return name


def datasets_of(db: sql.Connection, charge_id: str) -> list[str]:
    """Name the data that a charge and its extensions have read."""
    query = sql.select(_charges.c.fingerprint).where((_charges.c.id == charge_id) | (_charges.c.extends == charge_id))
    return [charge_id, *db.scalars(query)]


def _payers(db: sql.Connection, names: list[str]) -> dict[str, set[str]]:
    """Give the accounts of each data set that has any. A reservation counts, or two runs could race past a cap."""
    reserved = sql.select(_charges.c.fingerprint, _charges.c.account).filter_by(state=State.RESERVED.value)
    query = sql.union(
        sql.select(tables.uses.c.fingerprint, tables.uses.c.account).where(tables.uses.c.fingerprint.in_(names)),
        sql.select(_charges.c.id, _charges.c.account).where(_charges.c.id.in_(names)),
        reserved.where(_charges.c.fingerprint.in_(names)),
    )
    payers: dict[str, set[str]] = {}
    for name, account in db.execute(query):
        payers.setdefault(name, set()).add(account)
    return payers
