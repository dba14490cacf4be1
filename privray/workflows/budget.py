"""`privray budget`: open accounts and read what they have spent."""

import json
from pathlib import Path
from typing import Any

from privray.ledger.accounts import cap_of
from privray.ledger.history import as_csv
from privray.ledger.opening import open_ledger
from privray.runtime.errors import InputError
from privray.workflows.options import AccountOptions, ChargeOptions, HistoryOptions, LedgerOptions, NewAccountOptions

__all__ = ["cancel", "create", "history", "key", "list", "show"]


def create(name: str, **options: Any) -> dict[str, Any]:
    """Open an account with a `unit` and a cap of `epsilon` and `delta`. The cap is final."""
    parsed = NewAccountOptions.parse(name=name, **options)
    cap = cap_of(parsed.unit, parsed.epsilon, parsed.delta)
    return open_ledger(parsed.ledger).create_account(parsed.name, cap).as_json()


def show(name: str, **options: Any) -> dict[str, Any]:
    """An account's cap, its spending and its charges."""
    parsed = AccountOptions.parse(name=name, **options)
    return open_ledger(parsed.ledger).account(parsed.name).as_json()


def list(**options: Any) -> dict[str, Any]:
    """Every account, as `show` gives it."""
    return {"accounts": [a.as_json() for a in open_ledger(LedgerOptions.parse(**options).ledger).accounts()]}


def cancel(charge: str, **options: Any) -> dict[str, Any]:
    """Free a reservation that was never committed. A committed charge stays for good."""
    parsed = ChargeOptions.parse(charge=charge, **options)
    ledger = open_ledger(parsed.ledger)
    return ledger.account(ledger.cancel(parsed.charge).account).as_json()


def history(**options: Any) -> dict[str, Any]:
    """What has happened to the ledger, or to one `account`, oldest first. `out` gets a copy, as CSV or JSON lines."""
    parsed = HistoryOptions.parse(**options)
    path = Path(parsed.out).expanduser() if parsed.out else None
    if path and (path.suffix.lower() not in (".csv", ".jsonl") or path.exists() or not path.parent.is_dir()):
        raise InputError("--out should be a new .csv or .jsonl file, in a folder that exists")
    events = open_ledger(parsed.ledger).history(parsed.account)
    if path and path.suffix.lower() == ".csv":
        # The mark tells spreadsheets that it is UTF-8.
        path.write_bytes(as_csv(events).encode("utf-8-sig"))
    elif path:
        path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return {"events": events, "out": path and str(path)}


def key(**options: Any) -> dict[str, Any]:
    """The public key that `verify` checks this ledger's receipts against."""
    return {"public_key": open_ledger(LedgerOptions.parse(**options).ledger, create=False).public_key()}
