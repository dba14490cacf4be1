"""`privray serve`: check the models' receipts, then start the two applications, here or on a cluster."""

import os
import socket
from typing import Any

from privray.ledger.opening import is_service, open_ledger
from privray.ledger.store import ledger_location
from privray.ledger.tokens import digest
from privray.runtime.cluster import connect
from privray.runtime.errors import InputError
from privray.workflows.options import ServeOptions
from privray.workflows.servable import check_runs, place

# The URLs that this process has served at. Its own port is no obstacle to a second call.
_started_here: list[str] = []


def serve(runs: Any = None, **options: Any) -> dict[str, Any]:
    """Returns once the routes answer. Without `address`, they go on answering for as long as this process lives.

    Models that are being served already stay, unless one of `runs` has the same name, or `remove` names them.
    """
    parsed = ServeOptions.parse(runs=runs, **options)
    root = os.environ.get("PRIVRAY_TOKEN", "").strip()
    if root and not (root.isascii() and root.isprintable()):
        raise InputError("PRIVRAY_TOKEN can hold only printable ASCII, as it travels in a header")
    is_remote = is_service(ledger_location(parsed.ledger))
    if is_remote and not parsed.no_budget:
        raise InputError("the budget service needs a database as its --ledger; add --no-budget to use another's tokens")
    address = parsed.address or os.environ.get("RAY_ADDRESS")
    if not address and not _started_here:
        _require_free_port(parsed.host, parsed.port)
    checked = check_runs(parsed)
    ledger = open_ledger(parsed.ledger)
    connect(address)

    import ray

    from privray.serving import deploying
    from privray.serving.applications import Access
    from privray.serving.catalogue import BUDGET_APP

    url = deploying.start(parsed.host, parsed.port)
    _started_here.append(url)
    now = {model.name: model for model in deploying.served_now()}
    if unknown := set(parsed.remove) - set(now):
        raise InputError(f"--remove: no model named {unknown.pop()!r} is being served")
    kept = [model for name, model in now.items() if name not in (*parsed.remove, *checked)]
    models = kept + place(checked, parsed, list(now.values()), on_cluster=bool(address))
    is_file = "://" not in ledger.location
    # Behind a service, PRIVRAY_TOKEN is this process's own token, and the service says what it may do.
    access = Access(
        ledger.location,
        digest(root) if root and not is_remote else None,
        ray.get_runtime_context().get_node_id() if is_file else None,
    )
    deploying.deploy(access, models, None if parsed.no_budget else parsed.budget_replicas)
    # Made last, so that a failed start does not leave an admin token that nobody saw.
    first_token = None
    if not root and not is_remote and not any(t.role == "admin" and not t.revoked for t in ledger.tokens()):
        first_token = ledger.create_token(f"admin-{len(ledger.tokens()) + 1}", "admin", [])[1]
    return {
        "url": url,
        "models": [model.card() for model in models],
        "budget": BUDGET_APP in deploying.running(),
        "admin_token": first_token,
        "in_this_process": not address,
    }


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(f"cannot listen on {host} at --port {port}: {cause}") from None
