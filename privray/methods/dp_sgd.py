"""DP-SGD: Poisson batches, each pair's gradient clipped, and Gaussian noise on each step's sum."""

from collections.abc import Iterator

from privray.data.selection import PrivatePairs
from privray.mechanisms.dp_sgd import plan as dp_sgd
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.methods import Settings
from privray.methods.rules import PerStepRules, delta_for
from privray.privacy.facts import Facts
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt
from privray.runtime.console import say
from privray.training.sampling import steps_per_epoch


class DpSgd(PerStepRules[DpSgdPlan]):
    default_epochs = dp_sgd.DEFAULT_EPOCHS

    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        return dp_sgd.record_guarantee(settings.epsilon, delta_for(settings, count), settings.by_person)

    def batch_size(self, asked: int | None, count: int) -> int:
        return min(count, asked or dp_sgd.default_batch_size(count))

    def steps_in(self, epochs: int, count: int, batch_size: int) -> int:
        # Poisson batches have no last, short one.
        return steps_per_epoch(epochs * count, batch_size)

    def plan(self, settings: Settings, pairs: PrivatePairs) -> DpSgdPlan:
        plan = self.plan_for(settings, self.public_count(settings, pairs))
        say(
            f"DP-SGD will take {plan.steps:,} steps, with a sampling rate of {plan.sampling_rate:.3g} "
            f"and a noise multiplier of {plan.noise_multiplier:g}."
        )
        return plan

    def plan_for(self, settings: Settings, count: int) -> DpSgdPlan:
        return DpSgdPlan.calibrated(
            settings.epsilon,
            delta_for(settings, count),
            records=count,
            batch_size=self.batch_size(settings.batch_size, count),
            steps=self._steps(settings, count),
            clip_norm=settings.clip_norm or dp_sgd.DEFAULT_CLIP_NORM,
            by_annotator=settings.by_person,
        )

    def _steps(self, settings: Settings, count: int) -> int:
        """Count the steps of both stages, since with `--sft` one noise multiplier covers them all."""
        return self.steps_per_stage(settings, count) * (2 if settings.sft else 1)

    def plan_of(self, receipt: Receipt) -> DpSgdPlan:
        return receipt.plan(DpSgdPlan)

    def follows(self, plan: DpSgdPlan, settings: Settings, pairs: PrivatePairs) -> bool:
        # The noise is not calibrated again, since another version of the accountant could differ in the last digit.
        count = self.public_count(settings, pairs)
        given = (self._steps(settings, count), count, self.cost(settings, count), settings.clip_norm)
        return given == (plan.steps, plan.records, plan.guarantee, plan.clip_norm)

    def notes(self, plan: DpSgdPlan, pairs: PrivatePairs) -> tuple[Facts, list[str]]:
        # This is written when the run is charged, so it speaks for every step. A resumed run never gains it.
        return Facts(pairs_per_pass=1), plan.not_protected()

    def problems(self, receipt: Receipt) -> Iterator[str]:
        yield from super().problems(receipt)
        if (training := receipt.facts.training) and sum(training.steps) > (paid := self.plan_of(receipt).steps):
            yield f"the stages took more steps than the {paid} that ε covers"

    def flaws(self, receipt: Receipt) -> list[str]:
        facts = receipt.facts
        if facts.pairs_per_pass == 1 or facts.training is None or facts.training.precision != "bf16":
            return []
        return [
            "this DP-SGD run began in bf16 under a PrivRay that could put several pairs in one pass. One record could "
            "then change how the others' gradients were rounded, and move their sum by more than the noise covers "
            "(2.7 times as much has been measured). The true ε may be larger than the receipt says. Train again, and "
            "do not share this model on the strength of this receipt."
        ]
