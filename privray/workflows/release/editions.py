"""Later editions of a noisy sum. Each is computed afresh from all its votes, with noise that was paid for at first."""

import secrets
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from privray.artifacts.charging import contents_of
from privray.artifacts.erasure import open_erasures
from privray.artifacts.publishing import Describe, Payment, PrivateInput, publish
from privray.artifacts.releases import Release, releases_at_hand
from privray.artifacts.specs import inputs_digest, record_reuse
from privray.artifacts.vote_index import TRUE_VOTES, VoteIndex, rows_folder
from privray.data.scanning import snapshot_of_release
from privray.data.selection import History, PrivatePairs, Selection, select
from privray.data.snapshot import Mask, Snapshot
from privray.ledger.opening import AnyLedger
from privray.mechanisms.votes.extension import Released, history_of_a_sum
from privray.methods import METHODS, Settings
from privray.methods.rules import Workspace
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.receipt import Claim, Receipt, Sign
from privray.runtime.arrays import load_array
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.workflows.inputs import PrivateData, report_selection
from privray.workflows.options import SpendingOptions
from privray.workflows.release import copying
from privray.workflows.release.extending import MismatchError, require_unpaid_elsewhere
from privray.workflows.resuming import is_same_model


def inputs_of(options: SpendingOptions, pairs: PrivatePairs) -> str:
    """Name all that a release depends on, but for the votes and the noise."""
    rules, settings = options.privacy_method.rules, options.settings
    if settings.editions and settings.editions > 1:
        # All of a charge's editions have one cost, and each one's receipt names its models.
        return inputs_digest(pairs, options.meaning_of_votes)
    cost = rules.cost(settings, rules.public_count(settings, pairs))
    return inputs_digest(pairs, cost, rules.inputs(settings), options.meaning_of_votes)


@dataclass(frozen=True)
class Editions:
    """One charge's editions. Its `index` is held, and has the receipt of any of them."""

    index: VoteIndex
    ledger: AnyLedger
    workspace: Workspace
    sign: Sign | None

    @property
    def left(self) -> int:
        return self.index.receipt.facts.editions - self.index.sums_drawn()

    def as_paid_for(self, data: PrivateData[Any]) -> PrivateData[Any]:
        """Fill in the options that were not given. Features are public, so a later edition may have other ones."""
        options, paid, facts = data.options, self.index.receipt, self.index.receipt.facts
        fixed = {"account": paid.account, "epsilon": paid.epsilon, "delta": paid.delta, "editions": facts.editions}
        differing = {name: then for name, then in fixed.items() if getattr(options, name) not in (None, then)}
        if options.by_person != facts.by_annotator:
            differing = {"protect": "person" if facts.by_annotator else "row"} | differing
        if differing:
            name, then = next(iter(differing.items()))
            raise MismatchError(f"that release has --{name} {then}, which an edition cannot change", differing)
        assert facts.encoder
        models = {"encoder": options.encoder or facts.encoder.name}
        models["prior"] = options.prior or (facts.prior and facts.prior.name)
        return replace(data, options=options.model_copy(update=fixed | models))

    def select(self, data: PrivateData[Any], snapshot: Snapshot) -> PrivatePairs:
        pairs = select(snapshot, data.rules, history_of_a_sum(snapshot, self.index.released()))
        data.settle_doubts(pairs, is_paying=False)
        require_unpaid_elsewhere(pairs, self.index.receipt, self.ledger)
        return pairs

    def with_the_same(self, options: SpendingOptions, pairs: PrivatePairs) -> Release | None:
        """Find an edition of just these rows and models, which can be copied for free."""
        charge, settings = self.ledger.charge(self.index.receipt.charge_id), options.settings
        assert charge
        wanted = self.index.editions_with(inputs_of(options, pairs))
        for release in releases_at_hand(charge, self.ledger):
            receipt, facts = release.receipt, release.receipt.facts
            has_same_models = all(
                is_same_model(given, used.name) if given and used else not (given or used)
                for given, used in ((settings.encoder, facts.encoder), (settings.prior, facts.prior))
            )
            if receipt.edition in wanted and has_same_models and not open_erasures(receipt, self.ledger):
                return release
        return None

    def require_one_left(self) -> None:
        if self.left < 1:
            raise InputError(f"all {self.index.receipt.facts.editions} of its editions are used")

    def publish_export(self, data: PrivateData[Any], pairs: PrivatePairs, options: SpendingOptions) -> Receipt:
        report_selection(pairs, is_public=True)
        history = pairs.telling.history
        if len(history.exchanges):
            say(f"{len(history.exchanges):,} rows of earlier editions are not in this export, and so not in this one.")
        self.ledger.list_data(contents_of(pairs.snapshot), extends=self.index.receipt.charge_id)
        facts = Facts(new_pairs=int((pairs.kept & ~history.released).sum()))
        source = data.as_input(pairs, inputs_of(data.options, pairs))
        return self._publish(source, data.options.settings, facts, partial(copying.describe, options))

    def publish_without(self, release: Release, kept: Mask, facts: Facts, describe: Describe) -> Receipt:
        """Compute the next edition from the `kept` rows of an earlier one, and their true votes."""
        receipt, about = release.receipt, release.receipt.facts
        ids = rows_folder(receipt.charge_id, receipt.edition)
        snapshot = snapshot_of_release(release.pairs, ids, self.workspace.scratch)
        snapshot.index["vote"], snapshot.is_thumbs = load_array(ids / TRUE_VOTES), release.is_thumbs
        history = History(np.ones_like(kept), np.zeros(len(kept), np.int64), left_out={"forgotten": ~kept})
        # They passed the guards before, and must not be chosen again.
        pairs = replace(
            select(snapshot, Selection(), history), rules=Selection(guards_text=not about.kept_telling_rows)
        )
        assert about.encoder and receipt.epsilon
        prior = about.prior.name if about.prior else None
        settings = Settings(epsilon=receipt.epsilon, encoder=about.encoder.name, prior=prior)
        return self._publish(PrivateInput(pairs, [], self.index.settings, True), settings, facts, describe)

    def _publish(self, source: PrivateInput, settings: Settings, facts: Facts, describe: Describe) -> Receipt:
        """No edition's noise is kept, so one that a crash cuts short stays used, and is never drawn again."""
        paid, pairs, workspace = self.index.receipt, source.pairs, self.workspace
        rules = METHODS[paid.mechanism].rules
        draft = rules.draft(plan := rules.plan_of(paid), settings, source, workspace)
        is_new = pairs.kept & ~pairs.telling.history.released
        added = Released.of(pairs.snapshot, is_new, np.zeros_like(is_new), pairs.quotes_in(is_new))
        drawn, most = self.index.sums_drawn(), paid.facts.editions
        edition = self.index.add(added, paid.mechanism, workspace.out, source.digest or secrets.token_hex(16))
        charge, lease = self.ledger.charge(edition), self.ledger.lease_step(paid.charge_id, most - 1)
        if charge is None or lease is None:
            raise InputError(f"the ledger has used all {most} editions of this release")
        number = 1 + max(drawn, lease)
        say(f"Nothing is charged: this is edition {number} of the {most} that {paid.guarantee} paid for.")

        def write(stage: Path) -> Receipt:
            own, limits = draft.write(Payment(charge, workspace.coins or Coins(), stage))
            own |= Facts.read(plan.parameters()) | Facts(edition=edition, edition_number=number) | facts
            return Receipt.making(Claim(paid.mechanism, plan.guarantee, own, plan.protected(), limits), paid.paid)

        try:
            reference = record_reuse(edition, source.locations, pairs)
            return publish(workspace.out, write, self.sign, partial(describe, reference))
        finally:
            for path in list(workspace.state.glob("features-*")):
                path.unlink()
