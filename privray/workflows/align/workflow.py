"""`privray align` and `fit-reward`: pay, or take a release that was paid for, then train and seal the run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privray.artifacts.charging import Payer, writing
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import inherited_receipts
from privray.artifacts.releases import Release, are_several_releases, holds_pairs, summary
from privray.artifacts.specs import began_in_first_formats, forgotten_by
from privray.data.selection import PrivatePairs
from privray.ledger.opening import open_ledger
from privray.methods import Votes
from privray.models.source import find_model, require_model
from privray.privacy.coins import Coins
from privray.privacy.receipt import read_receipt
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import remove_folder
from privray.runtime.storage import is_occupied, output_path, require_free
from privray.training.data import PrivateVotes, ReleasedVotes, TrainingData
from privray.training.launch import launch
from privray.training.plan import TrainingPlan
from privray.training.sinks import reporting, require_sinks
from privray.training.workers import Workers, choose_workers, this_process
from privray.workflows.align import mixing, true_votes
from privray.workflows.align.options import AlignOptions, TrainingOptions
from privray.workflows.align.resuming import is_unfinished_run, require_paid_for, require_trains_on, saved_options
from privray.workflows.align.sealing import run_summary, seal_run
from privray.workflows.inputs import PrivateData, open_input
from privray.workflows.release import central, publishing, votes

if TYPE_CHECKING:
    from privray.workflows.align.training_plan import CheckedModel

Trainer = Callable[[TrainingPlan], None]

# The methods whose votes are released, and so may have been before.
_PREPARING = {Votes.RELEASED: votes.preparing, Votes.PREDICTED: central.preparing}


def run(options: AlignOptions, coins: Coins | None = None, here: Trainer | None = None) -> dict[str, Any]:
    """`coins` is for tests. Left out, the key comes from the operating system. `here` stands in for Ray Train."""
    out = output_path(options.out)
    require_sinks(options.report_to)
    with writing(out) as state, scratch() as temporary:
        if options.resume and is_occupied(out):
            options = saved_options(options, out)
            if not is_unfinished_run(out):
                say(f"The run in {out} is finished already.")
                return run_summary(out)
            require_paid_for(options, out)
            require_nobody_forgotten(f"the run in {out}", [read_receipt(out)], options.ledger)
            model, workers = _check(options, set(), here)
            forgotten = forgotten_by(read_receipt(out).charge_id)
            secrets = None
            if not holds_pairs(out):
                data = PrivateData.open(options.data, options, first_formats=began_in_first_formats(out))
                secrets = data.without(forgotten).read(temporary)
        else:
            if is_unfinished_run(out):
                raise InputError(f"--out {out} holds an unfinished run; add --resume, or name a new folder")
            require_free(out)
            options, model, workers, secrets = _begin(options, out, state, temporary, coins, here)
        _train(options, model, workers, secrets, out, state, temporary, coins, here)
    return summary(out, read_receipt(out)) if is_unfinished_run(out) else run_summary(out)


def _check(
    options: AlignOptions, role_orders: set[tuple[str, ...]], here: Trainer | None
) -> "tuple[CheckedModel, Workers]":
    base = find_model(options.model, options.revision)
    require_nobody_forgotten(f"model {base.name}", inherited_receipts(base), options.ledger)
    # Importing torch takes seconds, so it waits until the quick checks have passed.
    from privray.workflows.align.training_plan import CheckedModel

    return CheckedModel.check(base, options, role_orders), this_process() if here else choose_workers(options.workers)


def _begin(
    options: AlignOptions, out: Path, state: Path, temporary: Path, coins: Coins | None, here: Trainer | None
) -> "tuple[AlignOptions, CheckedModel, Workers, PrivatePairs | None]":
    """Check all that can fail, then pay and make `out` appear with its receipt, its config and any release."""
    _forget_training(state)
    if are_several_releases(options.data):
        return *_begin_on_releases(mixing.open_several(options), options, out, coins, here), None
    if isinstance(source := open_input(options), Release):
        return *_begin_on_releases([source], options, out, coins, here), None

    options = source.options.suited_to(is_thumbs=source.is_thumbs)
    method, payer = options.privacy_method, Payer(open_ledger(options.ledger), options.account, out, state)
    preparing = _PREPARING.get(method.trains_on, true_votes.preparing)
    payer.precheck(method.rules.cost(options), may_be_free=method.trains_on in _PREPARING and not options.fresh_coins)
    require_model(options.model, options.revision)

    snapshot = source.snapshot_without_forgotten(payer.ledger, payer.account, temporary)
    with preparing(source, snapshot, payer, temporary, coins) as prepared:
        model, workers = _check(options, snapshot.role_orders, here)
        from privray.workflows.align.step_size import Evidence
        from privray.workflows.align.training_plan import with_defaults

        count, evidence = (
            method.rules.public_count(options, prepared.pairs),
            Evidence.of_private(prepared.pairs, options),
        )
        prepared.publish(options := with_defaults(options, model, count, evidence, workers))
    return options, model, workers, None if holds_pairs(out) else prepared.pairs


def _begin_on_releases(
    releases: list[Release], options: AlignOptions, out: Path, coins: Coins | None, here: Trainer | None
) -> "tuple[AlignOptions, CheckedModel, Workers]":
    options = options.suited_to(is_thumbs=releases[0].is_thumbs)
    require_trains_on(options, releases[0])
    for release in releases:
        require_nobody_forgotten(release.folder, [release.receipt], options.ledger)
    require_model(options.model, options.revision)
    model, workers = _check(options, {order for one in releases for order in one.role_orders()}, here)
    from privray.workflows.align.step_size import Evidence
    from privray.workflows.align.training_plan import with_defaults

    count = sum(one.receipt.parameters["pairs"] for one in releases)
    options = with_defaults(options, model, count, Evidence.of_releases(releases, options), workers)
    if len(releases) > 1:
        mixing.publish_mixture(releases, options, out)
    else:
        publishing.publish_again(releases[0], options, out, coins)
    return options, model, workers


def _train(
    options: AlignOptions,
    model: "CheckedModel",
    workers: Workers,
    secrets: PrivatePairs | None,
    out: Path,
    state: Path,
    temporary: Path,
    coins: Coins | None,
    here: Trainer | None,
) -> None:
    from privray.workflows.align.training_plan import make_plan

    if secrets is None:
        released = Release.open(out)
        data: TrainingData = ReleasedVotes(released.pairs, released.flip_probabilities())
    else:
        data = true_votes.prepare(secrets, options, out, state, temporary, coins)
    plan = make_plan(options, model, workers, data, out=out, state=state, scratch=temporary)
    receipt = read_receipt(out).model_dump(mode="json", include={"unit", "epsilon", "delta", "charge_id"})
    settings = options.model_dump(
        include={*TrainingOptions.model_fields, "model"} - {"chat_template"}, exclude_none=True
    )
    steps = sum(stage.steps for stage in plan.stages)
    with reporting(
        options.report_to, plan.metrics_file, settings | receipt, live=not options.protects_text, steps=steps
    ):
        if here:
            here(plan)
        elif plan.stages_left():
            launch(plan, workers, temporary)
    if not is_occupied(plan.stages[-1].output):
        # A silo trains a model that its coordinator publishes.
        return
    remove_folder(plan.checkpoints)
    seal_run(out, options, model.source, plan)
    _forget_training(state)
    if isinstance(data, PrivateVotes):
        true_votes.binding_file(data.budget.charge_id).unlink(missing_ok=True)


def _forget_training(state: Path) -> None:
    """Drop what only a resume of this very run may use."""
    for name in ("reference.sqlite", "data.sha256"):
        (state / name).unlink(missing_ok=True)
