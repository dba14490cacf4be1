"""Find what was released from these rows before, so that they are not paid for again by accident."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from privray.artifacts.charging import Payer, Purchase, earlier_charges
from privray.artifacts.erasure import open_erasures
from privray.artifacts.releases import Release, releases_at_hand
from privray.artifacts.specs import inputs_digest_of
from privray.artifacts.vote_index import open_index
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot
from privray.ledger.accounts import Charge
from privray.ledger.opening import AnyLedger
from privray.mechanisms.votes.randomized_response import MECHANISM, VotePlan
from privray.methods.rules import Workspace
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Kind, Receipt
from privray.runtime.errors import ChoiceError, InputError
from privray.workflows.choices import Choice, ask
from privray.workflows.inputs import PrivateData
from privray.workflows.release import extending
from privray.workflows.release.extending import Extension, MismatchError


def releases_of(pairs: PrivatePairs, payer: Payer, plan: VotePlan) -> list[Charge]:
    """List the charges for flipped votes on any of these rows, or else by any of these people, the newest first."""
    found = payments_for(pairs.snapshot, payer.ledger, MECHANISM)
    if not found and plan.max_per_annotator:
        found = payments_for(pairs.snapshot, payer.ledger, MECHANISM, with_people=True)
        # An id such as 17 may be another person's on another account.
        found = [charge for charge in found if charge.id and payer.account in (None, charge.account)]
    return [] if payer.may_be_finishing(found) and payer.would_replay(Purchase(MECHANISM, plan, pairs)) else found


def payments_for(snapshot: Snapshot, ledger: AnyLedger, mechanism: str, *, with_people: bool = False) -> list[Charge]:
    if not any(one.mechanism == mechanism for one in earlier_charges(ledger, snapshot, with_people=with_people)):
        return []
    every = earlier_charges(ledger, snapshot, with_people=with_people, latest=False)
    paid = (ledger.charge(one.extends) if one.extends else one for one in every if one.mechanism == mechanism)
    return sorted({charge.number: charge for charge in paid if charge}.values(), key=lambda charge: -charge.number)


def first_that_extends(
    releases: list[Charge],
    data: PrivateData[Any],
    snapshot: Snapshot,
    payer: Payer,
    workspace: Workspace,
    held: ExitStack,
) -> Extension:
    """Extend the newest release that can be, and hold its index in `held`. If none can, ask what to do."""
    refusals = []
    for charge in releases:
        try:
            with ExitStack() as trying:
                extension = _extend(charge, data, snapshot, payer, workspace, trying)
                held.push(trying.pop_all())
                return extension
        except ChoiceError:
            raise
        except InputError as refusal:
            refusals.append(refusal)

    # Where several were refused, one that only needs other options is the one to offer.
    charge, error = min(zip(releases, refusals, strict=True), key=lambda both: not isinstance(both[1], MismatchError))
    raise _refused(charge, error, data)


def with_editions(
    pairs: PrivatePairs, payer: Payer, mechanism: str, apart_from: Path | None
) -> tuple[Charge, Receipt] | None:
    """Find the newest charge for several editions that has any of these rows or people, and one of its receipts."""
    payments = payments_for(pairs.snapshot, payer.ledger, mechanism, with_people=True)
    for charge in [] if payer.may_be_finishing(payments) else payments:
        is_apart = apart_from and charge.output.startswith(f"{apart_from}/")
        if charge.id and payer.account in (None, charge.account) and not is_apart:
            for _, _, receipt in payer.ledger.receipts(charge=charge.id):
                if receipt.kind is Kind.PREDICTED and receipt.facts.editions > 1:
                    return charge, receipt
    return None


@contextmanager
def asking_if_refused(charge: Charge, data: PrivateData[Any]) -> Iterator[None]:
    try:
        yield
    except ChoiceError:
        raise
    except InputError as error:
        raise _refused(charge, error, data) from None


def _refused(charge: Charge, error: InputError, data: PrivateData[Any]) -> ChoiceError:
    free = [Choice(error.as_released, "Free. It extends that release.")] if isinstance(error, MismatchError) else []
    question = f"Rows or people of this data were released before, {_where(charge)}, but {str(error).rstrip('.')}."
    return ask(question, *free, _pay_again(charge.cost, data))


def _extend(
    charge: Charge, data: PrivateData[Any], snapshot: Snapshot, payer: Payer, workspace: Workspace, held: ExitStack
) -> Extension:
    if not charge.id:
        raise InputError("PRIVRAY_TOKEN may not spend on that account")
    signed = [one for _, _, one in payer.ledger.receipts(charge=charge.id)]
    receipts = signed or [one.receipt for one in releases_at_hand(charge, payer.ledger)]
    if not receipts:
        raise InputError(
            f"that release was never finished, or has moved. To finish it for free, repeat its command with --out "
            f"{charge.output}; if it has moved, give --extend its folder"
        )
    index = held.enter_context(open_index(receipts[0], payer.ledger))
    data = extending.as_first_released(data, index, is_asked_for=False)
    return extending.prepare(data, snapshot, index, payer.ledger, workspace, payer.sign)


def same_payment(
    data: PrivateData[Any], pairs: PrivatePairs, payer: Payer, inputs: str, *, apart_from: Path | None
) -> Release | None:
    """Find the output of a charge for just these `inputs`, where a mechanism's outputs cannot be extended.

    It gives None if these rows are new to the mechanism. Otherwise it asks.
    Payments for outputs inside the folder `apart_from` do not count.
    """
    rules = data.options.privacy_method.rules
    payments = payments_for(pairs.snapshot, payer.ledger, rules.mechanism)
    payments = [charge for charge in payments if not (apart_from and charge.output.startswith(f"{apart_from}/"))]
    if not payments or payer.may_be_finishing(payments):
        return None

    usable = []
    for charge in (charge for charge in payments if charge.id):
        for release in releases_at_hand(charge, payer.ledger, rules.released_files):
            if open_erasures(release.receipt, payer.ledger) or release.receipt.facts.random_reward:
                continue
            if inputs_digest_of(charge.id) == inputs and payer.account in (None, charge.account):
                return release
            usable.append(release)

    unset = dict.fromkeys(data.given.given(*data.given.private_only(), "epsilon", "delta", "account"))
    free = [Choice(unset | {"data": str(one.folder)}, "Free. It uses that release as it is.") for one in usable[:1]]
    cause = "not with just these rows and options" if usable else "no folder with that release is at hand to use"
    raise ask(
        f"Rows of this data were released before, {_where(payments[0])}, but {cause}.",
        *free,
        _pay_again(payments[0].cost, data),
    )


def _where(charge: Charge) -> str:
    place = f"to {charge.output} " if charge.output else ""
    return f"{place}at {charge.cost} on account {charge.account!r}"


def _pay_again(before: Guarantee, data: PrivateData[Any]) -> Choice:
    outcome = f"Pays ε = {data.options.epsilon:g} again, which adds to the ε = {float(before.epsilon):g} before."
    return Choice({"fresh_coins": True}, outcome)
