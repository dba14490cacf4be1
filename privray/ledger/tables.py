"""The ledger's schema: a stored format, so a change to a table needs a new version and a migration."""

from sqlalchemy import Column, ForeignKey, Integer, MetaData, String, Table

FORMAT_VERSION = 1
metadata = MetaData()

# One row. Every write updates it first, which puts writers in single file on SQLite and PostgreSQL alike.
ledger = Table(
    "privray_ledger",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("format_version", Integer, nullable=False),
    Column("fingerprint_key", String, nullable=False),
    Column("writes", Integer, nullable=False),
)

# Amounts are decimal strings, so that sums cannot drift. An uncapped account has no unit and no cap.
accounts = Table(
    "privray_accounts",
    metadata,
    Column("name", String, primary_key=True),
    Column("created", String, nullable=False),
    Column("unit", String),
    Column("cap_epsilon", String),
    Column("cap_delta", String),
    Column("fingerprint", String, unique=True),
)

charges = Table(
    "privray_charges",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("account", String, ForeignKey(accounts.c.name), nullable=False),
    Column("created", String, nullable=False),
    Column("state", String, nullable=False),
    Column("unit", String, nullable=False),
    Column("epsilon", String, nullable=False),
    Column("delta", String, nullable=False),
    Column("mechanism", String, nullable=False),
    Column("output", String, nullable=False),
    Column("idempotency_key", String, nullable=False, unique=True),
    Column("fingerprint", String, nullable=False),
)

# For a charge that pays for noisy steps. Older releases never read it, and it is made where it is missing.
steps = Table(
    "privray_steps",
    metadata,
    Column("charge", String, ForeignKey(charges.c.id), primary_key=True),
    Column("paid", Integer, nullable=False),
    Column("taken", Integer, nullable=False),
)
