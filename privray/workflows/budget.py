"""`privray budget`: open accounts and read what they have spent."""

from typing import Any

from privray.ledger.accounts import Account, Charge
from privray.ledger.store import Ledger
from privray.privacy.guarantee import Guarantee, Unit, as_typed
from privray.privacy.receipt import Cost
from privray.workflows.options import AccountOptions, ChargeOptions, LedgerOptions, NewAccountOptions

__all__ = ["cancel", "create", "list", "show"]


def create(name: str, **options: Any) -> dict[str, Any]:
    """Open an account with a `unit` and a cap of `epsilon` and `delta`. The cap is final."""
    parsed = NewAccountOptions.parse(name=name, **options)
    unit = Unit(parsed.unit)
    usual_delta = 1e-4 if unit in (Unit.RECORD, Unit.ANNOTATOR_RECORDS) else 0.0
    delta = usual_delta if parsed.delta is None else parsed.delta
    cap = Guarantee(unit, as_typed(parsed.epsilon), as_typed(delta))
    return _account(Ledger(parsed.ledger).create_account(parsed.name, cap))


def show(name: str, **options: Any) -> dict[str, Any]:
    """An account's cap, its spending and its charges."""
    parsed = AccountOptions.parse(name=name, **options)
    return _account(Ledger(parsed.ledger).account(parsed.name))


def list(**options: Any) -> dict[str, Any]:
    """Every account, as `show` gives it."""
    return {"accounts": [_account(a) for a in Ledger(LedgerOptions.parse(**options).ledger).accounts()]}


def cancel(charge: str, **options: Any) -> dict[str, Any]:
    """Free a reservation that was never committed. A committed charge stays for good."""
    parsed = ChargeOptions.parse(charge=charge, **options)
    ledger = Ledger(parsed.ledger)
    return _account(ledger.account(ledger.cancel(parsed.charge).account))


def _account(account: Account) -> dict[str, Any]:
    spent = account.spent()
    return {
        "name": account.name,
        "unit": spent.unit.value,
        "spent_epsilon": float(spent.epsilon),
        "spent_delta": float(spent.delta),
        "cap_epsilon": account.cap and float(account.cap.epsilon),
        "cap_delta": account.cap and float(account.cap.delta),
        "totals": [Cost.of(total).model_dump(mode="json") for total in account.totals()],
        "charges": [_charge(charge) for charge in account.charges],
    }


def _charge(charge: Charge) -> dict[str, Any]:
    return {
        "id": charge.id,
        "created": charge.created,
        "state": charge.state.value,
        "mechanism": charge.mechanism,
        **Cost.of(charge.cost).model_dump(mode="json"),
        "out": charge.output,
    }
