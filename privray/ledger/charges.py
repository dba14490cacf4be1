"""The ledger's reads and writes of accounts and charges, each inside its caller's transaction."""

import json
import uuid
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sqlalchemy as sql

from privray.ledger import erasures, history, tables, totals
from privray.ledger.accounts import Account, Charge, ConflictError, MissingError, State
from privray.ledger.balances import Spending, Terms, guarantee_of
from privray.privacy.accounting import Gaussian, shortfall
from privray.privacy.guarantee import Guarantee, Unit
from privray.runtime.errors import InputError

_charges = tables.charges
_VOTES = (Unit.VOTE, Unit.ANNOTATOR_VOTES)


def open_account(db: sql.Connection, actor: str, name: str, terms: Terms, fingerprint: str | None = None) -> None:
    if db.scalar(sql.select(tables.accounts.c.name).filter_by(name=name)):
        raise ConflictError(f"account {name!r} already exists, and its cap cannot be changed")
    cap = terms.cap
    limits = {"unit": cap.unit.value, "cap_epsilon": str(cap.epsilon), "cap_delta": str(cap.delta)} if cap else {}
    about = {"renyi_order": terms.order, "purpose": terms.purpose, "fingerprint": fingerprint}
    db.execute(tables.accounts.insert().values(name=name, created=history.now(), **limits, **about))
    totals.recount(db, name)
    detail = "; ".join(filter(None, [f"Rényi filter at order {terms.order}" if terms.order else "", terms.purpose]))
    history.record(db, "opened", actor, account=name, detail=detail or None, **(_amount(cap) if cap else {}))


def account(db: sql.Connection, name: str) -> Account:
    return Account(**vars(totals.balance(db, name)), charges=standing(db, account=name))


def standing(db: sql.Connection, **where: Any) -> list[Charge]:
    return [charge for charge in find(db, **where) if charge.state != State.CANCELLED]


def on_data(db: sql.Connection, names: list[str]) -> list[Charge]:
    """Find the committed charges on the data sets of these names."""
    return [charge for charge in find(db, _is_on(names)) if charge.state == State.COMMITTED]


def paying_for(db: sql.Connection, names: list[str], on_account: list[str], account: str) -> list[Charge]:
    """Find what `on_data` does, with each extension's parent in its place. Data `on_account` counts only there."""
    # The account and the state are compared as expressions, or SQLite would search by their far wider indexes.
    is_ours = _is_on(names) | (_is_on(on_account) & (_charges.c.account.concat("") == account))
    reading = (
        _charges.select()
        .where(_is_on(names + on_account), is_ours, _charges.c.state.concat("") == State.COMMITTED.value)
        .subquery()
    )
    return find(db, _charges.c.id.in_(sql.select(sql.func.coalesce(reading.c.extends, reading.c.id))))


def _is_on(names: list[str]) -> sql.ColumnElement[bool]:
    return _charges.c.fingerprint.in_(names) | _charges.c.id.in_(names)


def latest_on_data(db: sql.Connection, names: list[str]) -> list[Charge]:
    latest = sql.select(tables.uses.c.charge).where(tables.uses.c.fingerprint.in_(names))
    roots = sql.select(_charges.c.number).where(_charges.c.id.in_(names))
    return find(db, _charges.c.number.in_(latest.union(roots)))


def find(db: sql.Connection, *conditions: Any, **where: Any) -> list[Charge]:
    return [
        Charge(
            id=row.id,
            account=row.account,
            created=row.created,
            state=State(row.state),
            cost=guarantee_of(row.unit, row.epsilon, row.delta),
            mechanism=row.mechanism,
            output=row.output,
            extends=row.extends,
            events=tuple(Gaussian(*event) for event in json.loads(row.events)) if row.events else (),
            divergence=row.divergence and Decimal(row.divergence),
            number=row.number,
        )
        for row in db.execute(sql.select(_charges).where(*conditions).filter_by(**where).order_by("number"))
    ]


def one(db: sql.Connection, charge_id: str) -> Charge:
    if not (found := find(db, id=charge_id)):
        raise MissingError(f"the ledger has no charge {charge_id}")
    return found[0]


def require_consistent(spending: Spending, steps: int | None) -> None:
    """Check that the noise gives the stated (ε, δ). This can take a second, so it precedes the transaction."""
    cost, events = spending
    if not events:
        return
    # Sampling is accounted for a record that is there or not. A vote is always there.
    if cost.unit in _VOTES and any(event.sampling_rate != 1 for event in events):
        raise InputError(f"under the unit {cost.unit}, a charge's events cannot be sampled")
    if steps and steps > (noised := sum(event.steps for event in events)):
        raise InputError(f"the charge pays for {steps:,} steps, but its events have only {noised:,}")
    if cause := shortfall(events, float(cost.epsilon), float(cost.delta)):
        raise InputError(f"the charge says {cost}, but {cause}")


def reserve(
    db: sql.Connection, actor: str, asked: Spending, key: str, output: str, steps: int | None, request: dict[str, Any]
) -> Charge:
    """`request` has the account, mechanism, fingerprint and parent that `key` is bound to, beside what is `asked`."""
    name, request = request["account"], request | _amount(asked.cost)
    if row := with_key(db, name, key):
        earlier = one(db, row["id"])
        # A run that an earlier release of PrivRay began was charged without its events.
        if any(row[column] != value for column, value in request.items()) or earlier.events not in ((), asked.events):
            raise ConflictError("this idempotency key belongs to a charge with other parameters")
        return earlier
    new = {"id": str(uuid.uuid4()), "created": history.now(), "state": State.RESERVED.value, "output": output}
    if request["extends"] is None:
        balance = totals.balance(db, name).after(asked)
        new |= {"events": json.dumps(asked.events)} if asked.events else {}
        new |= {"divergence": str(balance.divergence(asked))} if balance.terms.order else {}
    else:
        _require_extendable(db, one(db, request["extends"]), name, asked, request["mechanism"])
        balance = totals.balance(db, name)
    db.execute(_charges.insert(), {"idempotency_key": json.dumps([name, key]), **request, **new})
    totals.keep(db, name, balance.tally.counting(reserved=1))
    if steps is not None:
        db.execute(tables.steps.insert().values(charge=new["id"], paid=steps, taken=0))
    return _recorded(db, actor, one(db, new["id"]))


def with_key(db: sql.Connection, name: str, key: str) -> sql.RowMapping | None:
    # Each account has its own keys. Version 1 stored them bare.
    rows = db.execute(sql.select(_charges).where(_charges.c.idempotency_key.in_([json.dumps([name, key]), key])))
    return next((row for row in rows.mappings() if row["account"] == name), None)


def settle(db: sql.Connection, actor: str, charge_id: str, state: State) -> Charge:
    charge = one(db, charge_id)
    if charge.state == state:
        return charge
    if charge.state != State.RESERVED:
        raise ConflictError(f"charge {charge_id} is already {charge.state}, which is final")
    db.execute(_charges.update().filter_by(id=charge_id).values(state=state.value))
    if state == State.COMMITTED:
        totals.keep(db, charge.account, totals.balance(db, charge.account).tally.counting(reserved=-1, committed=1))
        totals.note_use(db, charge.number)
    else:
        # Sums round up, so a subtraction might not undo one.
        totals.recount(db, charge.account)
    return _recorded(db, actor, replace(charge, state=state))


def lease_step(db: sql.Connection, charge_id: str, up_to: int, key: str) -> int | None:
    row = db.execute(sql.select(tables.steps).filter_by(charge=charge_id)).first()
    if row is None or one(db, charge_id).state != State.COMMITTED:
        raise ConflictError(f"the ledger has no committed charge {charge_id} that pays for steps")
    if repeated := db.scalar(sql.select(tables.leases.c.step).filter_by(charge=charge_id, idempotency_key=key)):
        return repeated
    if row.taken >= min(up_to, row.paid):
        return None
    db.execute(tables.steps.update().filter_by(charge=charge_id).values(taken=row.taken + 1))
    db.execute(tables.leases.insert().values(charge=charge_id, idempotency_key=key, step=row.taken + 1))
    return row.taken + 1


def _require_extendable(db: sql.Connection, parent: Charge, name: str, spending: Spending, mechanism: str) -> None:
    cost = spending.cost
    if parent.account != name:
        raise MissingError(f"account {name!r} has no charge {parent.id}")
    # An erasure draws no noise, so any charge may have one.
    is_erasure = mechanism == erasures.MECHANISM
    # A reservation could still be cancelled, and would leave its extension unpaid.
    if parent.state != State.COMMITTED or parent.cost != cost or not (cost.unit in _VOTES or is_erasure):
        raise ConflictError("an extension needs a committed charge for votes, with the same unit, ε and δ as its own")
    # A noisy sum depends on every vote, so a later edition of it draws new noise, from a step that was paid for.
    steps = db.execute(sql.select(tables.steps).filter_by(charge=parent.id)).first()
    has_a_step_left = steps is not None and steps.taken < steps.paid
    if spending.events or (parent.events and not (is_erasure or has_a_step_left)):
        raise ConflictError("a noisy sum depends on every vote, so its charge cannot be extended past its editions")


def _recorded(db: sql.Connection, actor: str, charge: Charge) -> Charge:
    detail = charge.mechanism + (f", extending {charge.extends}" if charge.extends else "")
    detail += f", Rényi divergence {charge.divergence}" if charge.divergence else ""
    added = Guarantee(charge.cost.unit) if charge.extends else charge.cost
    about = {"account": charge.account, "charge": charge.id, "detail": detail, **_amount(added)}
    history.record(db, charge.state.value, actor, **about)
    return charge


def _amount(cost: Guarantee) -> dict[str, str]:
    return {"unit": cost.unit.value, "epsilon": str(cost.epsilon.normalize()), "delta": str(cost.delta.normalize())}
