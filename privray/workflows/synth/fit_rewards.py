"""The private half of `privray synth`: pay once, fit DPPrefSyn's rewards, and describe them in a receipt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from privray.artifacts.charging import Payer
from privray.artifacts.specs import inputs_digest
from privray.data.selection import PrivatePairs
from privray.mechanisms.dpprefsyn import recipes
from privray.mechanisms.dpprefsyn.contributors import ShardedContributors
from privray.mechanisms.dpprefsyn.plan import DEFAULT_CLUSTERS, MECHANISM, NoisySums, SynthesisPlan
from privray.mechanisms.votes.randomized_response import break_ties
from privray.methods import DPPREFSYN
from privray.models.rewards import Rewards
from privray.models.source import ModelSource
from privray.privacy.coins import Coins
from privray.privacy.receipt import Cost, Receipt
from privray.runtime.console import say
from privray.workflows.inputs import report_selection
from privray.workflows.options import DEFAULT_ENCODER
from privray.workflows.synth.options import SynthOptions


def inputs_of(pairs: PrivatePairs, options: SynthOptions) -> str:
    """Name all that the rewards depend on, but for the votes and the noise."""
    cost = DPPREFSYN.rules.cost(options, DPPREFSYN.rules.public_count(options, pairs))
    recipe = (options.encoder or DEFAULT_ENCODER, options.recipe or "default", options.clusters or DEFAULT_CLUSTERS)
    return inputs_digest(pairs, cost, recipe, options.meaning_of_votes)


@contextmanager
def fitted(
    pairs: PrivatePairs,
    plan: SynthesisPlan,
    encoder: ModelSource,
    payer: Payer,
    temporary: Path,
    coins: Coins | None,
    *,
    on_gpus: bool,
) -> Iterator[tuple[Rewards, Receipt]]:
    """The block must publish the rewards. The slow part, which is the one that may fail, comes before the charge."""
    from privray.synthesis.embedding import embed_pairs

    report_selection(pairs)
    payer.require_room(plan.guarantee, plan)
    say(f"Embedding the private pairs with {encoder.name}.")
    parts, positions = embed_pairs(
        pairs, encoder, recipes.FEATURES[plan.recipe], temporary, with_prompts=plan.clusters_prompts, on_gpus=on_gpus
    )
    index = pairs.snapshot.index
    owners = index["annotator"][positions] if plan.by_annotator else np.arange(len(positions))
    with payer.paying(pairs, plan.guarantee, MECHANISM, (plan, encoder.revision), coins) as (charge, coins):
        contributors = ShardedContributors(parts, owners, break_ties(index["vote"], coins)[positions], temporary)
        rewards = recipes.fit(plan, NoisySums(contributors, plan, coins))
        parameters = plan.parameters() | {"encoder": {"name": encoder.name, "revision": encoder.revision}}
        receipt = Receipt(
            **Cost.of(plan.guarantee).model_dump(),
            mechanism=MECHANISM,
            account=charge.account,
            charge_id=charge.id,
            charged=Cost.of(charge.cost),
            parameters=parameters | ({} if rewards.signal is None else {"signal": {"z": round(rewards.signal, 2)}}),
            protected=plan.protected(),
            not_protected=plan.not_protected(),
        )
        yield rewards, receipt
