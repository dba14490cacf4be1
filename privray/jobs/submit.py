"""The commands that drive jobs: `submit`, `jobs`, and `serve` through Ray's Jobs API."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from privray.jobs.options import JobOptions, JobsOptions, LogOptions, SubmitOptions
from privray.jobs.sending import send, with_owners_figures
from privray.jobs.steps import read_job
from privray.runtime.cluster import has_callers_cluster
from privray.runtime.errors import InputError
from privray.runtime.jobs import Jobs, is_jobs_address
from privray.runtime.placement import local_gpus
from privray.workflows.options import flag
from privray.workflows.serve.options import ServeOptions
from privray.workflows.serve.workflow import deploy


def run(options: SubmitOptions) -> dict[str, Any]:
    path = Path(options.spec).expanduser()
    job = read_job(path, options.set)
    if options.address or is_jobs_address(os.environ.get("RAY_ADDRESS")):
        from privray.jobs.sending import send

        if any(step.command == "inspect" for step in job.steps):
            raise InputError(
                "`inspect` shows private text, which a cluster's log must not hold; run it without --address"
            )
        request = {"job": asdict(job), "only_check": options.check}
        ledgers = [step.values.get("ledger") for step in job.steps]
        return send(options.address, path.name, request, ledgers, options.pass_env, detach=options.detach)
    if unusable := options.given("detach", "pass_env"):
        raise InputError(f"{flag(unusable[0])} needs --address")
    if options.check or job.gpus:
        from privray.jobs.preflight import check_job, check_on_paper

        if options.check and not has_callers_cluster() and job.gpus > local_gpus():
            return check_on_paper(job)
        checked = check_job(job, on_cluster=bool(os.environ.get("RAY_ADDRESS")))
        if options.check:
            return checked

    from privray.jobs.running import run_job

    return run_job(job)


def serve(options: ServeOptions) -> dict[str, Any]:
    address = options.address or os.environ.get("RAY_ADDRESS")
    if is_jobs_address(address):
        # Replicas outlive the job, and any code shipped with it, so they run the cluster's own PrivRay.
        request = {"serve": options.model_dump(exclude={"address"}, exclude_unset=True)}
        return send(address, "serve", request, [options.ledger], [], ship_code=False)
    return deploy(options, address, may_make_token=True)


def serve_in_a_job(values: dict[str, Any]) -> dict[str, Any]:
    """The result goes through the cluster's log, so it cannot hold a first token."""
    return deploy(ServeOptions.parse(**values), os.environ["RAY_ADDRESS"], may_make_token=False)


def list_jobs(options: JobsOptions) -> dict[str, Any]:
    return {"jobs": Jobs(options.address).all()}


def status(options: JobOptions) -> dict[str, Any]:
    jobs = Jobs(options.address)
    found, result = jobs.status(options.job), jobs.log(options.job)[1]
    if result and "error" in result:
        return found | {"message": result["error"], "result": None}
    return found | {"result": result and with_owners_figures(result)}


def logs(options: LogOptions) -> dict[str, Any]:
    jobs = Jobs(options.address)
    if options.follow and (result := jobs.follow(options.job)):
        return with_owners_figures(result) | {"job": options.job}
    return {"job": options.job, "logs": jobs.log(options.job)[0]}


def stop(options: JobOptions) -> dict[str, Any]:
    return Jobs(options.address).stop(options.job)
