"""`--method central`: pay once, fit a reward to the noisy sum, and publish every pair with that reward's vote."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from privray.artifacts.charging import Payer, data_digest, data_in_turn
from privray.artifacts.releases import PAIR_FILES, SOFT_LABELS
from privray.artifacts.specs import inputs_digest, record_source
from privray.artifacts.vote_index import index_people
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.mechanisms.central.features import ENCODER_FEATURES, Array, Directions
from privray.mechanisms.central.noisy_sum import noisy_sum
from privray.mechanisms.central.plan import MECHANISM, CentralPlan
from privray.mechanisms.central.reward import SumModel, log_odds
from privray.mechanisms.central.rows import Rows, distinct_pairs
from privray.mechanisms.votes.randomized_response import public_counts
from privray.methods import CENTRAL
from privray.methods.rules import Settings
from privray.models.source import ModelSource, find_model
from privray.privacy.coins import Coins
from privray.privacy.receipt import Cost, Receipt
from privray.runtime.arrays import load_array, save_array
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.storage import private_file, staged
from privray.workflows.inputs import PrivateData, report_selection
from privray.workflows.options import DEFAULT_ENCODER, SpendingOptions
from privray.workflows.release.earlier import same_payment
from privray.workflows.release.publishing import finish, publish_copy
from privray.workflows.release.votes import Prepared

# So many are embedded in this process, with no Ray to start.
_FEW_PAIRS = 4096


def inputs_of(pairs: PrivatePairs, options: Settings) -> str:
    """Name all that the release depends on, but for the votes and the noise."""
    cost = CENTRAL.rules.cost(options, pairs.snapshot.records(by_annotator=options.by_person))
    return inputs_digest(pairs, cost, options.encoder or DEFAULT_ENCODER, options.meaning_of_votes)


@contextmanager
def preparing(
    data: PrivateData[Any], snapshot: Snapshot, payer: Payer, temporary: Path, coins: Coins | None
) -> Iterator[Prepared]:
    """As `votes.preparing`. The same rows and options again get the release that was paid for."""
    if snapshot.is_thumbs:
        raise InputError("--method central compares two responses, and this data has thumbs; use privdpo")
    pairs = data.select(snapshot)
    plan = CENTRAL.rules.plan(data.options, pairs)
    inputs = inputs_of(pairs, data.options)
    with data_in_turn(snapshot):
        if release := same_payment(data, pairs, payer, MECHANISM, inputs, PAIR_FILES):
            yield Prepared(pairs, partial(publish_copy, release, data, pairs, payer.out), is_free=True)
        else:
            data.settle_doubts(pairs)
            payer.require_room(plan.guarantee, plan)
            yield Prepared(pairs, partial(_publish, data, pairs, plan, inputs, payer, coins))


def _publish(
    data: PrivateData[Any],
    pairs: PrivatePairs,
    plan: CentralPlan,
    inputs: str,
    payer: Payer,
    coins: Coins | None,
    options: SpendingOptions,
) -> Receipt:
    """Make the release appear at `payer.out`. The slow part, which is the one that may fail, precedes the charge."""
    report_selection(pairs, is_public=True)
    counts, encoder = (
        public_counts(pairs, by_person=plan.by_annotator),
        find_model(data.options.encoder or DEFAULT_ENCODER),
    )
    distinct, rows = distinct_pairs(pairs, by_annotator=plan.by_annotator)

    # A rerun replays the noise, which would cancel between two different sums. So it must have the very same features,
    # and those differ in their last digits with the number of threads. They are kept until the release appears.
    name = hashlib.sha256(repr((data_digest(pairs), plan, encoder.revision)).encode()).hexdigest()[:32]
    if not (kept := payer.state / f"features-{name}.npy").exists():
        with private_file(kept) as file:
            np.save(file, _features(distinct, rows, encoder, plan.dimensions(rows.people_count)))
    features = np.array(load_array(kept))
    model = SumModel.of(features, rows, plan.noise_std)

    binding = (plan, hashlib.sha256(features.data).hexdigest())
    with (
        payer.paying(pairs, plan.guarantee, MECHANISM, binding, coins) as (charge, coins),
        staged(payer.out) as stage,
    ):
        total = noisy_sum(features, rows, pairs.snapshot.index["vote"][pairs.kept], plan, coins)
        margins = np.zeros(len(pairs.kept))
        margins[pairs.kept] = log_odds(features, model.weights(total))[rows.pairs]

        positions = write_pairs(pairs, margins < 0, stage / PAIRS, None)
        save_array(stage / SOFT_LABELS, expit(np.abs(margins[positions])).astype(np.float32))
        index_people(charge.id, pairs, data.index_settings)

        reward = {"encoder": {"name": encoder.name, "revision": encoder.revision}, "features": features.shape[1]}
        reward |= {"people": rows.people_count, "signal": {"z": round(model.signal(total), 2)}}
        receipt = Receipt(
            **Cost.of(plan.guarantee).model_dump(),
            mechanism=MECHANISM,
            account=charge.account,
            charge_id=charge.id,
            charged=Cost.of(charge.cost),
            parameters=counts | plan.parameters() | reward,
            protected=plan.protected(),
            not_protected=plan.not_protected(counts, lacks_ties=pairs.snapshot.lacks_ties)
            + payer.other_charges(charge),
        )
        receipt = finish(stage, receipt, options, record_source(charge.id, data.locations, pairs, inputs), payer.sign)
    for path in list(payer.state.glob("features-*.npy")):
        path.unlink()
    return receipt


def _features(distinct: PrivatePairs, rows: Rows, encoder: ModelSource, dimensions: int) -> Array:
    """The embeddings stay on disk. Only the few features of each distinct pair are held."""
    from privray.runtime.capacity import find_capacity
    from privray.synthesis.embedding import embed_pairs

    def differences(part: Path) -> Array:
        return load_array(part)["difference"]

    say(f"Embedding {len(distinct):,} distinct pairs with {encoder.name}.")
    on_gpus = len(distinct) > _FEW_PAIRS and find_capacity().total("GPU") > 0
    with scratch() as folder:
        parts, _ = embed_pairs(distinct, encoder, ENCODER_FEATURES, folder, with_prompts=False, on_gpus=on_gpus)
        directions = Directions.of(map(differences, parts), rows.repeats(len(distinct)))
        return np.concatenate([directions.features(differences(part), dimensions) for part in parts])
