"""Align language models with people's preferences without exposing those people.

The public API is the names in `__all__`. Each function but `rewards`, `randomize_vote` and `trl_tokens` mirrors a
command: it takes the command's flags as keywords and returns what `--json` prints. The subpackages may change.
"""

from importlib import import_module
from typing import Any

from privray import jobs
from privray.runtime.errors import BudgetError, InputError, PrivRayError

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "InputError",
    "PrivRayError",
    "align",
    "audit",
    "bias",
    "budget",
    "evaluate",
    "export",
    "federate",
    "fit_reward",
    "forget",
    "inspect",
    "jobs",
    "plan",
    "randomize_vote",
    "release",
    "rewards",
    "scrub",
    "seal",
    "serve",
    "sign_off",
    "submit",
    "sweep",
    "synth",
    "token",
    "trl_tokens",
    "verify",
]
_WITHOUT_A_COMMAND = {
    "randomize_vote": "privray.mechanisms.votes.collection",
    "rewards": "privray.api.rewards",
    "trl_tokens": "privray.models.trl_tokens",
}


def __getattr__(name: str) -> Any:
    # Each is built on first use, so that importing any part of PrivRay never waits for the rest.
    if name not in __all__:
        raise AttributeError(f"module 'privray' has no attribute {name!r}")
    if name in _WITHOUT_A_COMMAND:
        return getattr(import_module(_WITHOUT_A_COMMAND[name]), name)
    return import_module("privray.api.functions").public(name.replace("_", "-"))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _in_jobs(name: str) -> Any:
    if name not in jobs.__all__:
        raise AttributeError(f"module 'privray.jobs' has no attribute {name!r}")
    return import_module("privray.api.functions").public(f"jobs {name}")


# `jobs` is a package as well as a group of commands. It lies below the API, so it gets its functions from here.
vars(jobs).update(__getattr__=_in_jobs, __dir__=lambda: jobs.__all__)
