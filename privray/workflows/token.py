"""`privray token`: make and revoke the tokens that open `privray serve`."""

from dataclasses import asdict
from typing import Any

from privray.ledger.opening import open_ledger
from privray.workflows.options import LedgerOptions, NewTokenOptions, TokenOptions

__all__ = ["create", "list", "revoke"]


def create(name: str, **options: Any) -> dict[str, Any]:
    """Make a token with a `role`. Its secret is under `token`, and cannot be shown again."""
    parsed = NewTokenOptions.parse(name=name, **options)
    token, secret = open_ledger(parsed.ledger).create_token(parsed.name, parsed.role, parsed.account)
    return asdict(token) | {"token": secret}


def list(**options: Any) -> dict[str, Any]:
    """Every token, revoked ones too, without its secret."""
    return {"tokens": [asdict(token) for token in open_ledger(LedgerOptions.parse(**options).ledger).tokens()]}


def revoke(name: str, **options: Any) -> dict[str, Any]:
    """Refuse the token from the next request on."""
    parsed = TokenOptions.parse(name=name, **options)
    return asdict(open_ledger(parsed.ledger).revoke_token(parsed.name))
