"""Choose the method for a run that protects each person and names none. It reads only public counts."""

from dataclasses import replace

import numpy as np

from privray.artifacts.charging import Payer, earlier_charges
from privray.data.snapshot import Snapshot
from privray.methods import CENTRAL, NO_ENCODER, PRIVDPO, usual_encoder
from privray.models.source import find_model
from privray.privacy import risk
from privray.runtime.console import say
from privray.runtime.errors import BudgetError, InputError
from privray.workflows.align.options import AlignOptions
from privray.workflows.inputs import PrivateData
from privray.workflows.options import flag
from privray.workflows.release.earlier import payments_for


def encoder_at_hand() -> str | None:
    """Name the usual encoder, unless it cannot be had, as on a machine with no network."""
    if (name := usual_encoder()) is None:
        return None
    try:
        return find_model(name).name
    except InputError:
        say(f"The encoder {name} cannot be had here, so this run goes without one.")
        return None


def is_open(options: AlignOptions) -> bool:
    return options.by_person and "method" not in options.model_fields_set


def with_method(data: PrivateData[AlignOptions], snapshot: Snapshot, payer: Payer) -> PrivateData[AlignOptions]:
    changes, reason = _choose(data.options, snapshot, payer)
    options = data.options.model_copy(update={"method": PRIVDPO.name} | changes)
    say(f"Using --method {options.method}, because {reason}.")
    return replace(data, options=options)


def _choose(options: AlignOptions, snapshot: Snapshot, payer: Payer) -> tuple[dict[str, object], str]:
    if given := options.given("loss", "denoise", "max_per_annotator", "ties"):
        return {}, f"{flag(given[0])} is for that"
    for method in () if options.fresh_coins else (PRIVDPO, CENTRAL):
        payments = payments_for(snapshot, payer.ledger, method.rules.mechanism, with_people=True)
        if any(payer.account in (None, charge.account) for charge in payments) and not payer.may_be_finishing(payments):
            return {"method": method.name}, "some of these rows or people were released that way before"
    votes, people, epsilon = len(snapshot.index), len(np.unique(snapshot.keys["person"])), options.settings.epsilon
    editions = risk.best_editions(votes, people, epsilon)
    worth = f"one flipped vote from each of {people:,} people is worth {risk.of_flips(people, epsilon):,.0f} true ones"
    if not editions:
        return {}, f"{worth}, and a noisy sum would not clearly do better"
    cost = CENTRAL.rules.cost(options.settings, people)
    accounts = [payer.account] if payer.account else {one.account for one in earlier_charges(payer.ledger, snapshot)}
    try:
        for account in filter(None, accounts):
            payer.ledger.balance(account).require_chance(cost)
    except (BudgetError, InputError):
        return {}, "the account has no room for the δ that central needs"
    if options.encoder == NO_ENCODER or not (options.encoder or encoder_at_hand()):
        return {}, "central needs an encoder"
    reason = f"{worth}, and a noisy sum keeps all {votes:,}. It pays for {editions} edition(s); --editions changes that"
    return {"method": CENTRAL.name, "editions": editions}, reason
