"""DPPrefSyn: noisy sums fit a reward for each cluster, and the pairs that those rank are free to use."""

from collections.abc import Iterator

from privray.data.selection import PrivatePairs
from privray.mechanisms.dpprefsyn.plan import DEFAULT_CLUSTERS, SynthesisPlan
from privray.methods.records import ByRecord
from privray.methods.rules import Settings, gaussian_problems, payment_problems, require_small_delta
from privray.privacy.receipt import Receipt


class DpPrefSyn(ByRecord):
    def plan(self, settings: Settings, pairs: PrivatePairs) -> SynthesisPlan:
        require_small_delta(settings.delta, records := self.public_count(settings, pairs))
        return SynthesisPlan.calibrated(
            settings.epsilon,
            settings.delta,
            recipe=settings.recipe or "default",
            clusters=settings.clusters or DEFAULT_CLUSTERS,
            records=records,
            by_annotator=settings.by_person,
        )

    def plan_of(self, receipt: Receipt) -> SynthesisPlan:
        return SynthesisPlan.from_parameters(receipt.epsilon or 0, receipt.delta or 0, receipt.parameters)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        plan = self.plan_of(receipt)
        yield from payment_problems(receipt, plan.guarantee)
        yield from gaussian_problems(plan.events, plan.epsilon, plan.delta)
