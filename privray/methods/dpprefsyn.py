"""DPPrefSyn: noisy sums fit a reward for each cluster, and the pairs that those rank are free to use."""

import numpy as np

from privray.artifacts.publishing import Draft, Payment, PrivateInput
from privray.data.selection import PrivatePairs
from privray.mechanisms.dp_sgd.plan import record_guarantee
from privray.mechanisms.dpprefsyn import recipes
from privray.mechanisms.dpprefsyn.contributors import ShardedContributors
from privray.mechanisms.dpprefsyn.plan import DEFAULT_CLUSTERS, NoisySums, SynthesisPlan
from privray.mechanisms.votes.randomized_response import break_ties
from privray.methods import DEFAULT_ENCODER, Settings
from privray.methods.rules import Rules, Workspace, delta_for
from privray.models.source import find_model
from privray.privacy.facts import Facts, ModelName, Signal
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt
from privray.reward.linear import REWARDS
from privray.runtime.console import say


class DpPrefSyn(Rules[SynthesisPlan]):
    released_files = REWARDS

    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        return record_guarantee(settings.epsilon, delta_for(settings, count), settings.by_person)

    def inputs(self, settings: Settings) -> tuple[str, str, int]:
        return settings.encoder or DEFAULT_ENCODER, settings.recipe or "default", settings.clusters or DEFAULT_CLUSTERS

    def plan(self, settings: Settings, pairs: PrivatePairs) -> SynthesisPlan:
        (_, recipe, clusters), records = self.inputs(settings), self.public_count(settings, pairs)
        delta = delta_for(settings, records)
        return SynthesisPlan.calibrated(
            settings.epsilon, delta, recipe=recipe, clusters=clusters, records=records, by_annotator=settings.by_person
        )

    def plan_of(self, receipt: Receipt) -> SynthesisPlan:
        return receipt.plan(SynthesisPlan)

    def draft(self, plan: SynthesisPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        from privray.reward.embedding import embed_pairs

        encoder, index = find_model(settings.encoder or DEFAULT_ENCODER), source.pairs.snapshot.index
        say(f"Embedding the private pairs with {encoder.name}.")
        parts, positions = embed_pairs(
            source.pairs, encoder, recipes.FEATURES[plan.recipe], workspace.scratch, with_prompts=plan.clusters_prompts
        )
        owners = index["annotator"][positions] if plan.by_annotator else np.arange(len(positions))

        def write(payment: Payment) -> tuple[Facts, list[str]]:
            second_won = break_ties(index["vote"], payment.coins)[positions]
            contributors = ShardedContributors(parts, owners, second_won, workspace.scratch)
            rewards = recipes.fit(plan, NoisySums(contributors, plan, payment.coins))
            rewards.save(payment.stage)
            facts = Facts(encoder=ModelName(name=encoder.name, revision=encoder.revision))
            if rewards.signal is not None:
                facts |= Facts(signal=Signal(z=round(rewards.signal, 2)))
            return facts, plan.not_protected()

        return Draft(write, bound_to=encoder.revision)
