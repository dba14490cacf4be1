"""What a sweep asks of its account, less what was paid for before it began, and whether that fits."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from privray.artifacts.charging import Payer
from privray.data.selection import PrivatePairs
from privray.ledger.accounts import State
from privray.ledger.balances import Balance, Spending
from privray.ledger.opening import ledger_at_hand, open_ledger
from privray.methods.rules import Workspace
from privray.privacy.accounting import Gaussian, events_of
from privray.privacy.guarantee import Guarantee, totals_by_unit
from privray.privacy.receipt import Cost, has_receipt
from privray.runtime.console import hushed, say
from privray.runtime.errors import BudgetError
from privray.runtime.home import claim, scratch
from privray.runtime.locations import locate
from privray.workflows.inputs import PrivateData
from privray.workflows.options import SpendingOptions
from privray.workflows.release.paying import find_free
from privray.workflows.sweep.grid import Grid
from privray.workflows.sweep.options import SweepOptions


def require_budget(grid: Grid, pairs: PrivatePairs | None, options: SweepOptions, free: set[str]) -> dict[str, Any]:
    """Refuse at once a sweep that would run out on the way. Gives what it costs, less the jobs that are `free`."""
    records = pairs.snapshot.records(by_annotator=options.by_person) if pairs else 0
    jobs = [job for job in grid.paying_jobs() if job.out not in free]
    costs = {job.out: job.privacy_method.rules.cost(job.settings, records) for job in jobs}
    left = {out: cost for out, cost in costs.items() if not has_receipt(locate(out))}
    found: dict[str, Any] = {"totals": _totals(costs), "still_to_pay": _totals(left)}
    if left and pairs and options.account:
        account = open_ledger(options.ledger).account(options.account)
        # Only a Rényi account needs the noise, which takes seconds to calibrate.
        noise = {job.out: _noise(job, pairs) for job in jobs if account.terms.order and costs[job.out].delta}
        asked = {out: Spending(cost, noise.get(out, ())) for out, cost in costs.items()}
        # A run may have been cut off between paying and appearing.
        paid = {charge.output for charge in account.charges if charge.state == State.COMMITTED}
        balance: Balance = account
        try:
            for out in (out for out in left if out not in paid):
                balance = balance.after(asked[out])
        except BudgetError as error:
            whole = _in_words(found["still_to_pay"])
            raise BudgetError(f"this sweep needs {whole}, so nothing was spent. Part of the way, {error}") from None
        if options.dry_run and (room := balance.room_for(*asked.values())) is not None:
            say(f"After it, account {account.name!r} would stand at {balance}. {room:,} more such sweep(s) would fit.")
            found["sweeps_left"] = room
    say(f"This sweep costs {_in_words(found['totals'])}; still to pay: {_in_words(found['still_to_pay'])}.")
    return found


def _noise(job: SpendingOptions, pairs: PrivatePairs) -> tuple[Gaussian, ...]:
    rules = job.privacy_method.rules
    with hushed():
        return events_of(rules.plan(rules.with_schedule(job.settings, rules.public_count(job.settings, pairs)), pairs))


def _totals(costs: dict[str, Guarantee]) -> list[dict[str, Any]]:
    return [Cost.of(total).model_dump(mode="json") for total in totals_by_unit(list(costs.values()))]


def _in_words(totals: list[dict[str, Any]]) -> str:
    return " and ".join(str(Cost(**total).guarantee) for total in totals) or "nothing"


def free_sources(grid: Grid, out: Path, location: str | None) -> set[str]:
    """Give the `--out` of each. Where rows were released otherwise before, it asks now, before anything is spent."""
    ledger = ledger_at_hand(location)
    jobs = [job for job in grid.paying_jobs() if job.out in grid.sources and not job.fresh_coins]
    if ledger is None or not any(balance.tally.committed for balance in ledger.balances()):
        return set()

    free = set()
    for job in (job for job in jobs if not has_receipt(locate(job.out))):
        with claim(locate(job.out)) as state, scratch() as temporary, ExitStack() as held:
            data, payer = PrivateData.open(job.data, job), Payer(ledger, job.account, locate(job.out), state)
            pairs = data.select(data.snapshot_without_forgotten(ledger, job.account, temporary))
            if find_free(data, pairs, payer, Workspace(payer.out, state, temporary, location), held, out):
                free.add(job.out)
    return free
