"""The reward and the prompts of `align --rounds`. Both come from what was published, so neither costs privacy."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from privray.artifacts.publishing import private_questions
from privray.artifacts.releases import Release, holds_pairs
from privray.artifacts.rewards import rewards_begun_with
from privray.data.pair_files import part_files, read_part
from privray.data.prompts import Prompts
from privray.methods import encoder_or_usual
from privray.privacy.receipt import read_receipt
from privray.reward.basis import load_features
from privray.reward.embedding import write_features
from privray.reward.encoder import Describers, LinearScorer
from privray.reward.fit import Rows, SumModel
from privray.reward.linear import REWARDS, Rewards, StartScorer
from privray.runtime.console import say
from privray.runtime.locations import locate, make_folder
from privray.runtime.storage import is_occupied, staged
from privray.workflows.align.options import AlignOptions
from privray.workflows.public_prompts import read_public, require_public

_MOST_DIRECTIONS = 1024


class Judge(NamedTuple):
    """`signal` is how many standard errors the reward's own evidence stood above chance, if that is known."""

    scorer: StartScorer
    signal: float | None
    weight_bytes: int


def open_judge(options: AlignOptions, out: Path, work: Path, scratch: Path) -> Judge:
    """Open the reward that the run in `out` was paid for. For flipped votes, fit one and keep it in `work`."""
    receipt = read_receipt(out)
    signal = receipt.facts.signal.z if receipt.facts.signal else None
    if receipt.facts.reward_model or REWARDS in receipt.files:
        rewards = rewards_begun_with(out, options.encoder)
        return Judge(rewards.scorer(options.seed), 0.0 if receipt.facts.random_reward else signal, rewards.weight_bytes)
    models, folder = Describers.find(encoder_or_usual(options.encoder), options.prior), work / "reward"
    if not is_occupied(folder):
        rewards_found, z = _fit(Release.open(out), models, scratch)
        with staged(folder) as stage:
            rewards_found.save(stage)
            (stage / "signal").write_text(repr(z))
    scorer = partial(LinearScorer, Rewards.load(folder), models, 0)
    return Judge(scorer, float((folder / "signal").read_text()), models.weight_bytes)


def _fit(release: Release, models: Describers, scratch: Path) -> tuple[Rewards, float]:
    say(f"Fitting a reward to the {release.count:,} released votes, with {models.encoder.name}.")
    rows, kept = np.arange(release.count), 1 - 2 * release.flip_probabilities()
    signs = np.array([-1.0 if won else 1.0 for part in part_files(release.pairs) for _, won in read_part(part)])
    with (scratch / "features").open("wb") as file:
        basis = write_features(models, release.pairs, rows, min(float(kept @ kept), _MOST_DIRECTIONS), file)
    features = load_features(scratch / "features", basis.size)
    model = SumModel.of(features, Rows.of(rows, None), 0, release.flip_probability)
    total = (signs.astype(np.float32) @ features).astype(np.float64)
    signal = model.signal(total, has_constant=basis.has_constant)
    return basis.rewards(model.weights(total, basis.blocks), models.default_features()), signal


def given_prompts(options: AlignOptions, charge_id: str | None, folder: Path) -> Prompts | None:
    """Read `--prompts`, and refuse them if the charge protects any."""
    if not options.prompts:
        return None
    make_folder(folder)
    prompts = read_public(options.prompts, None, folder)
    if charge_id:
        require_public(prompts, private_questions(charge_id), is_allowed=options.allow_shared_prompts)
    return prompts


def open_prompts(options: AlignOptions, out: Path, folder: Path) -> Prompts:
    """Read `--prompts`, or else those that were published with the run's release, or with its reward model's."""
    if prompts := given_prompts(options, read_receipt(out).charge_id, folder):
        return prompts
    make_folder(folder)
    release = Release.open(out if holds_pairs(out) else locate(options.data[0]))
    return read_public(str(release.pairs), None, folder)
