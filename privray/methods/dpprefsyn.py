"""DPPrefSyn: noisy sums fit a reward for each cluster, and the pairs that those rank are free to use."""

import numpy as np

from privray.artifacts.publishing import Draft, Payment, PrivateInput
from privray.data.selection import PrivatePairs
from privray.mechanisms.dp_sgd.plan import record_guarantee
from privray.mechanisms.dpprefsyn import recipes
from privray.mechanisms.dpprefsyn.contributors import ShardedContributors
from privray.mechanisms.dpprefsyn.plan import NoisySums, SynthesisPlan, default_clusters
from privray.mechanisms.votes.randomized_response import break_ties
from privray.methods import Settings
from privray.methods.rules import Rules, Workspace, delta_for
from privray.privacy.facts import Facts, Signal
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt
from privray.reward.embedding import Embedder
from privray.reward.encoder import Describers
from privray.reward.linear import REWARDS
from privray.runtime.console import say


class DpPrefSyn(Rules[SynthesisPlan]):
    released_files = REWARDS

    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        return record_guarantee(settings.epsilon, delta_for(settings, count), settings.by_person)

    def inputs(self, settings: Settings) -> object:
        return settings.encoder_name, settings.prior, *self.recipe_and_clusters(settings)

    @staticmethod
    def recipe_and_clusters(settings: Settings) -> tuple[str, int]:
        recipe = settings.recipe or "default"
        return recipe, settings.clusters or default_clusters(recipe, by_annotator=settings.by_person)

    def plan(self, settings: Settings, pairs: PrivatePairs) -> SynthesisPlan:
        recipe, clusters = self.recipe_and_clusters(settings)
        records = self.public_count(settings, pairs)
        delta = delta_for(settings, records)
        return SynthesisPlan.calibrated(
            settings.epsilon, delta, recipe=recipe, clusters=clusters, records=records, by_annotator=settings.by_person
        )

    def plan_of(self, receipt: Receipt) -> SynthesisPlan:
        return receipt.plan(SynthesisPlan)

    def draft(self, plan: SynthesisPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        models, index = Describers.find(settings.encoder_name, settings.prior), source.pairs.snapshot.index
        features = recipes.PAPER_FEATURES if plan.recipe == "paper" else models.default_features()
        say(f"Embedding the private pairs with {models.encoder.name}.")
        embedder = Embedder(models, features, with_prompts=plan.reads_prompts, public=False)
        parts, positions = embedder.embed_pairs(source.pairs, workspace.scratch)
        owners = index["annotator"][positions] if plan.by_annotator else np.arange(len(positions))

        def write(payment: Payment) -> tuple[Facts, list[str]]:
            second_won = break_ties(index["vote"], payment.coins)[positions]
            contributors = ShardedContributors(parts, owners, second_won, workspace.scratch)
            rewards = recipes.fit(plan, NoisySums(contributors, plan, payment.coins), features)
            rewards.save(payment.stage)
            facts = models.as_facts()
            if rewards.signal is not None:
                facts |= Facts(signal=Signal(z=round(rewards.signal, 2)))
            return facts, plan.not_protected()

        return Draft(write, bound_to=models.revisions)
