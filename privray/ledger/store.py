"""The ledger in a database: a SQLite file or PostgreSQL, through the same code."""

import hmac
import os
import secrets
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import IntegrityError, SQLAlchemyError
from sqlalchemy.schema import CreateTable

from privray.ledger import tables
from privray.ledger.accounts import Account, Charge, State
from privray.privacy.guarantee import Guarantee, Unit
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.runtime.home import home


class Ledger:
    """Reserve, check all that can fail, commit for good, and only then draw noise."""

    def __init__(self, location: str | None = None, *, create: bool = True) -> None:
        self._engine = _engine(location or os.environ.get("PRIVRAY_LEDGER"), create)
        if create:
            self._create_tables()
        with self._transaction() as db:
            row = db.execute(sql.select(tables.ledger)).one()
        if row.format_version > tables.FORMAT_VERSION:
            raise PrivRayError(f"the ledger has format version {row.format_version}; upgrade PrivRay")
        self._fingerprint_key = bytes.fromhex(row.fingerprint_key)

    @property
    def location(self) -> str:
        """Opens this ledger from another process or folder. It may hold a password."""
        url = self._engine.url
        return str(url.database) if url.drivername == "sqlite" else url.render_as_string(hide_password=False)

    def create_account(self, name: str, cap: Guarantee) -> Account:
        with self._transaction(write=True) as db:
            if db.scalar(sql.select(tables.accounts.c.name).filter_by(name=name)):
                raise InputError(f"account {name!r} already exists, and its cap cannot be changed")
            limits = {"unit": cap.unit.value, "cap_epsilon": str(cap.epsilon), "cap_delta": str(cap.delta)}
            db.execute(tables.accounts.insert().values(name=name, created=_now(), **limits))
            return _account(db, name)

    def account(self, name: str) -> Account:
        with self._transaction() as db:
            return _account(db, name)

    def accounts(self) -> list[Account]:
        with self._transaction() as db:
            names = db.scalars(sql.select(tables.accounts.c.name).order_by("name")).all()
            return [_account(db, name) for name in names]

    def charge(self, charge_id: str) -> Charge | None:
        with self._transaction() as db:
            return next(iter(_charges(db, id=charge_id)), None)

    def charges_on(self, text_digest: bytes) -> list[Charge]:
        """Committed charges on this very data, on whichever account."""
        with self._transaction() as db:
            return _charges(db, fingerprint=self._fingerprint(text_digest), state=State.COMMITTED.value)

    def reserve(
        self,
        cost: Guarantee,
        *,
        account: str | None,
        text_digest: bytes,
        idempotency_key: str,
        mechanism: str,
        output: str,
        steps: int | None = None,
    ) -> Charge:
        """Hold `cost` on the named account, or else on the uncapped one that this data finds or opens.

        `steps` is how many the charge pays for, if they are to be leased.
        """
        fingerprint = self._fingerprint(text_digest)
        with self._transaction(write=True) as db:
            name = account or _account_of_data(db, fingerprint)
            request = {
                "account": name,
                "unit": cost.unit.value,
                "epsilon": str(cost.epsilon.normalize()),
                "delta": str(cost.delta.normalize()),
                "mechanism": mechanism,
                "fingerprint": fingerprint,
                "idempotency_key": idempotency_key,
            }
            if _charges(db, idempotency_key=idempotency_key):
                if repeated := _charges(db, **request):
                    return repeated[0]
                raise InputError("this idempotency key belongs to a charge with other parameters")
            _account(db, name).require_room(cost)
            charge_id = str(uuid.uuid4())
            new = {"id": charge_id, "created": _now(), "state": State.RESERVED.value, "output": output}
            db.execute(tables.charges.insert().values(**request, **new))
            if steps is not None:
                db.execute(tables.steps.insert().values(charge=charge_id, paid=steps, taken=0))
            return _charges(db, id=charge_id)[0]

    def commit(self, charge_id: str) -> Charge:
        return self._settle(charge_id, State.COMMITTED)

    def cancel(self, charge_id: str) -> Charge:
        return self._settle(charge_id, State.CANCELLED)

    def lease_step(self, charge_id: str, up_to: int) -> int | None:
        """Spend a committed charge's next step and give its number, unless that passes `up_to` or what was paid."""
        with self._transaction(write=True) as db:
            row = db.execute(sql.select(tables.steps).filter_by(charge=charge_id)).first()
            if row is None or not _charges(db, id=charge_id, state=State.COMMITTED.value):
                raise InputError(f"the ledger has no committed charge {charge_id} that pays for steps")
            if row.taken >= min(up_to, row.paid):
                return None
            db.execute(tables.steps.update().filter_by(charge=charge_id).values(taken=row.taken + 1))
            return row.taken + 1

    def steps_paid(self, charge_id: str) -> int | None:
        with self._transaction() as db:
            return db.scalar(sql.select(tables.steps.c.paid).filter_by(charge=charge_id))

    def _settle(self, charge_id: str, state: State) -> Charge:
        with self._transaction(write=True) as db:
            reserved = tables.charges.update().filter_by(id=charge_id, state=State.RESERVED.value)
            db.execute(reserved.values(state=state.value))
            found = _charges(db, id=charge_id)
        if not found:
            raise InputError(f"the ledger has no charge {charge_id}")
        if found[0].state != state:
            raise InputError(f"charge {charge_id} is already {found[0].state}, which is final")
        return found[0]

    def _fingerprint(self, text_digest: bytes) -> str:
        return hmac.digest(self._fingerprint_key, text_digest, "sha256").hex()

    def _create_tables(self) -> None:
        # Of two processes that open a new ledger at once, one loses here, and finds the work done.
        with suppress(IntegrityError), self._transaction(lost_race=IntegrityError) as db:
            for table in tables.metadata.sorted_tables:
                db.execute(CreateTable(table, if_not_exists=True))
            if db.scalar(sql.select(tables.ledger.c.id)) is None:
                first = {"format_version": tables.FORMAT_VERSION, "fingerprint_key": secrets.token_hex(32)}
                db.execute(tables.ledger.insert().values(id=1, writes=0, **first))

    @contextmanager
    def _transaction(self, *, write: bool = False, lost_race: Any = ()) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as db:
                if write:
                    db.execute(tables.ledger.update().values(writes=tables.ledger.c.writes + 1))
                yield db
        except lost_race:
            raise
        except SQLAlchemyError as error:
            place = self._engine.url.render_as_string(hide_password=True)
            cause = first_line(getattr(error, "orig", None) or error)
            raise PrivRayError(f"the ledger at {place} cannot be used: {cause}") from None


def _engine(location: str | None, create: bool) -> sql.Engine:
    location = location or str(home() / "ledger.sqlite")
    scheme, is_url, rest = location.partition("://")
    if is_url and scheme.startswith("postgres"):
        try:
            return sql.create_engine(
                f"postgresql+psycopg://{rest}", poolclass=sql.NullPool, connect_args={"connect_timeout": 10}
            )
        except ModuleNotFoundError:
            raise InputError("a PostgreSQL ledger needs PrivRay's `postgres` extra") from None
    if is_url and scheme != "sqlite":
        raise InputError(f"--ledger takes a SQLite path or a postgresql:// URL, not {scheme}://")
    path = Path(rest.removeprefix("/") if is_url else location).expanduser().resolve()
    if not path.exists():
        if not create:
            raise InputError(f"there is no ledger at {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    url = sql.URL.create("sqlite", database=str(path))
    return sql.create_engine(url, poolclass=sql.NullPool, connect_args={"timeout": 60})


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _account(db: sql.Connection, name: str) -> Account:
    row = db.execute(sql.select(tables.accounts).filter_by(name=name)).first()
    if row is None:
        raise InputError(f"there is no account {name!r}; `privray budget create` opens one")
    cap = Guarantee(Unit(row.unit), Decimal(row.cap_epsilon), Decimal(row.cap_delta)) if row.unit else None
    live = [charge for charge in _charges(db, account=name) if charge.state != State.CANCELLED]
    return Account(name, cap, live)


def _account_of_data(db: sql.Connection, fingerprint: str) -> str:
    name = db.scalar(sql.select(tables.accounts.c.name).filter_by(fingerprint=fingerprint))
    if name is None:
        name = f"data-{secrets.token_hex(6)}"
        db.execute(tables.accounts.insert().values(name=name, created=_now(), fingerprint=fingerprint))
    return name


def _charges(db: sql.Connection, **where: str) -> list[Charge]:
    return [
        Charge(
            id=row.id,
            account=row.account,
            created=row.created,
            state=State(row.state),
            cost=Guarantee(Unit(row.unit), Decimal(row.epsilon), Decimal(row.delta)),
            mechanism=row.mechanism,
            output=row.output,
        )
        for row in db.execute(sql.select(tables.charges).filter_by(**where).order_by("number"))
    ]
