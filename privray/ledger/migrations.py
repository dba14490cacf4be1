"""Make a new ledger, or upgrade an old one. Each is one transaction, so a crash leaves nothing half done."""

import secrets

import sqlalchemy as sql

from privray.ledger import history, tables, totals
from privray.ledger.datasets import ROWS
from privray.runtime.errors import PrivRayError


def take_turn(db: sql.Connection) -> int:
    """Wait for other writers, and give the format version."""
    db.execute(tables.ledger.update().values(writes=tables.ledger.c.writes + 1))
    return _version(db)


def bring_up_to_date(engine: sql.Engine, create: bool) -> int:
    with engine.connect() as db:
        if (_exists(db) or not create) and (version := _version(db)) >= tables.FORMAT_VERSION:
            return version
    with engine.begin() as db:
        # A new ledger has no row to queue on yet. The number is arbitrary.
        is_sqlite = db.dialect.name == "sqlite"
        db.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else "SELECT pg_advisory_xact_lock(7077697672)")
        if not _exists(db):
            _create(db)
        version = take_turn(db)
        for upgrade in _UPGRADES[version - 1 :]:
            upgrade(db)
            version += 1
        db.execute(tables.ledger.update().values(format_version=version))
        return version


def _exists(db: sql.Connection) -> bool:
    return sql.inspect(db).has_table(tables.ledger.name) and db.scalar(sql.select(tables.ledger.c.id)) is not None


def _version(db: sql.Connection) -> int:
    return db.execute(sql.select(tables.ledger.c.format_version)).scalar_one()


def _create(db: sql.Connection) -> None:
    # Version 1 made its tables before its row, so a crash may have left them, empty.
    if sql.inspect(db).has_table(tables.accounts.name) and db.scalar(sql.select(tables.accounts.c.name).limit(1)):
        raise PrivRayError("the ledger has accounts, but has lost its keys; restore it from a backup")
    tables.metadata.drop_all(db)
    tables.metadata.create_all(db)
    keys = {"fingerprint_key": secrets.token_hex(32), "signing_key": secrets.token_hex(32)}
    db.execute(tables.ledger.insert().values(id=1, writes=0, format_version=tables.FORMAT_VERSION, **keys))
    history.make_append_only(db)


def _to_version_2(db: sql.Connection) -> None:
    """Adds the signing key, extensions, tokens and a history, which starts with what version 1 knew."""
    db.exec_driver_sql("ALTER TABLE privray_ledger ADD COLUMN signing_key VARCHAR")
    db.exec_driver_sql("ALTER TABLE privray_charges ADD COLUMN extends VARCHAR")
    tables.metadata.create_all(db)
    db.execute(tables.ledger.update().values(signing_key=secrets.token_hex(32)))
    for row in db.exec_driver_sql("SELECT * FROM privray_accounts ORDER BY created").all():
        cap = {"unit": row.unit, "epsilon": row.cap_epsilon, "delta": row.cap_delta}
        history.record(db, "opened", "upgrade", time=row.created, account=row.name, **cap)
    for row in db.exec_driver_sql("SELECT * FROM privray_charges ORDER BY number").all():
        about = {"account": row.account, "charge": row.id, "unit": row.unit, "epsilon": row.epsilon, "delta": row.delta}
        for event in dict.fromkeys(["reserved", row.state]):
            history.record(db, event, "upgrade", time=row.created, detail=row.mechanism, **about)
    history.make_append_only(db)


def _to_version_3(db: sql.Connection) -> None:
    """Adds Rényi accounts, running totals and the samples of rows.

    Old accounts keep plain sums. Data that was paid for earlier has no sample, and is known by its fingerprint alone.
    """
    db.exec_driver_sql("ALTER TABLE privray_accounts ADD COLUMN renyi_order INTEGER")
    db.exec_driver_sql("ALTER TABLE privray_accounts ADD COLUMN purpose VARCHAR")
    db.exec_driver_sql("ALTER TABLE privray_charges ADD COLUMN events VARCHAR")
    db.exec_driver_sql("ALTER TABLE privray_charges ADD COLUMN divergence VARCHAR")
    for index in (*tables.charges.indexes, *tables.history.indexes):
        index.create(db, checkfirst=True)
    tables.metadata.create_all(db)
    totals.rebuild(db)


def _to_version_4(db: sql.Connection) -> None:
    """Add the lists of rows, people and federated models. Data that was paid for earlier is known by its sample."""
    for index in tables.charges.indexes:
        index.create(db, checkfirst=True)
    tables.metadata.create_all(db)
    one, other = tables.samples.alias(), tables.samples.alias()
    sharing = sql.select(one.c.fingerprint, sql.literal(ROWS), other.c.fingerprint).distinct()
    sharing = sharing.where(one.c.hash == other.c.hash, one.c.fingerprint != other.c.fingerprint)
    db.execute(tables.links.insert().from_select(["name", "shares", "other"], sharing))
    # Until now, only the history's sentence said where a federated model was written.
    for event in history.read(db, account=None, event="signed"):
        db.execute(tables.federated.insert().values(output=event["detail"].partition(", in ")[2]))


_UPGRADES = [_to_version_2, _to_version_3, _to_version_4]
