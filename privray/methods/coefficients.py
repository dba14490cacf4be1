"""Duchi and Piecewise: each visit to a pair perturbs DPO's slope, so ε is split over the epochs."""

import math
from collections.abc import Iterator
from typing import Any

from privray.data.selection import PrivatePairs
from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.votes.randomized_response import VotePlan, public_counts
from privray.methods.rules import PerStepRules, Settings, payment_problems, vote_plan
from privray.privacy.receipt import Receipt
from privray.training.sampling import steps_per_epoch


class Coefficients(PerStepRules):
    def plan(self, settings: Settings, pairs: PrivatePairs) -> CoefficientPlan:
        return self.plan_for(settings, vote_plan(settings, pairs), len(pairs))

    def plan_for(self, settings: Settings, votes: VotePlan, count: int) -> CoefficientPlan:
        steps = self.steps_per_stage(settings, count)
        return CoefficientPlan(self.method.name, votes, -(-steps // steps_per_epoch(count, settings.batch_size)), steps)

    def plan_of(self, receipt: Receipt) -> CoefficientPlan:
        return CoefficientPlan.from_parameters(receipt.mechanism, receipt.epsilon or 0, receipt.parameters)

    def claims(self, plan: CoefficientPlan, pairs: PrivatePairs) -> tuple[dict[str, Any], list[str]]:
        counts = public_counts(pairs, by_person=plan.votes.max_per_annotator is not None)
        return counts, plan.not_protected(counts)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        plan, parameters = self.plan_of(receipt), receipt.parameters
        yield from payment_problems(receipt, plan.guarantee)
        found = parameters["epsilon_per_visit"] * plan.visits * (plan.votes.max_per_annotator or 1)
        if found > plan.votes.epsilon * (1 + 1e-9):
            yield f"the receipt says ε = {plan.votes.epsilon:g}, but its visits add up to ε = {found:.6g}"
        if training := parameters.get("training"):
            covered = plan.visits * math.ceil(parameters["pairs"] / training["batch_size"])
            if max(plan.steps, training["steps"][-1]) > covered:
                yield f"the run took more steps than the {covered} that its visits cover"
