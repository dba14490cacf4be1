"""`privray serve`: check the models' receipts, then start the two applications, here or on a cluster."""

import os
import socket
from typing import TYPE_CHECKING, Any

from privray.ledger.opening import open_ledger
from privray.ledger.store import ledger_location
from privray.ledger.tokens import digest
from privray.runtime.cluster import connect
from privray.runtime.errors import InputError
from privray.runtime.locations import is_url
from privray.workflows.serve.options import ServeOptions
from privray.workflows.serve.servable import check_runs, place

if TYPE_CHECKING:
    from privray.serving.applications import Access

# The URLs that this process has served at. Its own port is no obstacle to a second call.
_started_here: list[str] = []


def access_for(options: ServeOptions) -> "Access":
    from privray.serving.applications import Access

    root = os.environ.get("PRIVRAY_TOKEN", "").strip()
    ledger = open_ledger(options.ledger)
    connect(options.address)

    import ray

    # Behind a service, PRIVRAY_TOKEN is this process's own token, and the service says what it may do.
    return Access(
        ledger.location,
        digest(root) if root and not is_url(ledger.location) else None,
        None if "://" in ledger.location else ray.get_runtime_context().get_node_id(),
    )


def deploy(options: ServeOptions, address: str | None, *, may_make_token: bool) -> dict[str, Any]:
    """On the Ray at `address`, or else on one of this process's own. Returns once the routes answer."""
    root = os.environ.get("PRIVRAY_TOKEN", "").strip()
    if root and not (root.isascii() and root.isprintable()):
        raise InputError("PRIVRAY_TOKEN can hold only printable ASCII, as it travels in a header")
    is_remote = is_url(ledger_location(options.ledger))
    if is_remote and not options.no_budget:
        raise InputError("the budget service needs a database as its --ledger; add --no-budget to use another's tokens")
    if not address and not _started_here:
        require_free_port(options.host, options.port)
    checked = check_runs(options)
    ledger = open_ledger(options.ledger)
    lacks_admin = not root and not is_remote and not any(t.role == "admin" and not t.revoked for t in ledger.tokens())
    if lacks_admin and not may_make_token:
        raise InputError("the ledger has no admin token yet; run `privray token create NAME --role admin` on it first")
    access = access_for(options)

    from privray.serving import deploying
    from privray.serving.catalogue import BUDGET_APP

    url = deploying.start(options.host, options.port)
    _started_here.append(url)
    now = {model.name: model for model in deploying.served_now()}
    if unknown := set(options.remove) - set(now):
        raise InputError(f"--remove: no model named {unknown.pop()!r} is being served")
    kept = [model for name, model in now.items() if name not in (*options.remove, *checked)]
    models = kept + place(checked, options, list(now.values()), on_cluster=bool(address))
    deploying.deploy(access, models, None if options.no_budget else options.budget_replicas)
    # Made last, so that a failed start does not leave an admin token that nobody saw.
    first_token = ledger.create_token(f"admin-{len(ledger.tokens()) + 1}", "admin", [])[1] if lacks_admin else None
    return {
        "url": url,
        "models": [model.card() for model in models],
        "budget": BUDGET_APP in deploying.running(),
        "admin_token": first_token,
        "in_this_process": not address,
    }


def require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(f"cannot listen on {host} at --port {port}: {cause}") from None
