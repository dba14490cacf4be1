"""`privray jobs`: watch and stop what `submit` started on a cluster."""

from typing import Any

from privray.runtime.jobs import Jobs
from privray.workflows.options import JobOptions, JobsOptions, LogOptions
from privray.workflows.sending import with_owners_figures

__all__ = ["list", "logs", "status", "stop"]


def list(**options: Any) -> dict[str, Any]:
    """PrivRay's jobs, oldest first."""
    return {"jobs": Jobs(JobsOptions.parse(**options).address).all()}


def status(job: str, **options: Any) -> dict[str, Any]:
    """Once the job has ended, this has its `exit_code`, and its `result` or error."""
    parsed = JobOptions.parse(job=job, **options)
    jobs = Jobs(parsed.address)
    found, result = jobs.status(parsed.job), jobs.log(parsed.job)[1]
    if result and "error" in result:
        return found | {"message": result["error"], "result": None}
    return found | {"result": result and with_owners_figures(result)}


def logs(job: str, **options: Any) -> dict[str, Any]:
    """With `follow`, this shows the log until the job ends, and then returns or fails as `submit` would have."""
    parsed = LogOptions.parse(job=job, **options)
    jobs = Jobs(parsed.address)
    if parsed.follow and (result := jobs.follow(parsed.job)):
        return with_owners_figures(result) | {"job": parsed.job}
    return {"job": parsed.job, "logs": jobs.log(parsed.job)[0]}


def stop(job: str, **options: Any) -> dict[str, Any]:
    """What it has paid for is kept: submitting it again goes on from there."""
    parsed = JobOptions.parse(job=job, **options)
    return Jobs(parsed.address).stop(parsed.job)
