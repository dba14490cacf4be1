"""The ledger's database, a SQLite file or PostgreSQL: its connections and transactions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from privray.ledger import migrations, tables
from privray.runtime.console import say
from privray.runtime.errors import InputError, PrivRayError, first_line

_SILENT_SECONDS, _PATIENCE_SECONDS = 2, 60
_LOCKED = "Another process has locked the ledger."


class Database:
    """A `pooled` one keeps its connections open, as a service should. A job's calls are hours apart."""

    def __init__(self, location: str, *, create: bool, pooled: bool) -> None:
        pool = {"pool_pre_ping": True, "pool_timeout": 60} if pooled else {"poolclass": sql.NullPool}
        self._engine = _engine(location, create, pool)
        # Threads queue here in turn. SQLite's own waiting is a sleep and a retry, which starves some.
        self._writer = threading.Lock()
        with self._explained():
            with self._engine.connect() as db:
                _take_lock(db, write=False)
            _require_known(migrations.bring_up_to_date(self._engine, create))

    @property
    def location(self) -> str:
        url = self._engine.url
        return str(url.database) if url.drivername == "sqlite" else url.render_as_string(hide_password=False)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sql.Connection]:
        with self._writer if write else nullcontext(), self._explained(), self._engine.begin() as db:
            _take_lock(db, write=write)
            if write:
                # A later release may have upgraded the ledger since this process opened it.
                _require_known(_take_turn(db))
            yield db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SQLAlchemyError as error:
            place = self._engine.url.render_as_string(hide_password=True)
            cause = first_line(getattr(error, "orig", None) or error)
            raise PrivRayError(f"the ledger at {place} cannot be used: {cause}") from None


def _take_lock(db: sql.Connection, *, write: bool) -> None:
    """Wait for SQLite's lock a moment at a time, since its own waiting is silent and ignores Ctrl-C."""
    if db.dialect.name != "sqlite":
        return
    db.exec_driver_sql("PRAGMA busy_timeout = 1000")
    try:
        for seconds in range(1, _PATIENCE_SECONDS + 1):
            try:
                db.exec_driver_sql("BEGIN IMMEDIATE" if write else "PRAGMA schema_version").close()
                return
            except OperationalError as error:
                if "locked" not in str(error.orig) or seconds == _PATIENCE_SECONDS:
                    raise
                if seconds == _SILENT_SECONDS:
                    say(f"{_LOCKED} Waiting for up to {_PATIENCE_SECONDS} s.")
    finally:
        if not db.invalidated:
            db.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * _PATIENCE_SECONDS}")


def _take_turn(db: sql.Connection) -> int:
    """PostgreSQL makes a writer wait here, in silence, for as long as another holds the ledger."""
    if db.dialect.name == "sqlite":
        # `_take_lock` has waited already, so no thread need watch the time.
        return migrations.take_turn(db)
    notice = threading.Timer(_SILENT_SECONDS, say, [f"{_LOCKED} Waiting for it."])
    notice.start()
    try:
        return migrations.take_turn(db)
    finally:
        notice.cancel()


def _require_known(version: int) -> None:
    if version > tables.FORMAT_VERSION:
        raise PrivRayError(f"the ledger has format version {version}; upgrade PrivRay")


def _engine(location: str, create: bool, pool: dict[str, Any]) -> sql.Engine:
    scheme, is_url, rest = location.partition("://")
    if is_url and scheme.startswith("postgres"):
        try:
            return sql.create_engine(f"postgresql+psycopg://{rest}", connect_args={"connect_timeout": 10}, **pool)
        except ModuleNotFoundError:
            raise InputError("a PostgreSQL ledger needs PrivRay's `postgres` extra") from None
    if is_url and scheme != "sqlite":
        raise InputError(f"--ledger takes a SQLite path, or a postgresql:// or http(s):// URL, not {scheme}://")
    path = Path(rest.removeprefix("/") if is_url else location).expanduser().resolve()
    if not path.exists():
        if not create:
            raise InputError(f"there is no ledger at {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    return sql.create_engine(sql.URL.create("sqlite", database=str(path)), **pool)
