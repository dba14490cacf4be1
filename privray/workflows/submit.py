"""`privray submit`: run a job spec, in this process or on a cluster."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from privray.runtime.errors import InputError
from privray.runtime.jobs import is_jobs_address
from privray.workflows.options import SubmitOptions, flag
from privray.workflows.steps import read_job


def submit(spec: Any, **options: Any) -> dict[str, Any]:
    """Run the spec's steps. `set` lists overrides such as "epsilon=2". With `address` they run there, as a Ray job."""
    parsed = SubmitOptions.parse(spec=spec, **options)
    path = Path(parsed.spec).expanduser()
    job = read_job(path, parsed.set)
    if parsed.address or is_jobs_address(os.environ.get("RAY_ADDRESS")):
        from privray.workflows.sending import send

        if any(step.command == "inspect" for step in job.steps):
            raise InputError(
                "`inspect` shows private text, which a cluster's log must not hold; run it without --address"
            )
        request = {"job": asdict(job), "only_check": parsed.check}
        ledgers = [step.values.get("ledger") for step in job.steps]
        return send(parsed.address, path.name, request, ledgers, parsed.pass_env, detach=parsed.detach)
    if unusable := parsed.given("detach", "pass_env"):
        raise InputError(f"{flag(unusable[0])} needs --address")
    if parsed.check or job.gpus:
        from privray.workflows.preflight import check_job

        checked = check_job(job, on_cluster=bool(os.environ.get("RAY_ADDRESS")))
        if parsed.check:
            return checked

    from privray.workflows.running import run_job

    return run_job(job)
