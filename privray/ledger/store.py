"""The ledger in a database: a SQLite file or PostgreSQL, through the same code."""

import copy
import hashlib
import hmac
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sql

from privray.ledger import charges, datasets, erasures, history, payers, tables, tokens, totals
from privray.ledger.accounts import Account, Charge, ConflictError, State
from privray.ledger.balances import Balance, Spending, Terms
from privray.ledger.database import Database
from privray.ledger.datasets import PEOPLE, ROWS, Contents, DataSample
from privray.ledger.tokens import Role, Token
from privray.privacy.accounting import Gaussian
from privray.privacy.facts import Holders
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import FEDERATED, Receipt, Signature, SigningKey
from privray.runtime.errors import InputError
from privray.runtime.home import home
from privray.runtime.locations import is_remote

DEFAULT_FILE = "ledger.sqlite"
# The digest of a charge that does not say what data it is for. It matches no data that a later job asks about.
UNKNOWN_DATA = hashlib.sha256(b"unknown data").digest()


def ledger_location(given: str | None) -> str:
    if named := given or os.environ.get("PRIVRAY_LEDGER"):
        return named
    if is_remote(home()):
        raise InputError(
            "PRIVRAY_HOME is on an object store, which cannot hold a ledger; set PRIVRAY_LEDGER or --ledger"
        )
    return str(home() / DEFAULT_FILE)


class Ledger:
    """Reserve, check all that can fail, commit for good, and only then draw noise."""

    # Whoever can open the database needs no token.
    token = None

    def __init__(self, location: str | None = None, *, create: bool = True, pooled: bool = False) -> None:
        database = Database(ledger_location(location), create=create, pooled=pooled)
        # It opens this ledger from another process or folder, and may hold a password.
        self.location = database.location
        self._transaction, self._actor = database.transaction, "direct"
        self._sees: Callable[[str], bool] = lambda _: True
        with self._transaction() as db:
            row = db.execute(sql.select(tables.ledger)).one()
        self._fingerprint_key, self._signing_key = bytes.fromhex(row.fingerprint_key), SigningKey(row.signing_key)

    def acting_as(self, token: Token) -> "Ledger":
        """This ledger, with its changes put down to that token in the history."""
        other = copy.copy(self)
        other._actor, other._sees = f"token {token.name}", token.sees
        return other

    def create_account(
        self, name: str, cap: Guarantee, composition: str = "sum", purpose: str | None = None
    ) -> Account:
        with self._transaction(write=True) as db:
            charges.open_account(db, self._actor, name, Terms.chosen(cap, composition, purpose))
            return charges.account(db, name)

    def balance(self, name: str) -> Balance:
        with self._transaction() as db:
            return totals.balance(db, name)

    def balances(self) -> list[Balance]:
        with self._transaction() as db:
            return totals.balances(db)

    def account(self, name: str) -> Account:
        with self._transaction() as db:
            return charges.account(db, name)

    def accounts(self) -> list[Account]:
        with self._transaction() as db:
            names = db.scalars(sql.select(tables.accounts.c.name).order_by("name")).all()
            return [charges.account(db, name) for name in names]

    def charge(self, charge_id: str) -> Charge | None:
        with self._transaction() as db:
            return next(iter(charges.find(db, id=charge_id)), None)

    def extensions(self, charge_id: str) -> list[Charge]:
        """List a charge's extensions that are committed or reserved."""
        with self._transaction() as db:
            return charges.standing(db, extends=charge_id)

    def list_data(self, contents: Contents, *, text_digest: bytes = b"", extends: str | None = None) -> None:
        """Note the rows and people of the data that is about to be paid for, or that an extension has read."""
        keyed = contents.keyed(self._fingerprint_key)
        with self._transaction(write=True) as db:
            name = charges.one(db, extends).id if extends else self._fingerprint(text_digest)
            datasets.add(db, name, keyed)

    def charges_on(
        self,
        text_digest: bytes,
        sample: DataSample | None = None,
        contents: Contents | None = None,
        *,
        latest: bool = False,
    ) -> list[Charge]:
        """Find the committed charges, on any account, for this very data or for any that shares a row or a person.

        With `latest`, only the last of each account and mechanism on each data set, which is quick.
        """
        keyed = contents.keyed(self._fingerprint_key) if contents else {}
        with self._transaction() as db:
            names = [self._fingerprint(text_digest)]
            names += datasets.sharing_a_sample(db, sample.keyed(self._fingerprint_key)) if sample else []
            names += [name for hashes in keyed.values() for name in datasets.sharing(db, hashes)]
            return charges.latest_on_data(db, names) if latest else charges.on_data(db, names)

    def charges_beside(self, charge_id: str) -> list[Charge]:
        """Find the committed charges that share a row with this one, or a person and its account. It is among them."""
        with self._transaction() as db:
            account, own = charges.one(db, charge_id).account, payers.datasets_of(db, charge_id)
            by_rows, by_people = (datasets.linked(db, own, kind) for kind in (ROWS, PEOPLE))
            return charges.paying_for(db, own + by_rows, by_people, account)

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
        extends: str | None = None,
        sample: DataSample | None = None,
        events: Sequence[Gaussian] = (),
    ) -> Charge:
        """Hold `cost` on the named account, or else on the one that this data finds or opens.

        The data is known by what `list_data` has noted under `text_digest`, and by its `sample`.

        `steps` is how many the charge pays for, if they are to be leased. `events` is the noise behind `cost`.
        """
        fingerprint, asked = self._fingerprint(text_digest), Spending(cost, tuple(events))
        charges.require_consistent(asked, steps)
        with self._transaction(write=True) as db:
            if sample:
                marks = sample.keyed(self._fingerprint_key)
                datasets.link(db, fingerprint, datasets.sharing_a_sample(db, marks), ROWS)
                datasets.keep_sample(db, fingerprint, sample.size, marks)
            name = account
            if not (account and (extends or text_digest == UNKNOWN_DATA)):
                name = payers.account_for(db, self._actor, fingerprint, account, idempotency_key, self._sees)
            request = {"account": name, "mechanism": mechanism, "fingerprint": fingerprint, "extends": extends}
            return charges.reserve(db, self._actor, asked, idempotency_key, output, steps, request)

    def commit(self, charge_id: str) -> Charge:
        with self._transaction(write=True) as db:
            return charges.settle(db, self._actor, charge_id, State.COMMITTED)

    def cancel(self, charge_id: str) -> Charge:
        with self._transaction(write=True) as db:
            return charges.settle(db, self._actor, charge_id, State.CANCELLED)

    def lease_step(self, charge_id: str, up_to: int, idempotency_key: str | None = None) -> int | None:
        """Spend a committed charge's next step and give its number, unless that passes `up_to` or what was paid."""
        with self._transaction(write=True) as db:
            return charges.lease_step(db, charge_id, up_to, idempotency_key or secrets.token_hex(16))

    def steps_paid(self, charge_id: str) -> int | None:
        with self._transaction() as db:
            return db.scalar(sql.select(tables.steps.c.paid).filter_by(charge=charge_id))

    def public_key(self) -> str:
        return self._signing_key.public

    def may_spend(self, account: str | None) -> bool:
        return True

    def sign(self, document: dict[str, Any], output: str) -> Signature:
        """Vouch for a receipt that states its charge as it stands here, and keep it for the lineage.

        A federated model's charges are in other ledgers, so only its publishing is vouched for and recorded.
        """
        receipt = Receipt.model_validate(document)
        detail = f"{receipt.mechanism} at {receipt.guarantee}, in {output}"
        with self._transaction(write=True) as db:
            if receipt.mechanism == FEDERATED and not charges.find(db, id=receipt.charge_id):
                history.record(db, "signed", self._actor, detail=detail)
                db.execute(tables.federated.insert().values(output=output))
                return self._signing_key.sign(document)
            charge = charges.one(db, receipt.charge_id)
            if (charge.state, charge.account, charge.cost) != (
                State.COMMITTED,
                receipt.account,
                receipt.charged.guarantee,
            ):
                raise ConflictError(f"the ledger has {charge.cost} {charge.state}, which is not what the receipt says")
            row = {"charge": charge.id, "output": output, "receipt": receipt.as_parent().model_dump_json()}
            if db.scalar(sql.select(tables.receipts.c.number).filter_by(**row)) is None:
                db.execute(tables.receipts.insert().values(**row))
                history.record(db, "signed", self._actor, account=charge.account, charge=charge.id, detail=detail)
        return self._signing_key.sign(document)

    def receipts(self, **where: Any) -> list[tuple[int, str, Receipt]]:
        """The number, place and receipt of what was signed, by its `number`, its `charge` or its `account`."""
        signed = tables.receipts
        columns = {"number": signed.c.number, "charge": signed.c.charge, "account": tables.charges.c.account}
        query = sql.select(signed).join(tables.charges).where(*(columns[name] == where[name] for name in where))
        with self._transaction() as db:
            rows = db.execute(query.order_by(signed.c.number))
            return [(row.number, row.output, Receipt.model_validate_json(row.receipt)) for row in rows]

    def erasures(self) -> list[tuple[Charge, Holders | None]]:
        """Each with the editions that held the person, if its receipt was signed."""
        with self._transaction() as db:
            found = charges.find(db, mechanism=erasures.MECHANISM, state=State.COMMITTED.value)
        signed = (one for root in {charge.extends for charge in found} for _, _, one in self.receipts(charge=root))
        holders = {one.erasure_entry: one.erasure for one in signed if one.erasure is not None}
        return [(charge, holders.get(charge.id)) for charge in found if charge.extends]

    def history(self, account: str | None = None) -> list[dict[str, Any]]:
        with self._transaction() as db:
            return history.read(db) if account is None else history.read(db, account=totals.balance(db, account).name)

    def federated_places(self) -> list[str]:
        """Where the federated models that it signed were written. Their charges are in other ledgers."""
        with self._transaction() as db:
            return list(db.scalars(sql.select(tables.federated.c.output).order_by("number")))

    def create_token(self, name: str, role: Role, accounts: list[str]) -> tuple[Token, str]:
        """The token, and its secret, which cannot be had again."""
        with self._transaction(write=True) as db:
            for account in accounts:
                totals.balance(db, account)
            return tokens.create(db, self._actor, name, role, accounts)

    def revoke_token(self, name: str) -> Token:
        with self._transaction(write=True) as db:
            return tokens.revoke(db, self._actor, name)

    def tokens(self) -> list[Token]:
        with self._transaction() as db:
            return tokens.find(db)

    def identify(self, secret: str) -> Token | None:
        """A revoked token is found too."""
        with self._transaction() as db:
            return next(iter(tokens.find(db, digest=tokens.digest(secret))), None)

    def _fingerprint(self, text_digest: bytes) -> str:
        return hmac.digest(self._fingerprint_key, text_digest, "sha256").hex()
