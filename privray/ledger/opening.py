"""Open the ledger that a location names: a database, or the budget service."""

import os
from typing import TYPE_CHECKING, TypeAlias

from privray.ledger.store import DEFAULT_FILE, Ledger, ledger_location
from privray.runtime.home import home
from privray.runtime.locations import is_url

if TYPE_CHECKING:
    from privray.ledger.client import RemoteLedger

AnyLedger: TypeAlias = "Ledger | RemoteLedger"


def open_ledger(
    location: str | None = None, *, create: bool = True, token: str | None = None, lasting: bool = False
) -> AnyLedger:
    """One that is `lasting` is for a worker or a server: it keeps its connections, and waits out a restart."""
    location = ledger_location(location)
    if not is_url(location):
        return Ledger(location, create=create, pooled=lasting)
    from privray.ledger.client import RemoteLedger

    return RemoteLedger(location, token or os.environ.get("PRIVRAY_TOKEN", "").strip(), patient=lasting)


def ledger_at_hand(location: str | None) -> "AnyLedger | None":
    """Open the ledger if there is one. One that was named must be there."""
    if not (location or os.environ.get("PRIVRAY_LEDGER") or (home() / DEFAULT_FILE).exists()):
        return None
    return open_ledger(location, create=False)
