"""`privray synth`: check everything, publish the rewards, and only then generate, which is free."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.charging import writing
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.publishing import private_questions, publish, signer_after
from privray.artifacts.releases import Release, summary
from privray.artifacts.rewards import LinearRewards, RewardRun, rewards_begun_with
from privray.artifacts.specs import record_reuse
from privray.data.prompts import Prompts, prompt_files
from privray.methods.dpprefsyn import DpPrefSyn
from privray.methods.rules import Workspace
from privray.models.source import find_model, require_model
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.receipt import Kind, Receipt, read_receipt
from privray.privacy.risk import as_outcome, hopeless_because
from privray.reward.linear import REWARDS, Rewards
from privray.runtime.console import say, warn
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import copy_file, is_url, remove_folder
from privray.runtime.storage import output_path, require_free
from privray.synthesis.output import SHARDS
from privray.workflows.inputs import PrivateData, open_input, require_pairs
from privray.workflows.options import flag
from privray.workflows.public_prompts import read_public, require_public
from privray.workflows.release.paying import open_payer, pay, preparing
from privray.workflows.resuming import is_same_model, merged, read_saved, was_written_by
from privray.workflows.synth.generating import Generation
from privray.workflows.synth.options import SynthOptions


def run(options: SynthOptions, coins: Coins | None = None) -> dict[str, Any]:
    """`coins` is for tests. Left out, the key comes from the operating system."""
    out = output_path(options.out)
    with writing(out) as state, scratch() as temporary:
        workspace = Workspace(out, state, temporary, options.ledger, coins)
        is_begun = was_written_by("synth", out)
        is_finished = is_begun and read_receipt(out).kind is Kind.SYNTHETIC
        if is_begun and (options.resume or not is_finished):
            options = _saved_options(options, out)
            if is_finished:
                say(f"The pairs in {out} are finished already.")
            else:
                say(f"Going on with the job in {out}, whose rewards are paid for.")
                require_nobody_forgotten(f"the job in {out}", [read_receipt(out)], options.ledger)
                rewards = rewards_begun_with(out, options.encoder, options.data[0])
                prompts = read_public(options.prompts, options.max_prompts, temporary)
                Generation.check(options, prompts).run(out, rewards)
        else:
            require_free(out)
            generation = _begin(options, workspace)
            generation.run(out, rewards_begun_with(out, generation.options.encoder, generation.options.data[0]))
        remove_folder(out / SHARDS)
    receipt = read_receipt(out)
    return (
        summary(out, receipt)
        | as_outcome(hopeless_because(receipt))
        | {"report": str(out / "report.html"), **(receipt.facts.synthesis or {})}
    )


def _begin(options: SynthOptions, workspace: Workspace) -> Generation:
    """Make `out` appear with its rewards, its receipt and its config."""
    if len(options.data) == 1 and (run := RewardRun.find(options.data[0])):
        return _from_reward_model(run, options, workspace)
    source = open_input(options, REWARDS)
    if isinstance(source, PrivateData):
        require_pairs(source, "`privray synth`")
        if options.random_reward:
            raise InputError("--random-reward reads no data and costs nothing; give it a folder that `synth` wrote")
        return _fit(source, workspace)
    prompts = read_public(options.prompts, options.max_prompts, workspace.scratch)
    require_public(prompts, private_questions(source.receipt.charge_id), is_allowed=options.allow_shared_prompts)
    return _from_rewards(source, prompts, options, workspace.out, str(source.folder))


def _from_rewards(source: Release, prompts: Prompts, options: SynthOptions, out: Path, data: str) -> Generation:
    require_nobody_forgotten(source.folder, [source.receipt], options.ledger)
    facts = source.receipt.facts
    fitted = {"delta": source.receipt.delta, "prior": facts.prior and facts.prior.name}
    for name, value in (fitted | {"recipe": facts.recipe, "clusters": facts.clusters}).items():
        if getattr(options, name) not in (None, value):
            raise InputError(f"{source.folder} was fitted with {flag(name)} {value}, which cannot change")
    receipt = LinearRewards.of(source, options.encoder).receipt
    generation = Generation.check(options, prompts)

    def write(stage: Path) -> Receipt:
        if not options.random_reward:
            copy_file(source.folder / REWARDS, stage / REWARDS)
            return receipt
        real = Rewards.load(source.folder)
        vectors = np.random.default_rng(options.seed).normal(size=real.vectors.shape)
        replace(real, vectors=vectors, by_prompt=None).save(stage)
        return receipt.with_facts(receipt.facts | Facts(random_reward=True))

    publish(out, write, signer_after(source.folder, options.ledger, out), partial(generation.describe, data))
    say(f"Nothing is charged: these rewards were paid for at {source.receipt.guarantee}.")
    return generation


def _from_reward_model(run: RewardRun, options: SynthOptions, workspace: Workspace) -> Generation:
    receipt = run.receipt
    if unusable := options.given("encoder", "prior", "recipe", "clusters", "random_reward", *options.private_only()):
        raise InputError(f"{flag(unusable[0])} is for DPPrefSyn, but {run.folder} is a reward model")
    for name in ("epsilon", "delta", "account"):
        if getattr(options, name) not in (None, getattr(receipt, name)):
            raise InputError(f"{run.folder} was paid for already, at {receipt.guarantee}; leave out {flag(name)}")
    require_nobody_forgotten(run.folder, [run.run], options.ledger)
    if not receipt.is_private:
        warn(f"{run.folder} is not private, or comes from a model that is not, so the pairs will not be.")
    prompts = read_public(options.prompts, options.max_prompts, workspace.scratch)
    require_public(prompts, private_questions(receipt.charge_id), is_allowed=options.allow_shared_prompts)
    generation, sign = Generation.check(options, prompts), signer_after(run.model.folder, options.ledger, workspace.out)
    publish(workspace.out, lambda _: receipt, sign, partial(generation.describe, str(run.folder)))
    say(f"Nothing is charged: the pairs have the reward model's guarantee, {receipt.guarantee}.")
    return generation


def _fit(data: PrivateData[SynthOptions], workspace: Workspace) -> Generation:
    options, payer = data.options, open_payer(data.options, workspace)
    prompts = read_public(options.prompts, options.max_prompts, workspace.scratch)
    if {file.uri for file in data.files} & {file.uri for file in prompt_files(options.prompts)}:
        raise InputError("--prompts names the private data; prompts are published verbatim, so give public ones")
    require_model(options.settings.encoder_name, None)
    if not is_url(options.generator):
        require_model(options.generator, options.revision)
    # The private text is not kept while responses are generated.
    with scratch() as private, preparing(data, payer, inner := replace(workspace, scratch=private)) as prepared:
        require_public(prompts, prepared.pairs.snapshot.question_keys, is_allowed=options.allow_shared_prompts)
        if earlier := prepared.reused:
            say(f"These rows were paid for before, so the rewards in {earlier.folder} are used again.")
            reference = record_reuse(earlier.receipt.charge_id, data.locations, prepared.pairs)
            return _from_rewards(earlier, prompts, options, payer.out, reference)
        defaults = dict(zip(("recipe", "clusters"), DpPrefSyn.recipe_and_clusters(options.settings), strict=True))
        encoder = {"encoder": find_model(options.settings.encoder_name).name}
        generation = Generation.check(options.model_copy(update=defaults | encoder), prompts)
        pay(data, prepared.pairs, payer, inner, generation.options, generation.describe)
    return generation


def _saved_options(options: SynthOptions, out: Path) -> SynthOptions:
    """The prompts and the encoder may have moved, since they are known by their digests."""
    saved = read_saved(options, out).model_copy(update={"max_actors": None})
    is_same_url = options.generator.rstrip("/").removesuffix("/chat/completions") in (
        saved.generator,
        saved.generator.removesuffix("/v1"),
    )
    agreeing = {"generator"} if is_same_url or is_same_model(options.generator, saved.generator) else set()
    return merged(options, saved, out, agreeing, movable={"prompts", "encoder"})
