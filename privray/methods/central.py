"""Central noise: one noisy sum fits a reward, whose votes on the data's own pairs are free to use."""

from collections.abc import Iterator

from privray.data.selection import PrivatePairs
from privray.mechanisms.central.plan import SENSITIVITY, CentralPlan, guarantee_of
from privray.methods.rules import (
    Rules,
    Settings,
    gaussian_problems,
    payment_problems,
    require_small_delta,
    required_epsilon,
)
from privray.privacy.accounting import default_delta
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt


class Central(Rules):
    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        delta = settings.delta or (default_delta(count) if count else 0)
        return guarantee_of(required_epsilon(settings), delta, settings.by_person)

    def plan(self, settings: Settings, pairs: PrivatePairs) -> CentralPlan:
        by_annotator = settings.by_person
        count = pairs.snapshot.records(by_annotator=by_annotator)
        require_small_delta(delta := settings.delta or default_delta(count), count)
        return CentralPlan.calibrated(required_epsilon(settings), delta, by_annotator=by_annotator)

    def plan_of(self, receipt: Receipt) -> CentralPlan:
        return CentralPlan.from_parameters(receipt.epsilon or 0, receipt.delta or 0, receipt.parameters)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        plan = self.plan_of(receipt)
        if receipt.parameters["sensitivity"] != SENSITIVITY:
            yield f"the receipt's noise is not scaled to a sensitivity of {SENSITIVITY:g}"
        yield from payment_problems(receipt, plan.guarantee)
        yield from gaussian_problems(plan.events, plan.epsilon, plan.delta)
