"""Central noise: one noisy sum fits a reward, whose votes on the data's own pairs are free to use."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit

from privray.artifacts.charging import data_digest
from privray.artifacts.publishing import Draft, Payment, PrivateInput
from privray.artifacts.releases import SOFT_LABELS
from privray.artifacts.vote_index import TRUE_VOTES, begin_index, rows_folder
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.mechanisms.central import SENSITIVITY, CentralPlan, guarantee_of, noisy_sum
from privray.mechanisms.votes.randomized_response import public_counts
from privray.methods import Settings
from privray.methods.rules import Rules, Workspace, delta_for
from privray.privacy.facts import Facts, Signal
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Receipt
from privray.reward.basis import Basis, load_features
from privray.reward.embedding import write_features
from privray.reward.encoder import Describers
from privray.reward.fit import Rows, SumModel, distinct_pairs, log_odds
from privray.runtime.arrays import save_array
from privray.runtime.console import say
from privray.runtime.home import scratch
from privray.runtime.storage import file_digest, private_file


class Central(Rules[CentralPlan]):
    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        return guarantee_of(settings.epsilon, delta_for(settings, count), settings.by_person)

    def inputs(self, settings: Settings) -> object:
        return settings.encoder_name, settings.prior, settings.editions or 1

    def plan(self, settings: Settings, pairs: PrivatePairs) -> CentralPlan:
        delta, editions = delta_for(settings, self.public_count(settings, pairs)), settings.editions or 1
        return CentralPlan.calibrated(settings.epsilon, delta, by_annotator=settings.by_person, editions=editions)

    def plan_of(self, receipt: Receipt) -> CentralPlan:
        return receipt.plan(CentralPlan)

    def draft(self, plan: CentralPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        """Draft any edition. The first is paid for with its charge, and each later one is one of that one's steps."""
        pairs, models = source.pairs, Describers.find(settings.encoder_name, settings.prior)
        counts = public_counts(pairs, by_person=plan.by_annotator)
        distinct, rows = distinct_pairs(pairs, by_annotator=plan.by_annotator)
        affordable = plan.affordable(rows.people_count)
        # A rerun replays the noise, which would cancel between two different sums. So it must have the very same
        # features, and those differ in their last digits with the number of threads.
        name = hashlib.sha256(f"{data_digest(pairs)} {affordable} {models.revisions}".encode()).hexdigest()[:32]
        if not (kept := workspace.state / f"features-{name}").exists():
            _write_features(distinct, rows, models, affordable, kept)
        basis = Basis.load(kept.with_suffix(".npz"))
        features = load_features(kept, basis.size)
        model = SumModel.of(features, rows, plan.noise_std)

        def write(payment: Payment) -> tuple[Facts, list[str]]:
            votes = pairs.snapshot.index["vote"]
            total = noisy_sum(features, rows, votes[pairs.kept], plan, payment.coins)
            weights, margins = model.weights(total, basis.blocks), np.zeros(len(votes))
            # A thumb is up if its response is better than the usual one, however many of all the thumbs are up.
            weights[: basis.has_constant] = 0
            margins[pairs.kept] = log_odds(features, weights)[rows.pairs]
            charge = payment.charge
            with source.names_kept(rows_folder(charge.extends or charge.id, charge.id)) as ids:
                positions = write_pairs(pairs, margins < 0, payment.stage / PAIRS, ids)
                if ids and plan.editions > 1 and source.index_settings.annotator_column:
                    save_array(ids / TRUE_VOTES, votes[positions])
            if plan.editions > 1 and not charge.extends:
                begin_index(charge.id, pairs, np.zeros_like(pairs.kept), source.index_settings, source.digest or "")
            save_array(payment.stage / SOFT_LABELS, expit(np.abs(margins[positions])).astype(np.float32))
            basis.rewards(weights, models.default_features()).save(payment.stage)
            signal = Signal(z=round(model.signal(total, has_constant=basis.has_constant), 2))
            reward = models.as_facts() | Facts(features=basis.size, people=rows.people_count, signal=signal)
            reward |= Facts(feedback="thumbs") if pairs.snapshot.is_thumbs else Facts()
            return counts | reward, plan.not_protected(counts, lacks_ties=pairs.snapshot.lacks_ties)

        return Draft(write, bound_to=file_digest(kept), steps=plan.editions - 1 or None)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        if receipt.facts.sensitivity != SENSITIVITY:
            yield f"the receipt's noise is not scaled to a sensitivity of {SENSITIVITY:g}"
        if receipt.facts.edition_number > receipt.facts.editions:
            yield f"this is edition {receipt.facts.edition_number}, but the noise covers only {receipt.facts.editions}"
        yield from super().problems(receipt)


def _write_features(distinct: PrivatePairs, rows: Rows, models: Describers, affordable: float, path: Path) -> None:
    """Write each distinct pair's features, and beside them their basis."""
    say(f"Embedding {len(distinct):,} distinct rows with {models.encoder.name}.")
    with scratch() as folder, private_file(path) as file:
        write_pairs(distinct, np.zeros_like(distinct.kept), folder / PAIRS, None)
        every = np.arange(len(distinct))
        basis = write_features(models, folder / PAIRS, every, affordable, file, rows.repeats(len(distinct)))
        basis.save(path.with_suffix(".npz"))
