"""`privray align` and `fit-reward`: pay, or take a release that was paid for, then train and seal the run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privray.artifacts.charging import writing
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import inherited_receipts
from privray.artifacts.releases import Release, are_several_releases, holds_pairs, summary
from privray.artifacts.specs import began_in_first_formats, forgotten_by
from privray.data.selection import PrivatePairs
from privray.methods.rules import Workspace, binding_file, released_votes
from privray.models.source import find_model, require_model
from privray.privacy.coins import Coins
from privray.privacy.receipt import read_receipt
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import remove_folder
from privray.runtime.placement import Workers, choose_workers, this_process
from privray.runtime.storage import is_occupied, output_path, require_free
from privray.training.launch import launch
from privray.training.plan import PrivateVotes, TrainingPlan
from privray.training.sinks import reporting, require_sinks
from privray.workflows.align import choosing
from privray.workflows.align.options import AlignOptions, TrainingOptions
from privray.workflows.align.resuming import is_unfinished_run, require_paid_for, require_trains_on, saved_options
from privray.workflows.align.sealing import run_summary, seal_run
from privray.workflows.inputs import PrivateData, open_input
from privray.workflows.release import copying
from privray.workflows.release.paying import open_payer, preparing

if TYPE_CHECKING:
    from privray.workflows.align.training_plan import CheckedModel

Trainer = Callable[[TrainingPlan], None]


def run(options: AlignOptions, coins: Coins | None = None, trainer: Trainer | None = None) -> dict[str, Any]:
    """`coins` is for tests. Left out, the key comes from the operating system. `trainer` stands in for Ray Train."""
    out = output_path(options.out)
    require_sinks(options.report_to)
    with writing(out) as state, scratch() as temporary:
        workspace = Workspace(out, state, temporary, options.ledger, coins)
        if options.resume and is_occupied(out):
            options = saved_options(options, out)
            if not is_unfinished_run(out):
                say(f"The run in {out} is finished already.")
                return run_summary(out)
            require_paid_for(options, out)
            require_nobody_forgotten(f"the run in {out}", [read_receipt(out)], options.ledger)
            model, workers = _check(options, set(), trainer)
            forgotten = forgotten_by(read_receipt(out).charge_id)
            private_pairs = None
            if not holds_pairs(out):
                data = PrivateData.open(options.data, options, first_formats=began_in_first_formats(out))
                private_pairs = data.without(forgotten).read(temporary)
        else:
            if is_unfinished_run(out):
                raise InputError(f"--out {out} holds an unfinished run; add --resume, or name a new folder")
            require_free(out)
            options, model, workers, private_pairs = _begin(options, workspace, trainer)
        _train(options, model, workers, private_pairs, workspace, trainer)
    return summary(out, read_receipt(out)) if is_unfinished_run(out) else run_summary(out)


def _check(
    options: AlignOptions, role_orders: set[tuple[str, ...]], trainer: Trainer | None
) -> "tuple[CheckedModel, Workers]":
    base = find_model(options.model, options.revision)
    require_nobody_forgotten(f"model {base.name}", inherited_receipts(base), options.ledger)
    # Importing torch takes seconds, so it waits until the quick checks have passed.
    from privray.workflows.align.training_plan import CheckedModel

    return CheckedModel.check(base, options, role_orders), this_process() if trainer else choose_workers(
        options.workers
    )


def _begin(
    options: AlignOptions, workspace: Workspace, trainer: Trainer | None
) -> "tuple[AlignOptions, CheckedModel, Workers, PrivatePairs | None]":
    """Check all that can fail, then pay and make `out` appear with its receipt, its config and any release."""
    out, coins = workspace.out, workspace.coins
    _forget_training(workspace.state)
    if are_several_releases(options.data):
        return *_begin_on_releases(copying.open_several(options), options, out, coins, trainer), None
    if isinstance(source := open_input(options), Release):
        return *_begin_on_releases([source], options, out, coins, trainer), None

    source = replace(source, options=source.options.suited_to(is_thumbs=source.is_thumbs))
    payer = open_payer(source.options, workspace)
    require_model(options.model, options.revision)
    snapshot = source.snapshot_without_forgotten(payer.ledger, payer.account, workspace.scratch)
    if choosing.is_open(source.options):
        source = choosing.with_method(source, snapshot, payer)
    options = source.options
    with preparing(source, payer, workspace, snapshot) as prepared:
        model, workers = _check(options, prepared.pairs.snapshot.role_orders, trainer)
        from privray.workflows.align.step_size import Evidence
        from privray.workflows.align.training_plan import with_defaults

        count = options.privacy_method.rules.training_count(options.settings, prepared.pairs)
        evidence = Evidence.of_private(prepared.pairs, options)
        prepared.publish(options := with_defaults(options, model, count, evidence, workers))
    return options, model, workers, None if holds_pairs(out) else prepared.pairs


def _begin_on_releases(
    releases: list[Release], options: AlignOptions, out: Path, coins: Coins | None, trainer: Trainer | None
) -> "tuple[AlignOptions, CheckedModel, Workers]":
    options = options.suited_to(is_thumbs=releases[0].is_thumbs)
    require_trains_on(options, releases[0])
    for release in releases:
        require_nobody_forgotten(release.folder, [release.receipt], options.ledger)
    require_model(options.model, options.revision)
    model, workers = _check(options, {order for one in releases for order in one.role_orders()}, trainer)
    from privray.workflows.align.step_size import Evidence
    from privray.workflows.align.training_plan import with_defaults

    count = sum(one.count for one in releases)
    evidence, has_flips = Evidence.of_releases(releases, options), bool(releases[0].flip_probability)
    options = with_defaults(options, model, count, evidence, workers, has_flips=has_flips)
    if len(releases) > 1:
        copying.publish_mixture(releases, options, out)
    else:
        copying.publish_again(releases[0], options, out, coins)
    return options, model, workers


def _train(
    options: AlignOptions,
    model: "CheckedModel",
    workers: Workers,
    private_pairs: PrivatePairs | None,
    workspace: Workspace,
    trainer: Trainer | None,
) -> None:
    from privray.workflows.align.training_plan import make_plan

    out, state, temporary, rules = workspace.out, workspace.state, workspace.scratch, options.privacy_method.rules
    data = (
        released_votes(out)
        if private_pairs is None
        else rules.training_data(options.settings, private_pairs, workspace)
    )
    plan = make_plan(options, model, workers, data, out=out, state=state, scratch=temporary)
    receipt = read_receipt(out).model_dump(mode="json", include={"unit", "epsilon", "delta", "charge_id"})
    settings = options.model_dump(
        include={*TrainingOptions.model_fields, "model"} - {"chat_template"}, exclude_none=True
    )
    steps = sum(stage.steps for stage in plan.stages)
    with reporting(
        options.report_to, plan.metrics_file, settings | receipt, live=not options.protects_text, steps=steps
    ):
        if trainer:
            trainer(plan)
        elif plan.stages_left():
            launch(plan, workers, temporary)
    if not is_occupied(plan.stages[-1].output):
        # A silo trains a model that its coordinator publishes.
        return
    remove_folder(plan.checkpoints)
    seal_run(out, options, model.source, plan)
    _forget_training(state)
    if isinstance(data, PrivateVotes):
        binding_file(data.budget.charge_id).unlink(missing_ok=True)


def _forget_training(state: Path) -> None:
    """Drop what only a resume of this very run may use."""
    for name in ("reference.sqlite", "data.sha256"):
        (state / name).unlink(missing_ok=True)
