"""What each method says for itself: its cost, how it publishes, what it trains on, and what `verify` rechecks."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from privray.artifacts.charging import Plan, data_digest
from privray.artifacts.publishing import Draft, Payment, PrivateInput
from privray.artifacts.releases import PAIR_FILES, Release
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.ledger.opening import open_ledger
from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.mechanisms.votes.randomized_response import VotePlan, break_ties
from privray.methods import Method, Settings
from privray.privacy import accounting
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt, read_receipt
from privray.runtime.arrays import save_array
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder
from privray.runtime.storage import write_atomically
from privray.training.plan import PrivateVotes, ReleasedVotes, StepBudget, TrainingData
from privray.training.sampling import steps_per_epoch

AnyPlan = TypeVar("AnyPlan", bound=Plan)
StepPlan = TypeVar("StepPlan", bound=DpSgdPlan | CoefficientPlan)


@dataclass(frozen=True)
class Workspace:
    """`state` and `scratch` are private. The first lasts until `out` is finished, and the second for one command.

    `coins` is for tests. Left out, keys come from the operating system.
    """

    out: Path
    state: Path
    scratch: Path
    ledger: str | None
    coins: Coins | None = None


class Rules(ABC, Generic[AnyPlan]):
    """These defaults are for a release of pairs, under a pure guarantee for votes."""

    default_epochs = 1
    # The start of the names of the files that it releases.
    released_files = PAIR_FILES

    def __init__(self, method: Method) -> None:
        self.method = method

    @property
    def mechanism(self) -> str:
        """The name that its charges and receipts have."""
        return self.method.name

    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        """Give what a run costs. Without the `public_count`, give the least that it can cost."""
        return vote_plan(settings).guarantee

    def public_count(self, settings: Settings, pairs: PrivatePairs) -> int:
        """Give the size of the data, as far as the cost and the noise may depend on it."""
        return pairs.snapshot.records(by_annotator=settings.by_person) if self.method.bounds_people else len(pairs)

    def training_count(self, settings: Settings, pairs: PrivatePairs) -> int:
        """Give the size of the data, as far as the schedule may depend on it."""
        return self.public_count(settings, pairs) if self.method.protects_text else len(pairs)

    def inputs(self, settings: Settings) -> object:
        """Give the settings, beyond its cost, in which two releases must agree for one to stand for the other."""
        return settings.annotator_cap

    @abstractmethod
    def plan(self, settings: Settings, pairs: PrivatePairs) -> AnyPlan: ...

    @abstractmethod
    def plan_of(self, receipt: Receipt) -> AnyPlan: ...

    @abstractmethod
    def draft(self, plan: AnyPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        """Do all that is slow or may fail, and none of what draws noise. This comes before the charge."""

    def training_data(self, settings: Settings, pairs: PrivatePairs, workspace: Workspace) -> TrainingData:
        return released_votes(workspace.out)

    def batch_size(self, asked: int | None, count: int) -> int:
        return asked or min(64, max(4, count // 64))

    def with_schedule(self, settings: Settings, count: int) -> Settings:
        epochs = settings.epochs or (None if settings.max_steps else self.default_epochs)
        return replace(settings, batch_size=self.batch_size(settings.batch_size, count), epochs=epochs)

    def steps_in(self, epochs: int, count: int, batch_size: int) -> int:
        return epochs * steps_per_epoch(count, batch_size)

    def steps_per_stage(self, settings: Settings, count: int) -> int:
        by_epochs = self.steps_in(settings.epochs or 0, count, settings.batch_size or 1)
        return min(limit for limit in (by_epochs, settings.max_steps) if limit)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        """Say where a receipt's ε does not follow from its parameters."""
        plan = self.plan_of(receipt)
        if receipt.guarantee != plan.guarantee:
            yield f"the receipt says {receipt.guarantee}, but its parameters give {plan.guarantee}"
        if receipt.charged.guarantee != receipt.guarantee:
            yield f"the receipt says {receipt.guarantee}, but {receipt.charged.guarantee} was charged"
        if not (events := accounting.events_of(plan)):
            return
        epsilon, delta = receipt.epsilon or 0, receipt.delta or 0
        if cause := accounting.shortfall(list(events), epsilon, delta):
            yield f"the receipt says ε = {epsilon:g}, but {cause}"
        elif (least := accounting.second_opinion(events, delta, near=epsilon)[0]) > epsilon:
            yield f"the receipt says ε = {epsilon:g}, but Opacus's accountant finds at least ε = {least:.6g}"

    def flaws(self, receipt: Receipt) -> list[str]:
        """Say why its ε may be untrue, though its sums add up."""
        return []


class PerStepRules(Rules[StepPlan]):
    """For a method that holds true votes while it trains, and pays for each step. It publishes only its receipt."""

    @abstractmethod
    def notes(self, plan: StepPlan, pairs: PrivatePairs) -> tuple[Facts, list[str]]:
        """Give the receipt's facts beyond the plan's own, and what it does not protect."""

    def follows(self, plan: StepPlan, settings: Settings, pairs: PrivatePairs) -> bool:
        """Say whether these settings give the plan that was paid for."""
        return plan == self.plan(settings, pairs)

    def draft(self, plan: StepPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        def write(payment: Payment) -> tuple[Facts, list[str]]:
            write_atomically(binding_file(payment.charge.id), self._binding(plan, settings, source.pairs))
            return self.notes(plan, source.pairs)

        return Draft(write, steps=plan.steps)

    def training_data(self, settings: Settings, pairs: PrivatePairs, workspace: Workspace) -> TrainingData:
        """Put the true pairs in the scratch folder, once sure that they and the plan are what was paid for."""
        out, folder, index = workspace.out, workspace.scratch / PAIRS, pairs.snapshot.index
        receipt, ledger = read_receipt(out), open_ledger(workspace.ledger, create=False)
        plan, binding = self.plan_of(receipt), binding_file(receipt.charge_id)
        if not binding.exists() or ledger.charge(receipt.charge_id) is None:
            raise InputError(f"the run in {out} can only go on with the PRIVRAY_HOME and the ledger that it began with")
        if binding.read_text() != self._binding(plan, settings, pairs) or not self.follows(plan, settings, pairs):
            raise InputError(
                "the data, the config or the receipt has changed since this run began, so it cannot be resumed"
            )
        # The coins are secret. Under known ones, a record that shifts the others' positions would change their ties.
        positions = write_pairs(pairs, break_ties(index["vote"], workspace.coins or Coins()), folder, None)
        save_array(annotators := workspace.scratch / "annotators.npy", index["annotator"][positions])
        owner_metrics = owner_folder("charges", receipt.charge_id) / "metrics.jsonl"
        budget = StepBudget(ledger.location, receipt.charge_id, owner_metrics, ledger.token)
        return PrivateVotes(folder, plan, budget, annotators, settings.clipping == "opacus", workspace.coins)

    def _binding(self, plan: StepPlan, settings: Settings, pairs: PrivatePairs) -> str:
        order = (self.method.name, settings.sft, settings.batch_size, settings.seed)
        bound = (data_digest(pairs), str(plan.guarantee), sorted(plan.parameters().items()), order)
        return hashlib.sha256(repr(bound).encode()).hexdigest()


def binding_file(charge_id: str) -> Path:
    """Give the file that ties an unfinished run to its data. It goes when the run is finished."""
    return owner_folder("charges", Path(charge_id).name) / "binding.sha256"


def released_votes(folder: Path) -> ReleasedVotes:
    release = Release.open(folder)
    return ReleasedVotes(release.pairs, release.flip_probabilities())


def vote_plan(settings: Settings, pairs: PrivatePairs | None = None) -> VotePlan:
    ties = "drop" if pairs is not None and pairs.snapshot.lacks_ties else settings.ties
    return VotePlan(settings.epsilon, settings.annotator_cap, ties, settings.already_randomized)


def delta_for(settings: Settings, count: int | None) -> float:
    """Give the δ for so many records. If their count is not known yet, the default is 0."""
    if settings.delta and count and settings.delta * count >= 1:
        raise InputError(
            f"--delta {settings.delta:g} is at least 1/{count:,}, which would allow publishing someone's data "
            "outright; leave it out, or give a much smaller one"
        )
    return settings.delta or (accounting.default_delta(count) if count else 0)
