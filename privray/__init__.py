"""Align language models with people's preferences without exposing those people.

The public API is the names in `__all__`. Each function but `rewards` and `randomize_vote` mirrors a command: it takes
the command's flags as keywords and returns what `--json` prints. Everything in the subpackages may change.
"""

from importlib import import_module
from typing import Any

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
    "federate",
    "forget",
    "inspect",
    "jobs",
    "plan",
    "randomize_vote",
    "release",
    "rewards",
    "scrub",
    "serve",
    "submit",
    "sweep",
    "synth",
    "token",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Workflows load on first use, so that `import privray` never waits for torch or Ray.
    if name not in __all__:
        raise AttributeError(f"module 'privray' has no attribute {name!r}")
    if name == "randomize_vote":
        return import_module("privray.mechanisms.collection").randomize_vote
    module = import_module(f"privray.workflows.{name}")
    if name in ("audit", "budget", "federate", "jobs", "token"):
        return module
    return import_module("privray.workflows.datasets").taking_datasets(getattr(module, name))
