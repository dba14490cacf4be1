"""`align --resume`: go on with the options that a run began with, once sure that they are what was paid for."""

import json
from pathlib import Path

from privray.artifacts.releases import Release, SyntheticSet, holds_pairs
from privray.artifacts.specs import CONFIG, SETTINGS
from privray.ledger.opening import open_ledger
from privray.methods import Votes
from privray.methods.checks import check_receipt
from privray.privacy.receipt import BY_REWARD_MODEL, read_receipt, signing_key
from privray.runtime.errors import InputError
from privray.workflows.align.options import RUN_OPTIONS, AlignOptions
from privray.workflows.options import FREE_ON_RESUME, flag
from privray.workflows.resuming import is_same_model, merged, read_saved, was_written_by


def is_unfinished_run(out: Path) -> bool:
    return _command_of(out) is not None and read_receipt(out).base_model is None


def _command_of(out: Path) -> str | None:
    return next((command for command in RUN_OPTIONS if was_written_by(command, out)), None)


def saved_options(options: AlignOptions, out: Path) -> AlignOptions:
    """The options that the run in `out` began with. Any given now must agree with them."""
    if (command := _command_of(out)) is None:
        raise InputError(f"--out {out} holds no run to resume")
    if command != options.command:
        raise InputError(f"the run in {out} began as `privray {command}`; --resume goes on with the same command")
    saved = read_saved(options, out)
    if is_unfinished_run(out):
        _require_as_begun(saved, out)
    # The earliest configs name no objective.
    saved = saved.with_objective()
    agreeing = {"model"} if is_same_model(options.model, saved.model) else set()
    is_larger = saved.protects_text and (options.batch_size or 0) > (saved.batch_size or 0)
    # A batch larger than the data was cut down to it.
    if is_larger and read_receipt(out).facts.sampling_rate == 1:
        agreeing.add("batch_size")
    return merged(options, saved.model_copy(update={"workers": None}), out, agreeing)


def _require_as_begun(saved: AlignOptions, out: Path) -> None:
    """The config must be what the signed receipt covers, but for where things are and how fast they run."""
    receipt = read_receipt(out)
    if (receipt.signature and not signing_key(out)) or receipt.file_problems(out, under=SETTINGS):
        raise InputError(f"the receipt in {out} has changed since this run began, so it cannot be resumed")
    # Earlier releases wrote no settings. What their ε rests on is checked against the ledger all the same.
    began = json.loads((out / SETTINGS).read_bytes())["settings"] if SETTINGS in receipt.files else {}
    now = saved.model_dump(mode="json")
    for name in sorted(began.keys() - FREE_ON_RESUME):
        if now.get(name) != began[name]:
            raise InputError(
                f"{out / CONFIG} has changed since this run began with {flag(name)} {began[name]}; put that back, or "
                "name a new --out"
            )


def require_paid_for(options: AlignOptions, out: Path) -> None:
    """A resumed run must train by the method that its receipt, and for true votes the ledger, have."""
    receipt = read_receipt(out)
    if holds_pairs(out):
        require_trains_on(options, Release.open(out))
        return
    if options.rounds and receipt.mechanism == BY_REWARD_MODEL:
        return
    charge = open_ledger(options.ledger).charge(receipt.charge_id) if receipt.is_private else None
    if options.method != receipt.mechanism or (charge and charge.mechanism != options.method):
        raise InputError(f"{out} has changed since this run began: it was not paid for as --method {options.method}")
    if receipt.is_private and (problems := check_receipt(out, options.ledger).problems):
        raise InputError(f"{out} has changed since this run began, so it cannot be resumed: {problems[0]}")


def require_trains_on(options: AlignOptions, source: Release) -> None:
    trains_on = options.privacy_method.trains_on
    # Synthetic votes have no flips, so on them privdpo, rr and dpo are all plain DPO.
    is_plain = trains_on is Votes.UNPROTECTED and isinstance(source, SyntheticSet)
    if not (trains_on is Votes.RELEASED or options.method == source.receipt.mechanism or is_plain):
        raise InputError(
            f"{source.folder} has no true votes for --method {options.method}; a release trains with privdpo, "
            "or with plain DPO as --method rr"
        )
