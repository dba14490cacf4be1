"""`privray align`: release the votes, or take a release, then train on it and seal the run."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privray.data.pair_files import PAIRS, part_files, read_part, write_pairs
from privray.data.selection import PrivatePairs
from privray.data.sources import absolute
from privray.ledger.store import Ledger
from privray.mechanisms.votes import break_ties
from privray.models.source import ModelSource, find_model
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Cost, Receipt, read_receipt
from privray.runtime.console import say, warn
from privray.runtime.errors import InputError
from privray.runtime.home import claim, scratch
from privray.runtime.storage import is_occupied, output_path, require_free, staged
from privray.training.launch import find_workers, launch
from privray.workflows import release
from privray.workflows.charging import Payer, data_digest
from privray.workflows.inputs import PrivateData, Release, open_input
from privray.workflows.options import AlignOptions, flag
from privray.workflows.sealing import inherited_receipts, run_summary, seal_run
from privray.workflows.specs import CONFIG, private_paths, read_spec, record_source, write_spec

if TYPE_CHECKING:
    from privray.training.launch import Workers
    from privray.workflows.training_plan import CheckedModel

# These change how fast a run goes, not what it computes, so a resumed run may change them.
_FREE_ON_RESUME = (
    "workers",
    "row_tokens",
    "activation_checkpointing",
    "checkpoint_every",
    "ledger",
    "resume",
)


def align(data: Any, **options: Any) -> dict[str, Any]:
    """Train `model` on `data`, private pairs or a release, and leave a model, a receipt and a report in `out`."""
    return run(AlignOptions.parse(data=data, **options))


def run(options: AlignOptions, coins: Coins | None = None) -> dict[str, Any]:
    """`coins` is for tests. Left out, the key comes from the operating system."""
    out = output_path(options.out)
    with claim(out) as state, scratch() as temporary:
        if options.resume and is_occupied(out):
            options = _saved_options(options, out)
            if read_receipt(out).base_model is not None:
                say(f"The run in {out} is finished already.")
                return run_summary(out)
            model, workers = _check(options, find_model(options.model, options.revision), set())
            if options.method == "dpo":
                _stage_true_votes(PrivateData.open(options.data, options).read(temporary), state, temporary)
        else:
            if (out / CONFIG).exists() and read_spec(out / CONFIG)[0] == "align" and not (out / "model").exists():
                raise InputError(f"--out {out} holds an unfinished run; add --resume, or name a new folder")
            require_free(out)
            options, model, workers = _begin(options, out, state, temporary, coins)
        _train(options, model, workers, out, state, temporary)
    return run_summary(out)


def _check(
    options: AlignOptions, source: ModelSource, role_orders: set[tuple[str, ...]]
) -> "tuple[CheckedModel, Workers]":
    # Importing torch takes seconds, so it waits until the quick checks have passed.
    from privray.workflows.training_plan import CheckedModel

    return CheckedModel.check(source, options, role_orders), find_workers(options.workers)


def _begin(
    options: AlignOptions, out: Path, state: Path, temporary: Path, coins: Coins | None
) -> "tuple[AlignOptions, CheckedModel, Workers]":
    """Check all that can fail, then pay and make `out` appear with its pairs, receipt and config."""
    source = open_input(options)
    if isinstance(source, Release):
        if options.method == "dpo":
            raise InputError(f"{source.folder} has no true votes for --method dpo; plain DPO on it is --method rr")
    else:
        payer = Payer(Ledger(options.ledger), options.account, out, state)
        payer.precheck(Guarantee(Unit.NONE) if options.method == "dpo" else release.vote_plan(options).guarantee)
    base = find_model(options.model, options.revision)
    inherited_receipts(base)
    if isinstance(source, Release):
        first_part = read_part(part_files(source.pairs)[0])
        role_orders = {tuple(role for role, _ in comparison.prompt) for comparison, _ in first_part}
        count = source.receipt.parameters["pairs"]
    else:
        pairs = source.read(temporary)
        role_orders, count = pairs.snapshot.role_orders, len(pairs)
    model, workers = _check(options, base, role_orders)

    from privray.workflows.training_plan import with_defaults

    options = with_defaults(options, model, count, workers)
    _forget_training(state)
    if isinstance(source, Release):
        release.publish_again(source, options, out, coins)
    elif options.method == "dpo":
        _stage_true_votes(pairs, state, temporary)
        _publish_unprotected(source, pairs, options, payer)
    else:
        release.publish(source, pairs, options, payer, coins)
    return options, model, workers


def _stage_true_votes(pairs: PrivatePairs, state: Path, temporary: Path) -> None:
    """`dpo` trains from the owner's scratch folder, so a resumed run reads the data again."""
    record, digest = state / "data.sha256", data_digest(pairs)
    if record.exists() and record.read_text() != digest:
        raise InputError("the data has changed since this run began, so it cannot be resumed")
    record.write_text(digest)
    # Nothing is claimed for these coins, and they must fall the same way on a resume.
    write_pairs(pairs, break_ties(pairs.snapshot.index["vote"], Coins(b"dpo")), temporary / PAIRS, None)


def _publish_unprotected(data: PrivateData, pairs: PrivatePairs, options: AlignOptions, payer: Payer) -> None:
    release.report_selection(pairs)
    warn("--method dpo is not private: the model may give away any vote and any text.")
    cost = Guarantee(Unit.NONE)
    with payer.paying(pairs, cost, "dpo", None) as (charge, _), staged(payer.out) as stage:
        write_spec(stage, "align", options, record_source(charge.id, data, pairs))
        Receipt(
            **Cost.of(cost).model_dump(),
            mechanism="dpo",
            account=charge.account,
            charge_id=charge.id,
            charged=Cost.of(cost),
            parameters={"pairs": len(pairs)},
            protected="Nothing. This run is not private.",
            not_protected=["The votes, the prompts and the responses: the model and its metrics may reveal any."],
        ).seal(stage)


def _saved_options(options: AlignOptions, out: Path) -> AlignOptions:
    """The options that the run in `out` began with. Any given now must agree with them."""
    command, values = read_spec(out / CONFIG) if (out / CONFIG).exists() else ("", {})
    if command != "align":
        raise InputError(f"--out {out} holds no run to resume")
    now = [absolute(location) for location in options.data]
    values["data"], began_with = now, values["data"]
    # On a machine without the owner's folder the paths cannot be compared. The pairs are in `out` anyway.
    with suppress(InputError):
        values["data"] = private_paths(began_with)
    saved = AlignOptions.parse(**values)
    if saved.data != now:
        raise InputError(f"the run in {out} began with other data; --resume goes on with the same")
    local = Path(options.model).expanduser().resolve()
    same_model = saved.model in (options.model, str(local), str(local / "model"))
    for name in sorted(options.model_fields_set - {*_FREE_ON_RESUME, "data", "out", "revision"}):
        if not (same_model if name == "model" else getattr(options, name) == getattr(saved, name)):
            raise InputError(
                f"the run in {out} began with {flag(name)} {getattr(saved, name)}; --resume cannot change it"
            )
    changes = {name: getattr(options, name) for name in _FREE_ON_RESUME if name in options.model_fields_set}
    return saved.model_copy(update={"workers": None} | changes)


def _train(
    options: AlignOptions, model: "CheckedModel", workers: "Workers", out: Path, state: Path, temporary: Path
) -> None:
    from privray.workflows.training_plan import make_plan

    if options.method == "dpo":
        pairs, flip_probability = temporary / PAIRS, 0.0
    else:
        released = Release.open(out)
        pairs, flip_probability = released.pairs, released.plan.flip_probability
    plan = make_plan(
        options,
        model,
        workers,
        pairs=pairs,
        flip_probability=flip_probability,
        out=out,
        state=state,
        scratch=temporary,
    )
    if not all(stage.output.exists() for stage in plan.stages):
        launch(plan, workers, temporary)
    shutil.rmtree(plan.checkpoints, ignore_errors=True)
    seal_run(out, options, model.source, plan)
    _forget_training(state)


def _forget_training(state: Path) -> None:
    """Drop what only a resume of this very run may use."""
    for name in ("reference.sqlite", "data.sha256"):
        (state / name).unlink(missing_ok=True)
