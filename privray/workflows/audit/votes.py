"""`privray audit votes`: how much of its votes a model has memorized, and a lower bound on ε from canaries."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.artifacts.releases import PredictedRelease, Release
from privray.artifacts.specs import CONFIG, read_spec
from privray.auditing import attacks
from privray.auditing.canaries import (
    GUESSES,
    as_rows,
    judge_guesses,
    make_canaries,
    sample_rows,
    sum_margins,
    write_rows,
)
from privray.data.pair_files import PAIRS, part_files, read_part
from privray.data.pairs import Comparison
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import Trained
from privray.mechanisms.central import CentralPlan
from privray.methods import DPPREFSYN, Votes
from privray.methods.rules import Workspace
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee, Unit, as_typed
from privray.privacy.receipt import Cost, Receipt, has_receipt, read_receipt
from privray.reports.pages import save_findings
from privray.reward.encoder import Describers
from privray.reward.linear import Rewards
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import as_place, locate
from privray.runtime.tasks import placed
from privray.workflows.align.options import AlignOptions, TrainingOptions
from privray.workflows.audit import trials
from privray.workflows.audit.options import VoteAuditOptions
from privray.workflows.inputs import PrivateData, require_pairs
from privray.workflows.measuring.options import RewardOptions
from privray.workflows.measuring.samples import data_behind, read_both, read_held_out, read_sample
from privray.workflows.options import ReadingOptions, UnitOptions, flag
from privray.workflows.release import workflow as release
from privray.workflows.release.options import ReleaseOptions
from privray.workflows.release.paying import open_payer, pay
from privray.workflows.synth.options import SynthOptions

Margins = dict[str, NDArray[np.float64]]
_SUM = "noisy sum"
_TRAINING, _FITTING = {*TrainingOptions.model_fields, "model"} - {"method"}, set(RewardOptions.model_fields)


def run(options: VoteAuditOptions, coins: Coins | None = None) -> dict[str, Any]:
    """`coins` is for tests."""
    folder = as_place(options.target[0])
    with scratch() as temporary:
        if folder and has_receipt(folder):
            data, found = _of_run(folder, options, temporary, coins)
        else:
            if options.data:
                raise InputError(f"--data is for a run, and {options.target[0]} is not one")
            data = PrivateData.open(options.target, options)
            found = _try(data, data.options, temporary, coins, with_memorization=True)
    broken = [name for name, attack in found.get("attacks", {}).items() if attack["disproves_claim"]]
    problems = [f"the {name} gives away more votes than its ε allows" for name in broken]
    return save_findings("audit votes", {"ok": not problems, "problems": problems, **found}, data=data.locations)


def _of_run(
    folder: Path, options: VoteAuditOptions, temporary: Path, coins: Coins | None
) -> tuple[PrivateData, dict[str, Any]]:
    receipt = read_receipt(folder)
    if not receipt.base_model or not (folder / CONFIG).exists():
        raise InputError(f"{folder} is not a finished run; to try a mechanism, give the private data and --epsilon")
    if given := options.given(*_TRAINING, *_FITTING, "method", "epsilon"):
        raise InputError(f"{flag(given[0])} is for trying a mechanism on data; a run has its own")
    data = data_behind(folder, options.data, options)
    samples = read_both(folder, data, options.held_out, options.max_pairs, temporary)
    model = Trained.open(folder)
    found = {
        "target": str(folder),
        **_claim(receipt),
        **attacks.memorization(*map(model.margins, samples)),
    }
    if options.canaries:
        if receipt.mechanism == DPPREFSYN.name:
            plan = DPPREFSYN.rules.plan_of(receipt)
            values = {"recipe": plan.recipe, "clusters": plan.clusters}
        else:
            values = {name: value for name, value in read_spec(folder / CONFIG)[1].items() if name in _TRAINING}
        if encoder := receipt.facts.encoder:
            values |= {"encoder": encoder.name, "delta": receipt.delta, "loss": None, "denoise": None}
            values |= {"prior": receipt.facts.prior and receipt.facts.prior.name}
            values |= {"editions": receipt.facts.editions if receipt.facts.editions > 1 else None}
        values |= data.options.model_dump(include=set(UnitOptions.model_fields))
        again = options.model_copy(update=values | {"method": receipt.mechanism, "epsilon": receipt.epsilon})
        found = _try(data, again, temporary / "again", coins, with_memorization=False) | found
    return data, found


def _try(
    data: PrivateData, options: VoteAuditOptions, folder: Path, coins: Coins | None, *, with_memorization: bool
) -> dict[str, Any]:
    """Run the mechanism on the data and some canaries, and guess the canaries' votes from what it gives out."""
    is_release = _require_suitable(options)
    if options.method == DPPREFSYN.name:
        require_pairs(data, f"--method {options.method}")
    method = options.privacy_method
    is_predicted = method.trains_on is Votes.PREDICTED
    is_flipped_release = is_release and not is_predicted
    count = (20_000 if is_flipped_release else 500) if options.canaries is None else options.canaries
    guesses = options.guesses or (count + 1) // 2
    if guesses > count or (is_release and not count):
        raise InputError(f"--canaries {count} is too few for {max(guesses, 1)} guess(es)")
    whole, unseen = read_sample(data, folder / "data"), None
    if with_memorization and not is_release:
        whole, unseen = _hold_out(whole, options, folder)
    texts, second_won = make_canaries(count, coins or Coins(), is_thumbs=data.is_thumbs)
    rows = list(as_rows(texts, second_won.tolist(), (f"canary {n}" for n in range(count))))
    file, out = write_rows(folder / "data.jsonl", chain(sample_rows(whole), rows)), folder / "out"
    values = {"data": file, "out": str(out), "epsilon": options.epsilon, **trials.AS_WRITTEN}
    if options.by_person:
        values |= {"annotator_column": "person", "max_per_annotator": options.max_per_annotator}
    if is_predicted:
        values |= options.model_dump(include={"method", *method.own_options})
    what = "thumbs" if data.is_thumbs else "pairs"
    say(f"Trying {options.method} on {len(whole):,} {what} and {count:,} canaries. Nothing is charged, or kept.")
    margins: Margins = {}
    if is_release:
        with trials.off_the_books(folder):
            release.run(ReleaseOptions.parse(**values), coins)
        receipt = read_receipt(out)
    elif options.method == DPPREFSYN.name:
        fit = SynthOptions.parse(
            **values, **options.model_dump(include={*_FITTING, "delta"}), prompts="-", generator="-"
        )
        receipt, measure = _fit_rewards(fit, folder, coins)
    else:
        training = AlignOptions.parse(**trials.training_values(options) | values | {"validation_pairs": 0})
        job = partial(trials.train, training, folder, coins)
        job() if (training.workers or 1) > 1 else placed([job])
        receipt, measure = read_receipt(out), Trained.open(out).margins
    if count and (out / PAIRS).is_dir():
        margins["release"] = _released_margins(out, texts, second_won)
    # Each flipped vote is as sure as the next, so all are guessed.
    tries = {"release": guesses if is_predicted else count, _SUM: GUESSES}
    if count and isinstance(plan := method.rules.plan_of(receipt), CentralPlan):
        margins[_SUM] = sum_margins(plan, coins or Coins())
    if count and not is_release:
        canaries = PrivateData.open([write_rows(folder / "canaries.jsonl", rows)], ReadingOptions.parse())
        margins["rewards" if options.method == DPPREFSYN.name else "model"] = measure(
            read_sample(canaries, folder / "canaries")
        )
    claim = _claim_for_a_vote(receipt)
    found = {
        "target": data.locations[0],
        **_claim(receipt),
        "confidence": options.confidence,
        "attacks": {
            name: judge_guesses(own, tries.get(name, guesses), claim, options.confidence)
            for name, own in margins.items()
        },
    }
    if unseen:
        samples = (sample.decided().at_most(options.max_pairs) for sample in (whole, unseen))
        found |= attacks.memorization(*map(measure, samples))
    return found


def _released_margins(out: Path, texts: list[Comparison], second_won: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Give margins that are positive where the release has a canary's true vote, and larger where it is surer."""
    rows = [row for part in part_files(out / PAIRS) for row in read_part(part)]
    opened = Release.open(out)
    sureness = opened.soft_labels() - 0.5 if isinstance(opened, PredictedRelease) else np.ones(len(rows))
    for_second = {text[:3]: sure if won else -sure for (text, won), sure in zip(rows, sureness, strict=True)}
    return np.array([for_second[text[:3]] for text in texts]) * np.where(second_won, 1, -1)


def _require_suitable(options: VoteAuditOptions) -> bool:
    """Give whether it is the release alone that is audited."""
    is_release = options.method != DPPREFSYN.name and not options.model
    if is_release and options.privacy_method.trains_on not in (Votes.RELEASED, Votes.PREDICTED):
        raise InputError(f"--method {options.method} releases nothing but a model; give --model")
    if options.method == DPPREFSYN.name:
        unusable = _TRAINING - {"delta"} | {"editions"}
    else:
        unusable = _FITTING | {"editions"} | ({*_TRAINING, "held_out", "guesses"} if is_release else set())
    if options.privacy_method.trains_on is Votes.PREDICTED:
        unusable -= {*options.privacy_method.own_options, "guesses"}
    if given := options.given(*sorted(unusable)):
        raise InputError(f"{flag(given[0])} has no part in an audit of {'a release' if is_release else options.method}")
    if not options.epsilon and options.privacy_method.is_private:
        raise InputError("--epsilon is required, unless the method is dpo")
    return is_release


def _hold_out(whole: Sample, options: VoteAuditOptions, folder: Path) -> tuple[Sample, Sample]:
    keys = whole.keys()
    if options.held_out:
        unseen = read_held_out(options.held_out, options, folder / "held-out", "thumbs" if whole.is_thumbs else "pairs")
        unseen = unseen.where(~np.isin(unseen.keys(), keys))
    else:
        # Rows are in the order of their text's hash, so these are a random fifth.
        is_held = np.isin(keys, keys[len(keys) - min(len(keys) // 5, options.max_pairs) :])
        whole, unseen = whole.where(~is_held), whole.where(is_held)
    if min(len(whole.decided()), len(unseen.decided())) < 2:
        raise InputError("there are too few pairs, in training and out of it, to compare")
    return whole, unseen


def _fit_rewards(options: SynthOptions, folder: Path, coins: Coins | None) -> tuple[Receipt, Any]:
    models = Describers.find(options.settings.encoder_name, options.prior)
    with trials.off_the_books(folder), scratch() as temporary:
        data, workspace = (
            PrivateData.open(options.data, options),
            Workspace(locate(options.out), folder, temporary, None, coins),
        )
        receipt = pay(data, data.read(temporary), open_payer(options, workspace), workspace, data.options)
    rewards = Rewards.load(workspace.out)
    return receipt, lambda sample: placed([partial(attacks.reward_margins, rewards, models, sample)])[0]


def _claim_for_a_vote(receipt: Receipt) -> Guarantee | None:
    """A canary is one vote, by a person who gave no other. Under a cap, that has its share of the person's ε."""
    if receipt.unit == Unit.ANNOTATOR_VOTES and (cap := receipt.facts.max_per_annotator):
        return Guarantee(Unit.VOTE, as_typed((receipt.epsilon or 0) / cap))
    return receipt.guarantee.as_unit(Unit.VOTE)


def _claim(receipt: Receipt) -> dict[str, Any]:
    claim = _claim_for_a_vote(receipt)
    return {
        **receipt.model_dump(mode="json", include={"mechanism", "unit", "epsilon", "delta"}),
        "claim_for_a_vote": claim and Cost.of(claim).model_dump(mode="json"),
    }
