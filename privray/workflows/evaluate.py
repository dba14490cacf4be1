"""`privray evaluate`: how often a run's model sides with held-out votes, and by how much."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from privray.data.pair_files import PAIRS, part_files, read_part, write_pairs
from privray.data.pairs import Vote
from privray.models.source import find_model
from privray.privacy.estimates import agreement
from privray.privacy.receipt import read_receipt
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder, scratch
from privray.runtime.locations import locate
from privray.runtime.storage import write_atomically
from privray.workflows.inputs import PrivateData, find_release
from privray.workflows.options import EvaluateOptions


def evaluate(run: Any, **options: Any) -> dict[str, Any]:
    """Reward accuracy and margin on `data`, with 95% intervals. Ties are left out.

    Figures from true votes are not charged and not private: they go to the owner's folder only.
    """
    parsed = EvaluateOptions.parse(run=run, **options)
    folder = locate(parsed.run)
    receipt = read_receipt(folder)
    if receipt.base_model is None or not (folder / "model").is_dir():
        raise InputError(f"{folder} is not a finished run: give the --out of `privray align`")
    settings, release = receipt.parameters["training"], find_release(parsed.data)
    data = PrivateData.open([str(release.pairs)] if release else parsed.data, parsed)
    with scratch() as temporary:
        pairs = data.read(temporary, drop_ties=True)
        write_pairs(pairs, pairs.snapshot.index["vote"] == Vote.SECOND, temporary / PAIRS, None)
        policy = find_model(str(folder / "model"))
        base = (str(folder / "reference"), None) if settings["sft"] else tuple(dict(receipt.base_model).values())
        reference = find_model(*base)

        # Importing torch takes seconds, so it waits until the quick checks have passed.
        from privray.evaluation.margins import reward_margins
        from privray.models.token_store import TokenStore
        from privray.training.preparation import tokenize

        rows = np.random.default_rng(0).permutation(len(pairs))[: parsed.max_pairs]
        tokens = tokenize(temporary / PAIRS, {"held-out": rows}, policy, settings["max_length"], temporary)
        margins = reward_margins(
            policy,
            reference,
            TokenStore(tokens["held-out"]),
            **{name: settings[name] for name in ("beta", "max_length", "precision")},
        )
        shared = _also_in(temporary / PAIRS, folder / PAIRS)
    if shared:
        warn(f"{shared:,} of these pairs are in the run's own data, so the figures may flatter it.")
    result = {
        "run": str(folder),
        **agreement(margins, release.flip_probability if release else 0.0),
        "votes": ("synthetic" if release.is_synthetic else "released") if release else "true",
        "pairs_in_training_data": shared,
    }
    saved = owner_folder("evaluations") / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.json"
    write_atomically(saved, json.dumps({"format_version": 1, "data": data.locations, **result}, indent=2))
    return result | {"saved": str(saved)}


def _also_in(held_out: Path, trained: Path) -> int | None:
    """None where the run kept no pairs to compare with."""
    if not trained.is_dir():
        return None
    held, seen = (
        np.fromiter((hash(text[:3]) for part in part_files(folder) for text, _ in read_part(part)), np.int64)
        for folder in (held_out, trained)
    )
    return int(np.isin(held, seen).sum())
