"""Central noise: one noisy sum fits a reward, whose votes on the data's own pairs are free to use."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit

from privray.artifacts.charging import data_digest
from privray.artifacts.publishing import Draft, Payment, PrivateInput
from privray.artifacts.releases import SOFT_LABELS
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.mechanisms.central import SENSITIVITY, CentralPlan, guarantee_of, noisy_sum
from privray.mechanisms.votes.randomized_response import public_counts
from privray.methods import DEFAULT_ENCODER, Settings
from privray.methods.rules import Rules, Workspace, delta_for
from privray.models.source import ModelSource, find_model
from privray.privacy.facts import Facts, ModelName, Signal
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt
from privray.reward.from_a_sum import ENCODER_FEATURES, Array, Directions, Rows, SumModel, distinct_pairs, log_odds
from privray.runtime.arrays import load_array, save_array
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.storage import private_file


class Central(Rules[CentralPlan]):
    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        return guarantee_of(settings.epsilon, delta_for(settings, count), settings.by_person)

    def inputs(self, settings: Settings) -> object:
        return settings.encoder or DEFAULT_ENCODER

    def plan(self, settings: Settings, pairs: PrivatePairs) -> CentralPlan:
        if pairs.snapshot.is_thumbs:
            raise InputError("--method central compares two responses, and this data has thumbs; use privdpo")
        delta = delta_for(settings, self.public_count(settings, pairs))
        return CentralPlan.calibrated(settings.epsilon, delta, by_annotator=settings.by_person)

    def plan_of(self, receipt: Receipt) -> CentralPlan:
        return receipt.plan(CentralPlan)

    def draft(self, plan: CentralPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        pairs, encoder = source.pairs, find_model(settings.encoder or DEFAULT_ENCODER)
        counts = public_counts(pairs, by_person=plan.by_annotator)
        distinct, rows = distinct_pairs(pairs, by_annotator=plan.by_annotator)
        dimensions = plan.dimensions(rows.people_count)
        # A rerun replays the noise, which would cancel between two different sums. So it must have the very same
        # features, and those differ in their last digits with the number of threads.
        name = hashlib.sha256(f"{data_digest(pairs)} {dimensions} {encoder.revision}".encode()).hexdigest()[:32]
        if not (kept := workspace.state / f"features-{name}.npy").exists():
            with private_file(kept) as file:
                np.save(file, _features(distinct, rows, encoder, dimensions))
        features = np.array(load_array(kept))
        model = SumModel.of(features, rows, plan.noise_std)

        def write(payment: Payment) -> tuple[Facts, list[str]]:
            total = noisy_sum(features, rows, pairs.snapshot.index["vote"][pairs.kept], plan, payment.coins)
            margins = np.zeros(len(pairs.kept))
            margins[pairs.kept] = log_odds(features, model.weights(total))[rows.pairs]
            positions = write_pairs(pairs, margins < 0, payment.stage / PAIRS, None)
            save_array(payment.stage / SOFT_LABELS, expit(np.abs(margins[positions])).astype(np.float32))
            reward = Facts(
                encoder=ModelName(name=encoder.name, revision=encoder.revision),
                features=features.shape[1],
                people=rows.people_count,
                signal=Signal(z=round(model.signal(total), 2)),
            )
            return counts | reward, plan.not_protected(counts, lacks_ties=pairs.snapshot.lacks_ties)

        return Draft(write, bound_to=hashlib.sha256(features.data).hexdigest())

    def problems(self, receipt: Receipt) -> Iterator[str]:
        if receipt.facts.sensitivity != SENSITIVITY:
            yield f"the receipt's noise is not scaled to a sensitivity of {SENSITIVITY:g}"
        yield from super().problems(receipt)


def _features(distinct: PrivatePairs, rows: Rows, encoder: ModelSource, dimensions: int) -> Array:
    """Compute the few features of each distinct pair. The embeddings stay on disk."""
    from privray.reward.embedding import embed_pairs

    def differences(part: Path) -> Array:
        return load_array(part)["difference"]

    say(f"Embedding {len(distinct):,} distinct pairs with {encoder.name}.")
    with scratch() as folder:
        parts, _ = embed_pairs(distinct, encoder, ENCODER_FEATURES, folder, with_prompts=False)
        directions = Directions.of(map(differences, parts), rows.repeats(len(distinct)))
        return np.concatenate([directions.features(differences(part), dimensions) for part in parts])
