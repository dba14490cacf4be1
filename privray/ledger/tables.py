"""The ledger's schema: a stored format, so a change to a table needs a new version and a migration."""

from sqlalchemy import Column, ForeignKey, Index, Integer, LargeBinary, MetaData, String, Table

FORMAT_VERSION = 4
metadata = MetaData()

# One row. Every write updates it first, which puts writers in single file on SQLite and PostgreSQL alike.
ledger = Table(
    "privray_ledger",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("format_version", Integer, nullable=False),
    Column("fingerprint_key", String, nullable=False),
    Column("writes", Integer, nullable=False),
    Column("signing_key", String),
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
    # Null on an account of plain sums.
    Column("renyi_order", Integer),
    Column("purpose", String),
)

# A `balances.Tally` as JSON. It changes in the transaction that changes a charge.
totals = Table(
    "privray_totals",
    metadata,
    Column("account", String, ForeignKey(accounts.c.name), primary_key=True),
    Column("tally", String, nullable=False),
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
    Column("extends", String),
    # A JSON list of [noise multiplier, sampling rate, steps], and what a Rényi account counted for the charge.
    Column("events", String),
    Column("divergence", String),
    Index("privray_charges_by_parent", "extends"),
    Index("privray_charges_by_account", "account", "state", "extends", "unit", "epsilon", "delta"),
    Index("privray_charges_by_data", "fingerprint"),
    Index("privray_charges_by_mechanism", "mechanism"),
    Index("privray_charges_by_state", "state", "fingerprint"),
)

# The latest committed charge of each account and mechanism on the data that has this fingerprint.
uses = Table(
    "privray_uses",
    metadata,
    *(Column(name, String, primary_key=True) for name in ("fingerprint", "account", "mechanism")),
    Column("charge", Integer, ForeignKey(charges.c.number), nullable=False),
)

# A data set's name is its fingerprint or, for the rows that a release's later editions read, its charge's id.
datasets = Table(
    "privray_datasets",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("name", String, nullable=False, unique=True),
)

# The keyed hashes whose first 16 bits are `number`, each with the number of a data set that has it.
buckets = Table(
    "privray_buckets",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("entries", LargeBinary, nullable=False),
)

# Two data sets that share `rows` or `people`, in both orders.
links = Table(
    "privray_links",
    metadata,
    *(Column(name, String, primary_key=True) for name in ("name", "shares", "other")),
)

# For data whose rows were not listed: keyed hashes of some, and how many distinct rows it has.
samples = Table(
    "privray_samples",
    metadata,
    Column("fingerprint", String, primary_key=True),
    Column("hash", String, primary_key=True, index=True),
    Column("size", Integer, nullable=False),
)

# For a charge that pays for noisy steps.
steps = Table(
    "privray_steps",
    metadata,
    Column("charge", String, ForeignKey(charges.c.id), primary_key=True),
    Column("paid", Integer, nullable=False),
    Column("taken", Integer, nullable=False),
)

# Leases have no time and stay out of the history: under DP-SGD, how long a step took is a secret.
leases = Table(
    "privray_leases",
    metadata,
    Column("charge", String, ForeignKey(charges.c.id), primary_key=True),
    Column("idempotency_key", String, primary_key=True),
    Column("step", Integer, nullable=False),
)

# The database itself refuses to change or delete a row here.
history = Table(
    "privray_history",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("time", String, nullable=False),
    Column("event", String, nullable=False),
    Column("actor", String, nullable=False),
    *(Column(name, String) for name in ("account", "charge", "unit", "epsilon", "delta", "detail")),
    Index("privray_history_by_account", "account"),
)

# `accounts` is a JSON list.
tokens = Table(
    "privray_tokens",
    metadata,
    Column("name", String, primary_key=True),
    Column("digest", String, nullable=False, unique=True),
    Column("role", String, nullable=False),
    Column("accounts", String, nullable=False),
    Column("created", String, nullable=False),
    Column("revoked", String),
)

# Where the federated models that it signed were written. Their charges are in other ledgers.
federated = Table(
    "privray_federated",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("output", String, nullable=False),
)

# What the ledger has signed, without the files' digests or the signature: guesses could be tested against either.
receipts = Table(
    "privray_receipts",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("charge", String, ForeignKey(charges.c.id), nullable=False, index=True),
    Column("output", String, nullable=False),
    Column("receipt", String, nullable=False),
)
