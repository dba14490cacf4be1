"""Check a receipt: its sums by its method's own rules, its signature, and its charges in the ledger."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privray.artifacts.erasure import open_erasures
from privray.artifacts.specs import is_made_from_a_folder
from privray.ledger.accounts import Charge, State
from privray.ledger.opening import AnyLedger, open_ledger
from privray.methods import METHODS, PRIVDPO
from privray.methods.rules import PerStepRules, Rules
from privray.privacy.accounting import Gaussian, events_of
from privray.privacy.guarantee import weakest
from privray.privacy.receipt import (
    FEDERATED,
    POST_PROCESSING,
    RANDOMIZED_RESPONSE,
    Kind,
    Receipt,
    read_receipt,
    signing_key,
)
from privray.runtime.errors import InputError, PrivRayError

_MALFORMED = (KeyError, IndexError, TypeError, ValueError, ArithmeticError)


def rules_of(receipt: Receipt) -> Rules[Any] | None:
    method = PRIVDPO if receipt.mechanism == RANDOMIZED_RESPONSE else METHODS.get(receipt.mechanism)
    return method.rules if method else None


@dataclass(frozen=True)
class Findings:
    problems: list[str]
    # Its receipt is still true, but it must not be used or signed off.
    erasures: list[str]
    charge_unchecked_because: str | None
    signature_checked: bool
    # How many more charges like its own fit its account. None if that has no cap, or is not at hand.
    runs_left: int | None


def check_receipt(folder: Path, location: str | None, trusted: str | None = None) -> Findings:
    """Everything but its files. A ledger that was asked for by name must be there, and have the charge."""
    receipt, key = read_receipt(folder), signing_key(folder)
    problems, ledger_key, runs_left = lineage_problems(receipt), None, None
    erasures: list[str] = []
    if receipt.totals != receipt.lineage_totals():
        problems.append("the totals are not the sum of the lineage's charges")
    try:
        ledger = open_ledger(location, create=False)
        charge_problems, unchecked = _check_charges(receipt, ledger, is_named=bool(location))
        if charge := ledger.charge(receipt.charge_id):
            runs_left = ledger.balance(charge.account).room_for(charge.spending)
        if charge or receipt.mechanism == FEDERATED:
            ledger_key = ledger.public_key()
        if not (receipt.signature or trusted) and _was_signed(folder, receipt, ledger):
            charge_problems.append("the ledger signed this receipt, but its signature has been removed")
        erasures = [f"This {found}" for found in open_erasures(receipt, ledger)]
    except PrivRayError as error:
        if location:
            raise
        charge_problems, unchecked = [], str(error)
    # The coordinator's ledger signs a federated model, and the one at hand may be a silo's.
    expected = trusted or (None if receipt.mechanism == FEDERATED and ledger_key != key else ledger_key)
    if receipt.signature and not key:
        problems.append("the receipt was changed after it was signed")
    elif key and expected and key != expected:
        problems.append(
            f"the receipt was signed by another key than {'--public-key' if trusted else 'that of the ledger'}"
        )
    elif trusted and not key:
        problems.append("the receipt is not signed")
    problems, erasures = (list(dict.fromkeys(found)) for found in (problems + charge_problems, erasures))
    return Findings(problems, erasures, unchecked, key is not None and key == expected, runs_left)


def known_flaws(receipt: Receipt) -> list[str]:
    """Give those of `lineage_problems` that need no accountant, for a page that must be quick."""
    return [flaw for entry in receipt.lineage() if (rules := rules_of(entry)) for flaw in rules.flaws(entry)]


def _was_signed(folder: Path, receipt: Receipt, ledger: AnyLedger) -> bool:
    places = (str(folder), str(folder.parent))
    if receipt.mechanism == FEDERATED:
        # Its charges are in other ledgers, so this one has only the event.
        with suppress(InputError):
            return any(place in places for place in ledger.federated_places())
        return False

    def identity(one: Receipt) -> tuple[Any, ...]:
        return one.created, one.mechanism, one.base_model, one.kind

    twins = [out for _, out, one in ledger.receipts(charge=receipt.charge_id) if identity(one) == identity(receipt)]
    # Earlier releases gave an unsigned copy of a release its original's time.
    is_copy = not (receipt.parents or receipt.base_model) and is_made_from_a_folder(folder)
    return any(out in places or not is_copy for out in twins)


def lineage_problems(receipt: Receipt) -> list[str]:
    """Where an ε does not follow from its parameters."""
    problems: list[str] = []
    for entry in receipt.lineage():
        try:
            problems += _claim_problems(entry)
        except _MALFORMED:
            problems.append(f"the {entry.mechanism} receipt lacks the parameters that its ε rests on")
    return problems


def _claim_problems(receipt: Receipt) -> Iterator[str]:
    if rules := rules_of(receipt):
        yield from rules.problems(receipt)
        yield from rules.flaws(receipt)
    elif receipt.mechanism in POST_PROCESSING:
        if (receipt.guarantee, receipt.paid) != ((parent := receipt.parents[0]).guarantee, parent.paid):
            yield f"the receipt says {receipt.guarantee}, which is not its source's {parent.guarantee} and charge"
    elif receipt.mechanism == FEDERATED:
        silos = receipt.parents[: len(receipt.facts.silos or ())]
        if receipt.guarantee != (least := weakest([silo.guarantee for silo in silos])):
            yield f"the receipt says {receipt.guarantee}, but its weakest silo has {least}"
    else:
        yield f"this PrivRay does not know the mechanism {receipt.mechanism!r}"


def _check_charges(receipt: Receipt, ledger: AnyLedger, *, is_named: bool) -> tuple[list[str], str | None]:
    """Problems, and why a charge went unchecked."""
    problems, unchecked = [], None
    in_silos = {silo.charge_id for one in receipt.lineage() if one.kind is Kind.FEDERATED_RUN for silo in one.parents}
    for entry in receipt.lineage():
        charge = ledger.charge(entry.charge_id)
        if charge is None and entry.charge_id in in_silos:
            unchecked = "each silo's charge is in that silo's own ledger"
        elif charge is None and not (is_named and entry is receipt) and not _has_account(ledger, entry.account):
            unchecked = f"this ledger has no account {entry.account!r}"
        elif charge is None:
            problems.append(f"the ledger has no charge {entry.charge_id}")
        elif (charge.state, charge.account, charge.cost) != (
            State.COMMITTED,
            entry.account,
            entry.charged.guarantee,
        ):
            problems.append(
                f"the receipt says {entry.charged.guarantee} on {entry.account!r}, but the ledger has "
                f"{charge.cost} {charge.state} on {charge.account!r}"
            )
        elif entry.edition != charge.id and not _extends(ledger.charge(entry.edition), charge.id):
            problems.append(f"the ledger has no committed extension {entry.edition} of charge {charge.id}")
        elif isinstance(rules_of(entry), PerStepRules) and ledger.steps_paid(charge.id) != entry.facts.steps:
            problems.append(f"the receipt's steps are not the {ledger.steps_paid(charge.id)} that the ledger has")
        elif entry.facts.editions > 1 and ledger.steps_paid(charge.id) != entry.facts.editions - 1:
            problems.append("the receipt's editions are not those that the ledger was paid for")
        elif charge.events and _stated_events(entry) not in (None, charge.events):
            problems.append("the receipt's noise is not the noise that the ledger was paid for")
    return problems, unchecked


def _has_account(ledger: AnyLedger, name: str) -> bool:
    return any(balance.name == name for balance in ledger.balances())


def _stated_events(receipt: Receipt) -> tuple[Gaussian, ...] | None:
    """Give the receipt's noise, or None if it has no plan. `lineage_problems` reports missing parameters."""
    with suppress(*_MALFORMED):
        return events_of(rules.plan_of(receipt)) if (rules := rules_of(receipt)) else None
    return None


def _extends(extension: Charge | None, charge_id: str) -> bool:
    return extension is not None and (extension.extends, extension.state) == (charge_id, State.COMMITTED)
