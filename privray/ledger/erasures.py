"""Erasures, as the ledger knows them: each is an extension, whose receipt names the editions that held the person."""

from collections.abc import Collection
from dataclasses import dataclass

from privray.privacy.receipt import Receipt

MECHANISM = "erasure"
Signed = tuple[int, str, Receipt]


@dataclass(frozen=True)
class Erasure:
    signed: Signed
    holders: list[Signed]
    unknown: list[Signed]


def made_from(signed: list[Signed], editions: Collection[str]) -> list[Signed]:
    """The latest receipt of each folder that has any of these in its lineage."""
    found = (one for one in signed if any(entry.edition in editions for entry in one[2].own_entries()))
    return list({one[1]: one for one in found}.values())


def erasures(signed: list[Signed], account: str) -> list[Erasure]:
    """What was trained on an old release since then is listed too."""
    found: dict[str, Erasure] = {}
    for one in signed:
        record = one[2].erasure
        if one[2].account == account and record is not None and one[2].edition not in found:
            lists = (made_from(signed, record.get(name) or ()) for name in ("held_by", "may_be_held_by"))
            found[one[2].edition] = Erasure(one, *lists)
    return list(found.values())
