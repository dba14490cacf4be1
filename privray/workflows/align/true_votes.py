"""Runs that hold true votes while they train: pay for them, and stage the votes, which never enter `--out`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from privray.artifacts.charging import Payer, data_digest
from privray.artifacts.specs import record_source, write_spec
from privray.artifacts.vote_index import index_people
from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.ledger.opening import open_ledger
from privray.mechanisms.votes.randomized_response import break_ties
from privray.methods import Votes
from privray.methods.rules import StepPlan
from privray.privacy.coins import Coins
from privray.privacy.receipt import Cost, Receipt, read_receipt
from privray.runtime.arrays import save_array
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder
from privray.runtime.storage import staged, write_atomically
from privray.training.data import PrivateVotes, StepBudget, UnprotectedVotes
from privray.workflows.align.options import AlignOptions
from privray.workflows.inputs import PrivateData, report_selection
from privray.workflows.release.votes import Prepared
from privray.workflows.synth import private_prompts


@contextmanager
def preparing(
    data: PrivateData[Any], snapshot: Snapshot, payer: Payer, temporary: Path, coins: Coins | None
) -> Iterator[Prepared]:
    """As `votes.preparing`. Each such run is paid for in full."""
    data.settle_doubts(pairs := data.select(snapshot))
    yield Prepared(pairs, partial(_publish, data, pairs, payer))


def _publish(data: PrivateData[Any], pairs: PrivatePairs, payer: Payer, options: Any) -> Receipt:
    """Charge for every step, and make `payer.out` appear with its receipt and config."""
    method = options.privacy_method
    report_selection(pairs, is_public=method.is_private and not method.protects_text)
    if method.is_private:
        plan = method.rules.plan(options, pairs)
        parameters, limits = method.rules.claims(plan, pairs)
        cost, parameters, protected = plan.guarantee, parameters | plan.parameters(), plan.protected()
    else:
        warn(f"--method {method.name} is not private: the model may give away any vote and any text.")
        plan, cost, parameters = None, method.rules.cost(options), {"pairs": len(pairs)}
        protected = "Nothing. This run is not private."
        limits = ["The votes, the prompts and the responses: the model and its metrics may reveal any."]
    paying = payer.paying(pairs, cost, method.name, plan, steps=plan and plan.steps)
    with paying as (charge, _), staged(payer.out) as stage:
        write_spec(stage, options.command, options, record_source(charge.id, data.locations, pairs))
        if plan:
            write_atomically(binding_file(charge.id), _binding(pairs, plan, options))
        if method.protects_text:
            # A reward model's run can rank responses to prompts that are then published.
            private_prompts.remember(charge.id, private_prompts.question_keys(pairs.snapshot.questions()))
        index_people(charge.id, pairs, data.index_settings)
        return Receipt(
            **Cost.of(cost).model_dump(),
            mechanism=method.name,
            account=charge.account,
            charge_id=charge.id,
            charged=Cost.of(charge.cost),
            parameters=parameters,
            protected=protected,
            not_protected=limits + payer.other_charges(charge),
        ).seal(stage, sign=payer.sign)


def prepare(
    pairs: PrivatePairs, options: AlignOptions, out: Path, state: Path, temporary: Path, coins: Coins | None
) -> PrivateVotes | UnprotectedVotes:
    """Put the true pairs in the scratch folder, once sure that they and the plan are what was paid for."""
    method, index = options.privacy_method, pairs.snapshot.index
    if method.trains_on is Votes.UNPROTECTED:
        record, digest = state / "data.sha256", data_digest(pairs)
        if record.exists() and record.read_text() != digest:
            raise InputError("the data has changed since this run began, so it cannot be resumed")
        record.write_text(digest)
        # Nothing is claimed for these coins, and they must fall the same way on a resume.
        write_pairs(pairs, break_ties(index["vote"], Coins(b"dpo")), temporary / PAIRS, None)
        return UnprotectedVotes(temporary / PAIRS)

    receipt, ledger = read_receipt(out), open_ledger(options.ledger, create=False)
    plan, binding = method.rules.plan_of(receipt), binding_file(receipt.charge_id)
    if not binding.exists() or ledger.charge(receipt.charge_id) is None:
        raise InputError(f"the run in {out} can only go on with the PRIVRAY_HOME and the ledger that it began with")
    if binding.read_text() != _binding(pairs, plan, options) or not method.rules.follows(plan, options, pairs):
        raise InputError(
            "the data, the config or the receipt has changed since this run began, so it cannot be resumed"
        )
    # Secret coins: under known ones, a record that shifts the others' positions would change their ties.
    positions = write_pairs(pairs, break_ties(index["vote"], coins or Coins()), temporary / PAIRS, None)
    save_array(annotators := temporary / "annotators.npy", index["annotator"][positions])
    owner_metrics = owner_folder("charges", receipt.charge_id) / "metrics.jsonl"
    budget = StepBudget(ledger.location, receipt.charge_id, owner_metrics, ledger.token)
    return PrivateVotes(temporary / PAIRS, plan, budget, annotators, options.clipping == "opacus", coins)


def binding_file(charge_id: str) -> Path:
    """It ties an unfinished run to its data, and goes when the run is finished."""
    return owner_folder("charges", Path(charge_id).name) / "binding.sha256"


def _binding(pairs: PrivatePairs, plan: StepPlan, options: AlignOptions) -> str:
    order = (options.method, options.sft, options.batch_size, options.seed)
    bound = (data_digest(pairs), str(plan.guarantee), sorted(plan.parameters().items()), order)
    return hashlib.sha256(repr(bound).encode()).hexdigest()
