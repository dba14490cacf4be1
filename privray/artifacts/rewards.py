"""Rewards that were paid for, and so score any text for free: linear ones, or a reward model."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from privray.artifacts.lineage import inherited_receipts
from privray.artifacts.releases import Release
from privray.mechanisms.dpprefsyn.plan import SynthesisPlan
from privray.models.source import ModelSource, find_model
from privray.privacy.facts import Facts, ModelName, Signal
from privray.privacy.guarantee import Unit
from privray.privacy.receipt import BY_REWARD_MODEL, DPPREFSYN, Claim, Receipt, has_receipt, read_receipt
from privray.reward.encoder import Describers, LinearScorer
from privray.reward.linear import REWARDS, Rewards, Scorer, StartScorer
from privray.runtime.errors import InputError
from privray.runtime.locations import as_place, locate
from privray.training.kinds import trained_as


@dataclass(frozen=True)
class LinearRewards:
    """Those in `folder`. `receipt` is theirs alone, without what was made from them."""

    folder: Path
    receipt: Receipt
    models: Describers

    @staticmethod
    def of(release: Release, encoder: str | None) -> "LinearRewards":
        """`encoder` is where the weights that they were fitted with are now, if those have moved."""
        facts, parent = release.receipt.facts, release.receipt.as_parent()
        if release.receipt.mechanism == DPPREFSYN:
            plan = release.receipt.plan(SynthesisPlan)
            alone = Facts.read(plan.parameters()) | facts.only("encoder", "prior", "random_reward", "signal")
            receipt = parent.with_facts(alone).model_copy(update={"not_protected": plan.not_protected(), "parents": []})
        elif release.receipt.mechanism == BY_REWARD_MODEL:
            receipt = parent.with_facts(facts.without("pairs", "synthesis"))
        else:
            receipt = _of_scores(parent, facts.only("encoder", "prior", "signal"))

        def found(role: str, fitted: ModelName, place: str | None) -> ModelSource:
            try:
                return find_model(place or fitted.name, fitted.revision)
            except InputError as error:
                raise InputError(
                    f"{release.folder} needs --{role} {fitted.name}, as it was fitted with: {error}"
                ) from None

        assert facts.encoder
        prior = found("prior", facts.prior, None) if facts.prior else None
        models = Describers(found("encoder", facts.encoder, encoder), prior)
        return LinearRewards(release.folder, receipt.with_totals(), models)

    @property
    def weight_bytes(self) -> int:
        return self.models.weight_bytes

    def scorer(self, seed: int = 0) -> StartScorer:
        return partial(LinearScorer, Rewards.load(self.folder), self.models, seed)


@dataclass(frozen=True)
class RewardRun:
    """A model that `fit-reward` finished, whose files are what `run`, its receipt, says."""

    folder: Path
    run: Receipt
    model: ModelSource

    @staticmethod
    def find(location: str) -> "RewardRun | None":
        """Open the reward run at `location`, or give None if that is neither such a run's folder nor its model's."""
        if not ((folder := as_place(location)) and has_receipt(folder)):
            return None
        training = read_receipt(folder).facts.training
        if training is None or trained_as(training)[0].writes_text:
            return None
        model = find_model(str(folder))
        if not has_receipt(model.folder):
            raise InputError(f"{model.name} has lost its receipt, so nothing says what it was trained on")
        run = inherited_receipts(model)[0]
        # The receipt covers an adapter's files, and knows the weights under it only by their revision.
        if model.base and run.base_model and model.base.revision != run.base_model.revision:
            raise InputError(f"the weights in {model.base.name} are no longer those that {folder} was trained on")
        return RewardRun(folder, run, model)

    @property
    def receipt(self) -> Receipt:
        """Give the receipt for what is made from its scores of public text, which is post-processing."""
        facts = Facts(reward_model=ModelName(name=self.model.name, revision=self.model.revision))
        signal = _signal_of(self.run)
        return _of_scores(self.run, facts if signal is None else facts | Facts(signal=Signal(z=signal)))

    def scorer(self, seed: int = 0) -> StartScorer:
        return partial(_model_scorer, self.model, self.run.training.max_length, self.run.training.precision)

    @property
    def weight_bytes(self) -> int:
        return self.model.weight_bytes


def _of_scores(paid: Receipt, facts: Facts) -> Receipt:
    protected, limits = paid.protected, paid.not_protected
    if paid.unit != Unit.NONE:
        protected = f"What the reward model's training protected, and no more. {protected}"
    if paid.unit in (Unit.VOTE, Unit.ANNOTATOR_VOTES):
        limits = ["The text that the reward model was trained on: what it prefers may reveal that text.", *limits]
    limits = [*limits, "The prompts that the reward model is given, which are taken to be public."]
    return Receipt.making(Claim(BY_REWARD_MODEL, paid.guarantee, facts, protected, limits), paid.paid, [paid])


def _signal_of(run: Receipt) -> float | None:
    """A model that fits a private reward's votes well is no surer of people's than that reward is."""
    facts, fit = run.facts, run.training.signal
    if facts.random_reward:
        return 0.0
    if facts.signal:
        return min(facts.signal.z, math.inf if fit is None else fit)
    return None if facts.synthesis else fit


PaidRewards = LinearRewards | RewardRun


def _model_scorer(model: ModelSource, max_length: int, precision: str, *, may_use_gpu: bool = True) -> Scorer:
    # Only the process that scores waits for torch.
    from privray.models.scoring import ModelScorer

    return ModelScorer(model, max_length, precision, may_use_gpu=may_use_gpu)


def rewards_begun_with(out: Path, encoder: str | None, place: str | None = None) -> PaidRewards:
    """Open the rewards that the receipt in `out` names. Linear ones are in `out`, and a model stays at its `place`."""
    receipt = read_receipt(out)
    if (named := receipt.facts.reward_model) is None:
        return LinearRewards.of(Release.open(out, REWARDS), encoder)
    run = RewardRun.find(place := place or named.name)
    if run is None or (run.model.revision, run.run.charge_id) != (named.revision, receipt.charge_id):
        raise InputError(f"{place} is no longer the reward model that the job in {out} began with")
    return run


def open_rewards(location: str, encoder: str | None = None) -> PaidRewards:
    if (run := RewardRun.find(location)) is None:
        return LinearRewards.of(Release.open(locate(location), REWARDS), encoder)
    if encoder:
        raise InputError(f"an encoder is for linear rewards, but {location} is a reward model")
    return run
