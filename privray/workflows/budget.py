"""`privray budget` and `privray token`: open accounts, read what they have spent, and say who may use them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from privray.ledger.balances import Spending, cap_of
from privray.ledger.history import as_csv
from privray.ledger.opening import open_ledger
from privray.privacy.accounting import events_of
from privray.runtime.errors import InputError
from privray.runtime.storage import write_atomically
from privray.workflows.command_options import (
    AccountOptions,
    ChargeOptions,
    HistoryOptions,
    NewAccountOptions,
    NewTokenOptions,
    TokenOptions,
)
from privray.workflows.options import LedgerOptions


def create(options: NewAccountOptions) -> dict[str, Any]:
    cap = cap_of(options.unit, options.epsilon, options.delta)
    return open_ledger(options.ledger).create_account(options.name, cap, options.composition, options.purpose).as_json()


def show(options: AccountOptions) -> dict[str, Any]:
    return open_ledger(options.ledger).account(options.name).as_json()


def runs_left(location: str | None, account: str, plan: Any) -> int | None:
    """How many runs with this plan fit the account. None is no limit."""
    return open_ledger(location, create=False).balance(account).room_for(Spending(plan.guarantee, events_of(plan)))


def list_all(options: LedgerOptions) -> dict[str, Any]:
    return {"accounts": [a.as_json() for a in open_ledger(options.ledger).accounts()]}


def cancel(options: ChargeOptions) -> dict[str, Any]:
    ledger = open_ledger(options.ledger)
    return ledger.account(ledger.cancel(options.charge).account).as_json()


def history(options: HistoryOptions) -> dict[str, Any]:
    path = Path(options.out).expanduser() if options.out else None
    if path and (path.suffix.lower() not in (".csv", ".jsonl") or path.exists() or not path.parent.is_dir()):
        raise InputError("--out should be a new .csv or .jsonl file, in a folder that exists")
    events = open_ledger(options.ledger).history(options.account)
    if path and path.suffix.lower() == ".csv":
        # The mark tells spreadsheets that it is UTF-8.
        write_atomically(path, as_csv(events).encode("utf-8-sig"))
    elif path:
        write_atomically(path, "".join(json.dumps(event) + "\n" for event in events))
    return {"events": events, "out": path and str(path)}


def key(options: LedgerOptions) -> dict[str, Any]:
    return {"public_key": open_ledger(options.ledger, create=False).public_key()}


def create_token(options: NewTokenOptions) -> dict[str, Any]:
    token, secret = open_ledger(options.ledger).create_token(options.name, options.role, options.account)
    return asdict(token) | {"token": secret}


def list_tokens(options: LedgerOptions) -> dict[str, Any]:
    return {"tokens": [asdict(token) for token in open_ledger(options.ledger).tokens()]}


def revoke_token(options: TokenOptions) -> dict[str, Any]:
    return asdict(open_ledger(options.ledger).revoke_token(options.name))
