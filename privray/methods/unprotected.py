"""`--method dpo`: a run on true votes, which is recorded in the ledger and claims nothing."""

from collections.abc import Iterator
from typing import Any

from privray.artifacts.charging import data_digest
from privray.artifacts.publishing import Draft, PrivateInput
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.mechanisms.votes.randomized_response import break_ties
from privray.methods import Settings
from privray.methods.rules import Rules, Workspace
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Receipt
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.training.plan import UnprotectedVotes


class NoPlan:
    guarantee = Guarantee(Unit.NONE)

    def parameters(self) -> dict[str, Any]:
        return {}

    def protected(self) -> str:
        return "Nothing. This run is not private."


class Unprotected(Rules[NoPlan]):
    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        return NoPlan.guarantee

    def plan(self, settings: Settings, pairs: PrivatePairs) -> NoPlan:
        return NoPlan()

    def plan_of(self, receipt: Receipt) -> NoPlan:
        return NoPlan()

    def draft(self, plan: NoPlan, settings: Settings, source: PrivateInput, workspace: Workspace) -> Draft:
        warn(f"--method {self.method.name} is not private: the model may give away any vote and any text.")
        limits = ["The votes, the prompts and the responses: the model and its metrics may reveal any."]
        return Draft(lambda _: (Facts(pairs=len(source.pairs)), limits))

    def training_data(self, settings: Settings, pairs: PrivatePairs, workspace: Workspace) -> UnprotectedVotes:
        record, digest = workspace.state / "data.sha256", data_digest(pairs)
        if record.exists() and record.read_text() != digest:
            raise InputError("the data has changed since this run began, so it cannot be resumed")
        record.write_text(digest)
        # Nothing is claimed for these coins, and they must fall the same way on a resume.
        write_pairs(pairs, break_ties(pairs.snapshot.index["vote"], Coins(b"dpo")), workspace.scratch / PAIRS, None)
        return UnprotectedVotes(workspace.scratch / PAIRS)

    def problems(self, receipt: Receipt) -> Iterator[str]:
        if (receipt.unit, receipt.epsilon, receipt.charged.unit) != (Unit.NONE, None, Unit.NONE):
            yield f"the receipt claims privacy for {self.method.name}, which has none"
