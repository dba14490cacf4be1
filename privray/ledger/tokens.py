"""The tokens that open `privray serve`. Only their digests are stored."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sql

from privray.ledger import history, tables
from privray.ledger.accounts import ConflictError, MissingError

Role = Literal["read", "spend", "admin"]


@dataclass(frozen=True)
class Token:
    """`read` sees everything and runs the models. `spend` sees and charges its `accounts`, and no more."""

    name: str
    role: Role
    accounts: list[str]
    created: str | None = None
    revoked: str | None = None

    def sees(self, account: str) -> bool:
        return self.role != "spend" or account in self.accounts

    def may_spend(self, account: str | None) -> bool:
        """Say whether it may charge an account. None is any uncapped one, by which a spender would evade its cap."""
        return self.role == "admin" or (self.role == "spend" and account in self.accounts)


def digest(secret: str) -> str:
    # A slow hash is for passwords. Ours have 256 random bits.
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def create(db: sql.Connection, actor: str, name: str, role: Role, accounts: list[str]) -> tuple[Token, str]:
    if find(db, name=name):
        raise ConflictError(
            f"a token named {name!r} exists or existed; choose another name, since the history identifies tokens by "
            "name"
        )
    secret = f"privray-{secrets.token_hex(32)}"
    row = {"name": name, "role": role, "accounts": json.dumps(accounts), "created": history.now()}
    db.execute(tables.tokens.insert().values(digest=digest(secret), **row))
    history.record(db, "token created", actor, detail=" ".join([f"{name}: {role}", *accounts]))
    return find(db, name=name)[0], secret


def revoke(db: sql.Connection, actor: str, name: str) -> Token:
    if not find(db, name=name):
        raise MissingError(f"there is no token {name!r}")
    if db.execute(tables.tokens.update().filter_by(name=name, revoked=None).values(revoked=history.now())).rowcount:
        history.record(db, "token revoked", actor, detail=name)
    return find(db, name=name)[0]


def find(db: sql.Connection, **where: Any) -> list[Token]:
    rows = db.execute(sql.select(tables.tokens).filter_by(**where).order_by("created", "name"))
    return [Token(row.name, row.role, json.loads(row.accounts), row.created, row.revoked) for row in rows]
