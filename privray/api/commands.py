"""The table of commands, from which the command line, the Python functions and their types are built.

A command has one row. Those of the workflows are written a layer lower, where a job's steps can reach them.
"""

from typing import Any

from privray.jobs.options import JobOptions, JobsOptions, LogOptions, SubmitOptions
from privray.workflows import results
from privray.workflows.commands import WORKFLOWS, Command, by_name
from privray.workflows.results import ServeResult
from privray.workflows.serve.options import ServeOptions

COMMANDS = WORKFLOWS | by_name(
    Command(
        "serve", ServeOptions, "privray.jobs.submit:serve", ServeResult, "runs",
        "serve models, the budget service and its dashboard",
        "Returns once the routes answer. Without `address`, they go on answering for as long as this process lives. "
        "Models that are being served already stay, unless one of `runs` has the same name, or `remove` names them.",
    ),
    Command(
        "submit", SubmitOptions, "privray.jobs.submit:run", dict[str, Any], "spec",
        "run a job spec, here or on a cluster",
        "Gives the result of the spec's command, or a chain's results under `steps`. A finished step is not run or "
        "charged again.",
    ),
    Command(
        "jobs list", JobsOptions, "privray.jobs.submit:list_jobs", results.JobList, None,
        "list the cluster's PrivRay jobs", "The oldest comes first.",
    ),
    Command(
        "jobs status", JobOptions, "privray.jobs.submit:status", results.JobOutcome, "job",
        "show a job's state, and its result or error",
    ),
    Command(
        "jobs logs", LogOptions, "privray.jobs.submit:logs", dict[str, Any], "job",
        "show a job's log",
        "Gives `job` and `logs`. With `follow`, it shows the log until the job ends, and then returns or fails as "
        "`submit` would have.",
    ),
    Command(
        "jobs stop", JobOptions, "privray.jobs.submit:stop", results.JobState, "job",
        "stop a job; submitting it again goes on from there", "What it has paid for is kept.",
    ),
)  # fmt: skip

GROUPS = {
    "audit": "measure what still leaks; nothing is charged",
    "federate": "align one model on data that stays in its silos",
    "jobs": "watch and stop jobs on a cluster",
    "budget": "open accounts, and see what they have spent",
    "token": "make and revoke the tokens that open `privray serve`",
}
# How `--help` lists the commands and their groups.
SECTIONS = {
    "Start here": ("inspect", "plan", "align", "evaluate", "sign-off"),
    "Release data, to share or to train on for free": ("release", "forget", "synth", "scrub"),
    "Train in other ways": ("fit-reward", "sweep", "federate"),
    "Check a result": ("verify", "audit", "bias"),
    "Ship and operate": ("export", "seal", "serve", "submit", "jobs", "budget", "token"),
}
