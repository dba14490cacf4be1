"""After an erasure: keep the person out of all that is made later, and refuse whatever still holds them."""

from collections import Counter
from collections.abc import Iterable

from privray.artifacts.vote_index import forgotten_under
from privray.data.identity import Forgotten
from privray.ledger.accounts import Charge
from privray.ledger.opening import AnyLedger, ledger_at_hand
from privray.privacy.facts import Holders
from privray.privacy.receipt import Kind, Receipt, has_receipt
from privray.runtime.errors import InputError
from privray.runtime.locations import locate


def forgotten_in(erasures: Iterable[Charge]) -> Forgotten:
    """Give the people whom these erasures name, from the indexes in the owner's folder."""
    forgotten = Forgotten()
    for (root, account), count in Counter((erasure.extends, erasure.account) for erasure in erasures).items():
        try:
            forgotten |= forgotten_under(str(root), count)
        except InputError as error:
            raise InputError(
                f"account {account!r} has forgotten people, and PrivRay needs their index to leave them out, but "
                f"{error}"
            ) from None
    return forgotten


def open_erasures(receipt: Receipt, ledger: AnyLedger) -> list[str]:
    """Describe each erasure of someone whom this artifact holds, or may hold. Each goes after the artifact's name."""
    erasures = ledger.erasures()
    return [
        f"{verb} someone who was forgotten on {erasure.created[:10]}, on account {erasure.account!r}. "
        + _way_on(receipt, erasure, erasures, ledger)
        for erasure, verb in _holding(receipt, erasures, ledger)
    ]


def require_nobody_forgotten(what: object, receipts: Iterable[Receipt], location: str | None) -> None:
    """Refuse to make anything from `what`, or to serve it. Using a release needs no ledger, so there may be none."""
    for receipt in receipts:
        if (ledger := ledger_at_hand(location)) and (found := open_erasures(receipt, ledger)):
            raise InputError(f"{what} {found[0]}")


def _holding(
    receipt: Receipt, erasures: list[tuple[Charge, Holders | None]], ledger: AnyLedger
) -> list[tuple[Charge, str]]:
    editions, found = {entry.edition for entry in receipt.own_entries()}, []
    for erasure, holders in erasures:
        if holders is None:
            # It was cut short, or its release is unsigned, so the ledger has no list of what held the person.
            own = (charge for charge in map(ledger.charge, editions) if charge and charge.account == erasure.account)
            holders = {"may_be_held_by": [charge.id for charge in own if charge.number < erasure.number]}
        if editions.intersection(holders.get("held_by", ())):
            found.append((erasure, "still holds"))
        elif editions.intersection(holders.get("may_be_held_by", ())):
            found.append((erasure, "may still hold"))
    return found


def _way_on(receipt: Receipt, erasure: Charge, erasures: list[tuple[Charge, Holders | None]], ledger: AnyLedger) -> str:
    """Name the newest edition that holds nobody who was forgotten: of the same release, or else of the erasure's."""
    roots = [entry.charge_id for entry in receipt.own_entries() if ledger.charge(entry.charge_id)]
    for root in dict.fromkeys([*roots, str(erasure.extends)]):
        for _, place, one in reversed(ledger.receipts(charge=root)):
            is_release = one.kind is Kind.PREDICTED or (one.is_edition and one.kind is Kind.VOTES)
            if is_release and not _holding(one, erasures, ledger) and _is_there(place):
                return f"The newest edition without them is {place}."
    return "No edition without them is at hand. Start again from the private data, which now leaves them out."


def _is_there(place: str) -> bool:
    try:
        return has_receipt(locate(place))
    except (InputError, OSError):
        return False
