"""`privray align` and `fit-reward`: pay, or take a release that was paid for, then train and seal the run."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from privray.artifacts.charging import writing
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import inherited_receipts
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import Release, are_several_releases, holds_pairs, summary
from privray.artifacts.rewards import RewardRun
from privray.artifacts.specs import began_in_first_formats, forgotten_by, write_spec
from privray.data.pair_files import part_files, read_part
from privray.data.selection import PrivatePairs
from privray.data.snapshot import SAMPLED_PAIRS, sample_of
from privray.methods.rules import Workspace, binding_file, released_votes
from privray.models.source import find_model, require_model
from privray.privacy.coins import Coins
from privray.privacy.receipt import Receipt, read_receipt
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import remove_folder
from privray.runtime.placement import Workers, choose_workers, this_process
from privray.runtime.storage import is_occupied, output_path, require_free, write_atomically
from privray.training.launch import launch
from privray.training.plan import PrivateVotes, TrainingPlan
from privray.training.progress import read_metrics
from privray.training.sinks import reporting, require_sinks
from privray.workflows.align import choosing
from privray.workflows.align.options import AlignOptions, TrainingOptions
from privray.workflows.align.resuming import is_unfinished_run, require_paid_for, require_trains_on, saved_options
from privray.workflows.align.sealing import run_summary, seal_run
from privray.workflows.inputs import PrivateData, open_input
from privray.workflows.options import flag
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
            if not (holds_pairs(out) or options.rounds):
                data = PrivateData.open(options.data, options, first_formats=began_in_first_formats(out))
                private_pairs = data.without(forgotten).read(temporary)
        else:
            if is_unfinished_run(out):
                raise InputError(f"--out {out} holds an unfinished run; add --resume, or name a new folder")
            require_free(out)
            options, model, workers, private_pairs = _begin(options, workspace, trainer)
        if options.rounds:
            _train_in_rounds(options, model, workers, workspace, trainer)
        else:
            _train(options, model, workers, private_pairs, workspace, trainer)
    return summary(out, read_receipt(out)) if is_unfinished_run(out) else run_summary(out)


def _check(
    options: AlignOptions, role_orders: set[tuple[str, ...]], trainer: Trainer | None
) -> "tuple[CheckedModel, Workers]":
    base = find_model(options.model, options.revision)
    require_nobody_forgotten(f"model {base.name}", inherited_receipts(base), options.ledger)
    # Importing torch takes seconds, so it waits until the quick checks have passed.
    from privray.workflows.align.training_plan import CheckedModel

    model = CheckedModel.check(base, options, role_orders)
    return model, this_process() if trainer else choose_workers(options.workers)


def _begin(
    options: AlignOptions, workspace: Workspace, trainer: Trainer | None
) -> "tuple[AlignOptions, CheckedModel, Workers, PrivatePairs | None]":
    """Check all that can fail, then pay and make `out` appear with its receipt, its config and any release."""
    out = workspace.out
    _forget_training(workspace.state)
    if options.rounds and len(options.data) == 1 and (reward := RewardRun.find(options.data[0])):
        return *_begin_on_a_reward_model(reward, options, workspace, trainer), None
    if are_several_releases(options.data):
        return *_begin_on_releases(copying.open_several(options), options, workspace, trainer), None
    if isinstance(source := open_input(options), Release):
        return *_begin_on_releases([source], options, workspace, trainer), None

    suited = (
        source.options.suited_to(is_thumbs=source.is_thumbs) if source.has_votes else source.options.with_objective()
    )
    source = replace(source, options=suited)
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

        _require_answerable(options, model, None, workspace)
        if not options.rounds:
            model.require_distinct(sample_of(snapshot, prepared.pairs.kept, SAMPLED_PAIRS), len(prepared.pairs))
        count = options.privacy_method.rules.training_count(options.settings, prepared.pairs)
        evidence = Evidence.of_private(prepared.pairs, options)
        prepared.publish(options := with_defaults(options, model, count, evidence, workers))
    return options, model, workers, None if holds_pairs(out) else prepared.pairs


def _begin_on_releases(
    releases: list[Release], options: AlignOptions, workspace: Workspace, trainer: Trainer | None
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
    if not options.rounds:
        model.require_distinct((text for text, _ in read_part(part_files(releases[0].pairs)[0])), count)
    evidence, has_flips = Evidence.of_releases(releases, options), bool(releases[0].flip_probability)
    options = with_defaults(options, model, count, evidence, workers, has_flips=has_flips)
    _require_answerable(options, model, releases[0].receipt.charge_id, workspace)
    if len(releases) > 1:
        copying.publish_mixture(releases, options, workspace.out)
    else:
        copying.publish_again(releases[0], options, workspace.out, workspace.coins)
    return options, model, workers


def _begin_on_a_reward_model(
    reward: RewardRun, options: AlignOptions, workspace: Workspace, trainer: Trainer | None
) -> "tuple[AlignOptions, CheckedModel, Workers]":
    if given := options.given("method", "epsilon", "account", "encoder", "prior", *options.private_only()):
        raise InputError(f"{reward.folder} is a reward model that was paid for already; leave out {flag(given[0])}")
    if not (options.prompts or holds_pairs(reward.folder)):
        raise InputError(f"{reward.folder} publishes no prompts, so --rounds needs --prompts, which must be public")
    require_nobody_forgotten(reward.folder, [reward.run], options.ledger)
    model, workers = _check(options := options.suited_to(is_thumbs=False), set(), trainer)
    from privray.workflows.align.step_size import Evidence
    from privray.workflows.align.training_plan import with_defaults

    options = with_defaults(options, model, 0, Evidence(), workers, has_flips=False)
    _require_answerable(options, model, reward.run.charge_id, workspace)
    say(f"Nothing is charged: the run has its reward model's guarantee, {reward.run.guarantee}.")

    def describe(stage: Path, _: Receipt) -> None:
        write_spec(stage, options.command, options, str(reward.folder))

    publish(
        workspace.out, lambda _: reward.receipt, signer_after(reward.folder, options.ledger, workspace.out), describe
    )
    return options, model, workers


def _require_answerable(
    options: AlignOptions, model: "CheckedModel", charge_id: str | None, workspace: Workspace
) -> None:
    """Try what the rounds will need, before anything is spent or written."""
    if not options.rounds:
        return
    from privray.workflows.align.rewarding import given_prompts
    from privray.workflows.align.rounds import generator_for

    prompts = given_prompts(options, charge_id, workspace.scratch / "tried")
    generator_for(model.source, options).require_usable(prompts.shortest if prompts else [(("user", "Hello."),)])


def _train_in_rounds(
    options: AlignOptions, model: "CheckedModel", workers: Workers, workspace: Workspace, trainer: Trainer | None
) -> None:
    from privray.workflows.align import rewarding, rounds

    out, temporary = workspace.out, workspace.scratch
    # It tells the verdict how sure the reward was, and outlasts the rounds' own folder.
    signal = workspace.state / "signal.json"
    if not is_occupied(out / "model"):
        judge = rewarding.open_judge(options, out, out / rounds.ROUNDS, temporary)
        write_atomically(signal, json.dumps(judge.signal))
        prompts = rewarding.open_prompts(options, out, temporary / "prompts")
        train = partial(_launch, workers, workspace, trainer)
        with _reporting(options, out, 0):
            rounds.Rounds(options, model, workers, judge, prompts, out, temporary, train).run()
    remove_folder(out / rounds.ROUNDS)
    facts = {"signal": json.loads(signal.read_bytes()) if signal.exists() else None}
    seal_run(out, options, model.source, {out / "model": len(read_metrics(out / "metrics.jsonl"))}, facts)
    _forget_training(workspace.state)


def _launch(workers: Workers, workspace: Workspace, trainer: Trainer | None, plan: TrainingPlan) -> None:
    if trainer:
        trainer(plan)
    elif plan.stages_left():
        launch(plan, workers, workspace.scratch, workspace.out)


def _reporting(options: AlignOptions, out: Path, steps: int) -> AbstractContextManager[None]:
    receipt = read_receipt(out).model_dump(mode="json", include={"unit", "epsilon", "delta", "charge_id"})
    names = {*TrainingOptions.model_fields, "model"} - {"chat_template"}
    settings = options.model_dump(include=names, exclude_none=True) | receipt
    return reporting(options.report_to, out / "metrics.jsonl", settings, live=not options.protects_text, steps=steps)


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
    with _reporting(options, out, sum(stage.steps for stage in plan.stages)):
        _launch(workers, workspace, trainer, plan)
    if not is_occupied(plan.stages[-1].output):
        # A silo trains a model that its coordinator publishes.
        return
    remove_folder(plan.checkpoints)
    facts = {} if plan.has_secret_text else {"pairs_trained_on": len(plan.train_rows)}
    seal_run(out, options, model.source, {stage.output: stage.steps for stage in plan.stages}, facts)
    _forget_training(state)
    if isinstance(data, PrivateVotes):
        binding_file(data.budget.charge_id).unlink(missing_ok=True)


def _forget_training(state: Path) -> None:
    """Drop what only a resume of this very run may use."""
    for name in ("reference.sqlite", "data.sha256", "signal.json"):
        (state / name).unlink(missing_ok=True)
