"""The submitter's half of a Ray job: what is sent, what never is, and the result that comes back."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from privray.runtime.console import say
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.jobs import CHECKED, Jobs
from privray.runtime.locations import locate

# The checks may have to wait for a node, or for a free GPU.
_DETACH_SECONDS = 120


def send(
    address: str | None,
    name: str,
    request: dict[str, Any],
    ledgers: list[str | None],
    pass_env: list[str],
    *,
    detach: bool = False,
    ship_code: bool = True,
) -> dict[str, Any]:
    """`ledgers` are those that the request names."""
    if missing := [variable for variable in pass_env if variable not in os.environ]:
        raise InputError(
            f"--pass-env takes the name of a variable that is set here, and {missing[0].split('=')[0]} is not"
        )
    # A job must not pay into another ledger than its submitter meant, so these two always go along.
    places = {name: os.environ[name] for name in ("PRIVRAY_LEDGER", "PRIVRAY_HOME") if os.environ.get(name)}
    if any(map(_holds_a_password, [*ledgers, *(value for name, value in places.items() if name not in pass_env)])):
        raise InputError(
            "the ledger's URL holds a password, which anyone who can list the cluster's jobs would see; use the "
            "budget service, or set PRIVRAY_LEDGER on the cluster alone, or else add --pass-env PRIVRAY_LEDGER"
        )
    jobs, variables = Jobs(address), {name: os.environ[name] for name in pass_env}
    job = jobs.start(name, request | {"folder": str(Path.cwd()), "places": places}, variables, ship_code=ship_code)
    say(f"Submitted job {job} to {jobs.address}.")
    result = jobs.follow(job, CHECKED, _DETACH_SECONDS) if detach else jobs.follow(job)
    if result is None:
        return {"command": "jobs status", **jobs.status(job), "result": None}
    return with_owners_figures(result) | {"job": job}


def _holds_a_password(location: str | None) -> bool:
    with suppress(ValueError):
        parts = urlsplit(location or "")
        return bool(parts.password or "password" in parse_qs(parts.query))
    return True


def without_owners_figures(result: dict[str, Any]) -> dict[str, Any]:
    """Figures from true votes stay in the owner's folder, and out of the cluster's log."""
    if result["command"] == "steps":
        return result | {"steps": [without_owners_figures(step) for step in result["steps"]]}
    if "saved" not in result:
        return result
    return {name: result[name] for name in ("name", "command", "saved") if name in result} | {"withheld": True}


def with_owners_figures(result: dict[str, Any]) -> dict[str, Any]:
    """Put the withheld figures back, if the submitter can read the owner's folder."""
    if result["command"] == "steps":
        return result | {"steps": [with_owners_figures(step) for step in result["steps"]]}
    if result.get("withheld") and (os.environ.get("PRIVRAY_HOME") or "://" not in result["saved"]):
        with suppress(PrivRayError, OSError):
            return json.loads(locate(result["saved"]).read_bytes()) | result | {"withheld": False}
    return result
