"""`privray synth`: check everything, publish the rewards, and only then generate, which is free."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.charging import Payer, data_in_turn, writing
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.releases import Release, summary
from privray.artifacts.signing import signer_after
from privray.artifacts.specs import record_reuse, record_source, write_spec
from privray.artifacts.vote_index import index_people
from privray.data.files.sources import absolute
from privray.data.prompts import Prompts, prompt_files, read_prompts
from privray.data.snapshot import Keys
from privray.ledger.opening import open_ledger
from privray.mechanisms.dpprefsyn.plan import MECHANISM
from privray.mechanisms.dpprefsyn.recipes import FEATURES
from privray.methods import DPPREFSYN
from privray.models.encoder import Encoder
from privray.models.rewards import REWARDS, Rewards
from privray.models.source import find_model, require_model
from privray.privacy.coins import Coins
from privray.privacy.receipt import Receipt, Sign, read_receipt
from privray.privacy.worth import as_outcome, hopeless_because
from privray.runtime.console import say, warn
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import copy_file, is_url, remove_folder
from privray.runtime.storage import output_path, require_free, staged
from privray.synthesis.output import SHARDS, ShardStore
from privray.workflows.inputs import PrivateData, open_input, require_pairs
from privray.workflows.options import DEFAULT_ENCODER, flag
from privray.workflows.release.earlier import same_payment
from privray.workflows.resuming import is_same_model, merged, read_saved, was_written_by
from privray.workflows.synth import fit_rewards, private_prompts
from privray.workflows.synth.generating import Generation
from privray.workflows.synth.options import SynthOptions
from privray.workflows.synth.paid_rewards import LinearRewards, PaidRewards, RewardRun


def run(options: SynthOptions, coins: Coins | None = None) -> dict[str, Any]:
    """`coins` is for tests. Left out, the key comes from the operating system."""
    out = output_path(options.out)
    with writing(out) as state:
        is_begun = was_written_by("synth", out)
        is_finished = is_begun and "synthesis" in read_receipt(out).parameters
        if is_begun and (options.resume or not is_finished):
            options = _saved_options(options, out)
            if is_finished:
                say(f"The pairs in {out} are finished already.")
            else:
                say(f"Going on with the job in {out}, whose rewards are paid for.")
                require_nobody_forgotten(f"the job in {out}", [read_receipt(out)], options.ledger)
                rewards = _rewards_of(out, options)
                Generation.check(options, _prompts(options)).run(out, rewards)
        else:
            require_free(out)
            generation = _begin(options, out, state, coins)
            generation.run(out, _rewards_of(out, generation.options))
        remove_folder(out / SHARDS)
    receipt = read_receipt(out)
    return (
        summary(out, receipt)
        | as_outcome(hopeless_because(receipt))
        | {"report": str(out / "report.html"), **receipt.parameters["synthesis"]}
    )


def _rewards_of(out: Path, options: SynthOptions) -> PaidRewards:
    """Those that the receipt in `out` names. Linear rewards are in `out`, and a reward model stays where it is."""
    if (named := read_receipt(out).parameters.get("reward_model")) is None:
        return LinearRewards.of(Release.open(out, REWARDS), options.encoder)
    run = RewardRun.find(options.data[0])
    if run is None or (run.model.revision, run.run.charge_id) != (named["revision"], read_receipt(out).charge_id):
        raise InputError(f"{options.data[0]} is no longer the reward model that the job in {out} began with")
    return run


def _prompts(options: SynthOptions) -> Prompts:
    try:
        prompts = read_prompts(options.prompts, options.max_prompts)
    except InputError as error:
        # That flag maps the private data's columns.
        raise InputError(f"--prompts {error}".removesuffix(", or see --columns")) from None
    say(f"Read {len(prompts.conversations):,} prompts.")
    for reason, count in prompts.skipped.items():
        say(f"  Left out {count:,} because {reason}.")
    return prompts


def _begin(options: SynthOptions, out: Path, state: Path, coins: Coins | None) -> Generation:
    """Make `out` appear with its rewards, its receipt and its config."""
    if len(options.data) == 1 and (run := RewardRun.find(options.data[0])):
        return _from_reward_model(run, options, out)
    source = open_input(options, REWARDS)
    if isinstance(source, PrivateData):
        require_pairs(source, "`privray synth`")
        if options.random_reward:
            raise InputError("--random-reward reads no data and costs nothing; give it a folder that `synth` wrote")
        return _fit(source, Payer(open_ledger(options.ledger), options.account, out, state), coins)
    prompts = _prompts(options)
    _require_public(prompts, private_prompts.remembered(source.receipt.charge_id), options)
    return _from_rewards(source, prompts, options, out, str(source.folder))


def _require_public(prompts: Prompts, private: Keys, options: SynthOptions) -> None:
    if not options.allow_shared_prompts:
        private_prompts.require_public(prompts.conversations, private)


def _from_rewards(source: Release, prompts: Prompts, options: SynthOptions, out: Path, data: str) -> Generation:
    plan = DPPREFSYN.rules.plan_of(source.receipt)
    require_nobody_forgotten(source.folder, [source.receipt], options.ledger)
    for name in ("delta", "recipe", "clusters"):
        if getattr(options, name) not in (None, getattr(plan, name)):
            raise InputError(f"{source.folder} was fitted with {flag(name)} {getattr(plan, name)}, which cannot change")
    rewards = LinearRewards.of(source, options.encoder)
    generation = Generation.check(options, prompts)
    with staged(out) as stage:
        copy_file(source.folder / REWARDS, stage / REWARDS)
        receipt, sign = rewards.receipt, signer_after(source.folder, options.ledger, out)
        if options.random_reward:
            real = Rewards.load(source.folder)
            replace(real, vectors=np.random.default_rng(options.seed).normal(size=real.vectors.shape)).save(stage)
            receipt = receipt.model_copy(update={"parameters": receipt.parameters | {"random_reward": True}})
        _describe(stage, generation, generation.options, receipt, data, sign)
    say(f"Nothing is charged: these rewards were paid for at {source.receipt.guarantee}.")
    return generation


def _from_reward_model(run: RewardRun, options: SynthOptions, out: Path) -> Generation:
    receipt = run.receipt
    if unusable := options.given("encoder", "recipe", "clusters", "random_reward", *options.private_only()):
        raise InputError(f"{flag(unusable[0])} is for DPPrefSyn, but {run.folder} is a reward model")
    for name in ("epsilon", "delta", "account"):
        if getattr(options, name) not in (None, getattr(receipt, name)):
            raise InputError(f"{run.folder} was paid for already, at {receipt.guarantee}; leave out {flag(name)}")
    require_nobody_forgotten(run.folder, [run.run], options.ledger)
    if not receipt.is_private:
        warn(f"{run.folder} is not private, or comes from a model that is not, so the pairs will not be.")
    prompts = _prompts(options)
    _require_public(prompts, private_prompts.remembered(receipt.charge_id), options)
    generation = Generation.check(options, prompts)
    with staged(out) as stage:
        sign = signer_after(run.model.folder, options.ledger, out)
        _describe(stage, generation, generation.options, receipt, str(run.folder), sign)
    say(f"Nothing is charged: the pairs have the reward model's guarantee, {receipt.guarantee}.")
    return generation


def _fit(data: PrivateData[SynthOptions], payer: Payer, coins: Coins | None) -> Generation:
    options = data.options
    payer.precheck(DPPREFSYN.rules.cost(options), may_be_free=not options.fresh_coins)
    prompts = _prompts(options)
    if {file.uri for file in data.files} & {file.uri for file in prompt_files(options.prompts)}:
        raise InputError("--prompts names the private data; prompts are published verbatim, so give public ones")
    for model in (options.encoder or DEFAULT_ENCODER, options.generator):
        if not is_url(model):
            require_model(model, None if model != options.generator else options.revision)
    with scratch() as temporary, ExitStack() as held:
        pairs = data.select(data.snapshot_without_forgotten(payer.ledger, payer.account, temporary))
        _require_public(prompts, questions := private_prompts.question_keys(pairs.snapshot.questions()), options)

        held.enter_context(data_in_turn(pairs.snapshot))
        inputs = fit_rewards.inputs_of(pairs, options)
        if earlier := same_payment(data, pairs, payer, MECHANISM, inputs, REWARDS):
            say(f"These rows were paid for before, so the rewards in {earlier.folder} are used again.")
            reference = record_reuse(earlier.receipt.charge_id, data.locations, pairs)
            return _from_rewards(earlier, prompts, options, payer.out, reference)

        data.settle_doubts(pairs)
        encoder = find_model(options.encoder or DEFAULT_ENCODER)
        generation, plan = Generation.check(options, prompts), DPPREFSYN.rules.plan(options, pairs)
        Encoder(encoder, FEATURES[plan.recipe], may_use_gpu=False)
        settings = {"encoder": encoder.name, "recipe": plan.recipe, "clusters": plan.clusters}
        with (
            fit_rewards.fitted(pairs, plan, encoder, payer, temporary, coins, on_gpus=generation.has_gpus) as (
                rewards,
                receipt,
            ),
            staged(payer.out) as stage,
        ):
            rewards.save(stage)
            reference = record_source(receipt.charge_id, data.locations, pairs, inputs)
            index_people(receipt.charge_id, pairs, data.index_settings)
            private_prompts.remember(receipt.charge_id, questions)
            _describe(stage, generation, generation.options.model_copy(update=settings), receipt, reference, payer.sign)
    return generation


def _describe(
    stage: Path, generation: Generation, options: SynthOptions, receipt: Receipt, data: str, sign: Sign | None
) -> None:
    write_spec(stage, "synth", options.model_copy(update={"prompts": absolute(options.prompts)}), data)
    receipt.seal(stage, sign=sign)
    ShardStore.create(stage, len(generation.prompts.conversations), generation.inputs)


def _saved_options(options: SynthOptions, out: Path) -> SynthOptions:
    """The prompts and the encoder may have moved, since they are known by their digests."""
    saved = read_saved(options, out).model_copy(update={"max_actors": None})
    is_same_url = options.generator.rstrip("/").removesuffix("/chat/completions") in (
        saved.generator,
        saved.generator.removesuffix("/v1"),
    )
    agreeing = {"generator"} if is_same_url or is_same_model(options.generator, saved.generator) else set()
    return merged(options, saved, out, agreeing, movable={"prompts", "encoder"})
