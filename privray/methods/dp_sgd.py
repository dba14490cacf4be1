"""DP-SGD: Poisson batches, each pair's gradient clipped, and Gaussian noise on each step's sum."""

from collections.abc import Iterator
from typing import Any

from privray.data.selection import PrivatePairs
from privray.mechanisms import dp_sgd
from privray.mechanisms.dp_sgd import DpSgdPlan
from privray.methods.records import ByRecord
from privray.methods.rules import PerStepRules, Settings, gaussian_problems, payment_problems, require_small_delta
from privray.privacy.receipt import Receipt
from privray.runtime.console import say
from privray.training.sampling import steps_per_epoch


class DpSgd(ByRecord, PerStepRules):
    default_epochs = dp_sgd.DEFAULT_EPOCHS

    def batch_size(self, asked: int | None, count: int) -> int:
        return min(count, asked or dp_sgd.default_batch_size(count))

    def steps_in(self, epochs: int, count: int, batch_size: int) -> int:
        # Poisson batches have no last, short one.
        return steps_per_epoch(epochs * count, batch_size)

    def plan(self, settings: Settings, pairs: PrivatePairs) -> DpSgdPlan:
        by_annotator = settings.by_person
        plan = self.plan_for(settings, self.public_count(settings, pairs), by_annotator, settings.clip_norm)
        say(
            f"DP-SGD will take {plan.steps:,} steps, with a sampling rate of {plan.sampling_rate:.3g} "
            f"and a noise multiplier of {plan.noise_multiplier:g}."
        )
        return plan

    def plan_for(self, settings: Settings, count: int, by_annotator: bool, clip_norm: float | None = None) -> DpSgdPlan:
        require_small_delta(settings.delta, count)
        return DpSgdPlan.calibrated(
            settings.epsilon,
            settings.delta,
            records=count,
            batch_size=settings.batch_size,
            steps=self._steps(settings, count),
            clip_norm=clip_norm or dp_sgd.DEFAULT_CLIP_NORM,
            by_annotator=by_annotator,
        )

    def _steps(self, settings: Settings, count: int) -> int:
        """With `--sft`, one noise multiplier covers both stages."""
        return self.steps_per_stage(settings, count) * (2 if settings.sft else 1)

    def plan_of(self, receipt: Receipt) -> DpSgdPlan:
        return DpSgdPlan.from_parameters(receipt.epsilon or 0, receipt.delta or 0, receipt.parameters)

    def follows(self, plan: DpSgdPlan, settings: Settings, pairs: PrivatePairs) -> bool:
        # The noise is not calibrated again, since another version of the accountant could differ in the last digit.
        count = self.public_count(settings, pairs)
        given = (self._steps(settings, count), count, self.cost(settings, count), settings.clip_norm)
        return given == (plan.steps, plan.records, plan.guarantee, plan.clip_norm)

    def claims(self, plan: DpSgdPlan, pairs: PrivatePairs) -> tuple[dict[str, Any], list[str]]:
        return dict(dp_sgd.RECEIPT_NOTES), plan.not_protected()

    def problems(self, receipt: Receipt) -> Iterator[str]:
        plan = self.plan_of(receipt)
        yield from payment_problems(receipt, plan.guarantee)
        yield from gaussian_problems(plan.events, plan.epsilon, plan.delta)
        if sum(receipt.parameters.get("training", {}).get("steps", [])) > plan.steps:
            yield f"the stages took more steps than the {plan.steps} that ε covers"

    def flaws(self, receipt: Receipt) -> list[str]:
        return dp_sgd.precision_problems(receipt.parameters)
