"""The private half of `privray synth`: pay once, fit DPPrefSyn's rewards, and describe them in a receipt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from privray.data.selection import PrivatePairs
from privray.mechanisms import dp_sgd, recipes
from privray.mechanisms.dpprefsyn import DEFAULT_CLUSTERS, MECHANISM, NoisySums, SynthesisPlan
from privray.mechanisms.givers import ShardedGivers
from privray.mechanisms.votes import break_ties
from privray.models.rewards import Rewards
from privray.models.source import ModelSource
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Cost, Receipt
from privray.runtime.console import say, warn
from privray.runtime.errors import InputError
from privray.workflows.charging import Payer
from privray.workflows.options import SynthOptions
from privray.workflows.release import report_selection
from privray.workflows.schedule import warn_of_large_delta


def least_cost(options: SynthOptions) -> Guarantee:
    """As far as it is known before the data is read, which the default δ is not."""
    if options.epsilon is None:
        raise InputError("--epsilon is required with private data")
    return dp_sgd.record_guarantee(options.epsilon, options.delta or 0, options.annotator_column is not None)


def plan_for(options: SynthOptions, pairs: PrivatePairs) -> SynthesisPlan:
    assert options.epsilon
    by_annotator = options.annotator_column is not None
    records = pairs.snapshot.records(by_annotator=by_annotator)
    warn_of_large_delta(options.delta, records)
    return SynthesisPlan.calibrated(
        options.epsilon,
        options.delta,
        recipe=options.recipe or "default",
        clusters=options.clusters or DEFAULT_CLUSTERS,
        records=records,
        by_annotator=by_annotator,
    )


def plan_of(receipt: Receipt) -> SynthesisPlan:
    return SynthesisPlan.from_parameters(receipt.epsilon or 0, receipt.delta or 0, receipt.parameters)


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
    payer.precheck(plan.guarantee)
    say(f"Embedding them with {encoder.name}.")
    parts, positions = embed_pairs(
        pairs, encoder, recipes.FEATURES[plan.recipe], temporary, with_prompts=plan.clusters_prompts, on_gpus=on_gpus
    )
    index = pairs.snapshot.index
    owners = index["annotator"][positions] if plan.by_annotator else np.arange(len(positions))
    with payer.paying(pairs, plan.guarantee, MECHANISM, (plan, encoder.revision), coins) as (charge, coins):
        givers = ShardedGivers(parts, owners, break_ties(index["vote"], coins)[positions], temporary)
        rewards = recipes.fit(plan, NoisySums(givers, plan, coins))
        if plan.epsilon * plan.records < 200:
            warn(f"With so few {'annotators' if plan.by_annotator else 'records'}, the rewards are mostly noise.")
        receipt = Receipt(
            **Cost.of(plan.guarantee).model_dump(),
            mechanism=MECHANISM,
            account=charge.account,
            charge_id=charge.id,
            charged=Cost.of(charge.cost),
            parameters=plan.parameters() | {"encoder": {"name": encoder.name, "revision": encoder.revision}},
            protected=plan.protected(),
            not_protected=plan.not_protected(),
        )
        yield rewards, receipt


def rewards_receipt(receipt: Receipt) -> Receipt:
    """The receipt of the rewards alone, without what was made from them."""
    plan = plan_of(receipt)
    parameters = plan.parameters() | {
        name: receipt.parameters[name] for name in ("encoder", "random_reward") if name in receipt.parameters
    }
    alone = {"parameters": parameters, "not_protected": plan.not_protected(), "parents": []}
    return receipt.as_parent().model_copy(update=alone).with_totals()
