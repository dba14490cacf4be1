"""What each method says for itself: its cost, its schedule, and how its receipts are checked."""

from collections.abc import Iterator
from typing import Any, Protocol

from privray.data.selection import PrivatePairs
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods import Method
from privray.privacy import accounting
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt
from privray.runtime.errors import InputError
from privray.training.sampling import steps_per_epoch

# A command's options. Those that are read here have the names of `privray align`'s flags.
Settings = Any


class StepPlan(Protocol):
    """The one description that a run's noise and its receipt are made from, if each step draws noise."""

    @property
    def guarantee(self) -> Guarantee: ...
    @property
    def steps(self) -> int: ...
    def parameters(self) -> dict[str, Any]: ...
    def protected(self) -> str: ...


class Rules:
    """These defaults are for shuffled batches, under a guarantee for votes."""

    default_epochs = 1

    def __init__(self, method: Method) -> None:
        self.method = method

    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        """Without the `public_count`, the least that it can be."""
        return vote_plan(settings).guarantee

    def public_count(self, settings: Settings, pairs: PrivatePairs) -> int:
        """The size of the data, as far as the schedule may depend on it."""
        return len(pairs)

    def batch_size(self, asked: int | None, count: int) -> int:
        return asked or min(64, max(4, count // 64))

    def with_schedule(self, settings: Settings, count: int) -> Settings:
        epochs = settings.epochs or (None if settings.max_steps else self.default_epochs)
        return settings.model_copy(update={"batch_size": self.batch_size(settings.batch_size, count), "epochs": epochs})

    def steps_in(self, epochs: int, count: int, batch_size: int) -> int:
        return epochs * steps_per_epoch(count, batch_size)

    def steps_per_stage(self, settings: Settings, count: int) -> int:
        by_epochs = self.steps_in(settings.epochs or 0, count, settings.batch_size)
        return min(limit for limit in (by_epochs, settings.max_steps) if limit)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        """Where its ε does not follow from its parameters."""
        raise NotImplementedError

    def flaws(self, receipt: Receipt) -> list[str]:
        """Say why its ε may be untrue, though its sums add up."""
        return []


class PerStepRules(Rules):
    """For a method that holds true votes while it trains, and pays for each step."""

    def plan(self, settings: Settings, pairs: PrivatePairs) -> StepPlan:
        raise NotImplementedError

    def plan_of(self, receipt: Receipt) -> StepPlan:
        raise NotImplementedError

    def follows(self, plan: Any, settings: Settings, pairs: PrivatePairs) -> bool:
        """Whether these settings give the plan that was paid for."""
        return plan == self.plan(settings, pairs)

    def claims(self, plan: Any, pairs: PrivatePairs) -> tuple[dict[str, Any], list[str]]:
        """The receipt's parameters beyond the plan's own, and what it does not protect."""
        raise NotImplementedError


def required_epsilon(settings: Settings) -> float:
    if settings.epsilon is None:
        cure = "; --method dpo trains without privacy" * hasattr(settings, "method")
        raise InputError(f"--epsilon is required with private data{cure}")
    return settings.epsilon


def vote_plan(settings: Settings, pairs: PrivatePairs | None = None) -> VotePlan:
    ties = "drop" if pairs is not None and pairs.snapshot.lacks_ties else settings.ties
    by_collector = bool(getattr(settings, "already_randomized", False))
    return VotePlan(required_epsilon(settings), settings.annotator_cap, ties, by_collector)


def require_small_delta(delta: float | None, count: int) -> None:
    if delta and delta * count >= 1:
        raise InputError(
            f"--delta {delta:g} is at least 1/{count:,}, which would allow publishing someone's data outright; leave "
            "it out, or give a much smaller one"
        )


def payment_problems(receipt: Receipt, planned: Guarantee) -> Iterator[str]:
    if receipt.guarantee != planned:
        yield f"the receipt says {receipt.guarantee}, but its parameters give {planned}"
    if receipt.charged.guarantee != receipt.guarantee:
        yield f"the receipt says {receipt.guarantee}, but {receipt.charged.guarantee} was charged"


def gaussian_problems(events: list[accounting.Gaussian], epsilon: float, delta: float) -> Iterator[str]:
    if cause := accounting.shortfall(events, epsilon, delta):
        yield f"the receipt says ε = {epsilon:g}, but {cause}"
    elif (least := accounting.second_opinion(tuple(events), delta, near=epsilon)[0]) > epsilon:
        yield f"the receipt says ε = {epsilon:g}, but Opacus's accountant finds at least ε = {least:.6g}"
