"""Run the real commands for an audit. All that they make stays in the owner's scratch folder, so nothing is charged."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from privray.methods import Votes
from privray.privacy.coins import Coins
from privray.runtime.cluster import environment
from privray.runtime.console import hushed
from privray.runtime.errors import InputError
from privray.runtime.locations import is_remote, make_folder
from privray.training.launch import train_here
from privray.workflows.align import workflow as align
from privray.workflows.align.options import AlignOptions, TrainingOptions
from privray.workflows.options import NO_COLUMN

# A trial's file has rows that were chosen already, and every one of them must be used.
AS_WRITTEN: dict[str, Any] = {"annotator_column": NO_COLUMN, "repeats": "separate", "drop_quoting_rows": False}


@contextmanager
def off_the_books(folder: Path) -> Iterator[None]:
    """Run the block with a ledger and an owner's folder that go when `folder` does."""
    make_folder(folder)
    with tempfile.TemporaryDirectory(dir=None if is_remote(folder) else folder) as books:
        places = {"PRIVRAY_HOME": str(folder / "home"), "PRIVRAY_LEDGER": f"{books}/ledger.sqlite"}
        with environment(places), hushed():
            yield


def training_values(options: Any) -> dict[str, Any]:
    return options.model_dump(include={*TrainingOptions.model_fields, "model", "epsilon"}, exclude_none=True)


def train(options: AlignOptions, folder: Path, coins: Coins | None = None, trainer: align.Trainer = train_here) -> None:
    if (options.workers or 1) > 1 and options.privacy_method.trains_on is Votes.PRIVATE and is_remote(folder):
        raise InputError(f"an audit of {options.method} on several workers needs PRIVRAY_HOME on a shared file system")
    with off_the_books(folder):
        align.run(options, coins, trainer if (options.workers or 1) == 1 else None)
