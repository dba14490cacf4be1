"""The page that a privacy officer signs: one receipt, with what the ledger and the owner's folder know of it.

It may be handed round, so it holds no figure that came from true votes. Of an audit it gives the verdict alone.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from privray.artifacts.erasure import open_erasures
from privray.data import exposure
from privray.ledger.balances import Balance
from privray.ledger.history import now
from privray.ledger.opening import AnyLedger
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Receipt
from privray.privacy.risk import best_guess, joint_total, lineage_costs, strongest_total
from privray.reports.pages import TEMPLATES
from privray.runtime.home import home
from privray.runtime.storage import files_under

STYLE = Path(__file__).with_name("templates") / "sign_off.css"


@dataclass(frozen=True)
class Checks:
    """What was found of a receipt. `files` is how many were compared, or None if the folder was not at hand."""

    public_key: str | None
    signer_is_known: bool
    files: int | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Audit:
    created: str
    attack: str
    # None if it planted no canaries, and so tested no ε.
    disproves_claim: bool | None


def sheet(receipt: Receipt, place: str, checks: Checks, ledger: "AnyLedger | None") -> str:
    """The page's `article`, for a file or for the dashboard."""
    total, audits = data_total(receipt, ledger), audits_of(place, receipt)
    balances = _balances(receipt, ledger) if ledger else {}
    erasures = open_erasures(receipt, ledger) if ledger else []
    counts = [entry.facts for entry in receipt.lineage()]
    return TEMPLATES.get_template("sign_off_sheet.html").render(
        receipt=receipt,
        lineage=_lineage(receipt),
        place=place,
        made=now(),
        total=total,
        lineage_total=strongest_total(receipt),
        vote_total=total and total.as_unit(Unit.VOTE),
        has_telling_text=any(own.kept_telling_rows or exposure.from_facts(own) for own in counts),
        most_votes=max(own.most_votes_of_one_person for own in counts),
        in_100=in_100,
        accounts={name: balances.get(name) for name in dict.fromkeys(one.account for one in receipt.lineage())},
        ledger_knows_it=bool(balances),
        erasures=erasures,
        audits=audits,
        problems=audit_problems(audits)
        + checks.problems
        + ["it holds, or may hold, a forgotten person"][: len(erasures)],
        checks=checks,
    )


def data_total(receipt: Receipt, ledger: "AnyLedger | None") -> Guarantee | None:
    """Add up the lineage's charges, and those of every other private run on any of the same rows or people."""
    if (own := strongest_total(receipt)) is None or ledger is None:
        return own
    costs = lineage_costs(receipt)
    paid = list(filter(None, map(ledger.charge, costs)))
    beside = {one.number: one for charge in paid for one in ledger.charges_beside(charge.id) if one.id not in costs}
    others = [one for one in beside.values() if one.cost.unit != Unit.NONE]
    total = joint_total([*costs.values(), *(one.cost for one in others)], receipt.unit)

    if total and others and len(paid) == len(costs) and len({one.account for one in paid + others}) == 1:
        # Plain sums may pass a Rényi account's cap, which holds all the same.
        terms = ledger.balance(paid[0].account).terms
        if terms.order and terms.cap and (total.epsilon > terms.cap.epsilon or total.delta > terms.cap.delta):
            return terms.cap
    return total


def page(receipt: Receipt, place: str, checks: Checks, ledger: "AnyLedger | None") -> str:
    return TEMPLATES.get_template("sign_off.html").render(receipt=receipt, sheet=sheet(receipt, place, checks, ledger))


def before_and_after(runs: dict[str, Receipt], samples: list[Any], ledger: "AnyLedger | None") -> str:
    """Give a page of answers to public prompts, under each model's guarantee."""
    totals = [(label, receipt, data_total(receipt, ledger)) for label, receipt in runs.items()]
    template = TEMPLATES.get_template("before_after.html")
    return template.render(runs=totals, samples=samples, date=now()[:10], in_100=in_100)


def in_100(guarantee: Guarantee) -> str:
    """The percentage is rounded up, so it is a bound where the whole number is only the nearest."""
    chance = best_guess(guarantee)
    if chance >= 0.995:
        return "nearly every time, for all that this ε promises"
    return f"at most {100 * chance:.0f} times in 100 (more exactly, {math.ceil(1e4 * chance) / 100:g}%)"


def _lineage(receipt: Receipt) -> list[Receipt]:
    """List the lineage, with a source that two branches share only once."""
    return list({entry.as_parent().model_dump_json(): entry for entry in receipt.lineage()}.values())


def _balances(receipt: Receipt, ledger: AnyLedger) -> dict[str, Balance]:
    """A name alone proves nothing: a silo's ledger may have an account of the same name."""
    held = {charge.account for charge in map(ledger.charge, {one.charge_id for one in receipt.lineage()}) if charge}
    return {name: ledger.balance(name) for name in held}


def audit_problems(audits: list[Audit]) -> list[str]:
    return ["an audit recovered more votes than this ε allows"] * any(audit.disproves_claim for audit in audits)


def audits_of(place: str, receipt: Receipt) -> list[Audit]:
    """Find a folder's audits on this machine, the latest first. One that predates it was of something else."""
    folder, found = home() / "owner" / "evaluations", []
    if export := receipt.facts.export:
        # What an audit found of a run holds for its merged model.
        found += audits_of(export.run, receipt.parents[-1])
    for name in sorted((name for name in files_under(folder) if name.endswith(".json")), reverse=True):
        # The file's name is its time, as 20270102T030405.
        created = f"{name[:4]}-{name[4:6]}-{name[6:11]}:{name[11:13]}:{name[13:15]}"
        if created < receipt.created[:19]:
            break
        with suppress(ValueError):
            saved = json.loads((folder / name).read_bytes())
            if str(saved.get("target")).removesuffix("/model") != place.removesuffix("/model"):
                continue
            if "members" in saved:
                found.append(Audit(created, "membership", None))
            else:
                found.append(Audit(created, "votes", not saved["ok"] if saved.get("attacks") else None))
    return sorted(found, key=lambda audit: audit.created, reverse=True)
