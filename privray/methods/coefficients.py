"""Duchi and Piecewise: each visit to a pair perturbs DPO's slope, so ε is split over the epochs."""

import math
from collections.abc import Iterator

from privray.data.selection import PrivatePairs
from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.votes.randomized_response import VotePlan, public_counts
from privray.methods import Settings
from privray.methods.rules import PerStepRules, vote_plan
from privray.privacy.facts import Facts
from privray.privacy.receipt import Receipt
from privray.training.sampling import steps_per_epoch


class Coefficients(PerStepRules[CoefficientPlan]):
    def plan(self, settings: Settings, pairs: PrivatePairs) -> CoefficientPlan:
        return self.plan_for(settings, vote_plan(settings, pairs), len(pairs))

    def plan_for(self, settings: Settings, votes: VotePlan, count: int) -> CoefficientPlan:
        steps = self.steps_per_stage(settings, count)
        visits = math.ceil(steps / steps_per_epoch(count, settings.batch_size or 1))
        return CoefficientPlan(self.method.name, votes, visits, steps)

    def plan_of(self, receipt: Receipt) -> CoefficientPlan:
        facts = receipt.facts
        return CoefficientPlan(receipt.mechanism, VotePlan.of(receipt), facts.visits or 0, facts.steps or 0)

    def notes(self, plan: CoefficientPlan, pairs: PrivatePairs) -> tuple[Facts, list[str]]:
        counts = public_counts(pairs, by_person=plan.votes.max_per_annotator is not None)
        return counts, plan.not_protected(counts)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        plan, facts = self.plan_of(receipt), receipt.facts
        if not (facts.epsilon_per_visit and plan.visits and plan.steps and facts.pairs):
            raise ValueError("a parameter is missing")
        yield from super().problems(receipt)
        found = facts.epsilon_per_visit * plan.visits * (plan.votes.max_per_annotator or 1)
        if found > plan.votes.epsilon * (1 + 1e-9):
            yield f"the receipt says ε = {plan.votes.epsilon:g}, but its visits add up to ε = {found:.6g}"
        if training := facts.training:
            covered = plan.visits * steps_per_epoch(facts.pairs, training.batch_size or 0)
            if max(plan.steps, training.steps[-1]) > covered:
                yield f"the run took more steps than the {covered} that its visits cover"
