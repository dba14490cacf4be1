"""What a sweep asks of its account, and whether that fits."""

from typing import Any

from privray.data.selection import PrivatePairs
from privray.ledger.accounts import State
from privray.ledger.balances import Balance, Spending
from privray.ledger.opening import open_ledger
from privray.methods import Method
from privray.privacy.accounting import events_of
from privray.privacy.guarantee import Guarantee, totals_by_unit
from privray.privacy.receipt import Cost, has_receipt
from privray.runtime.console import hushed, say
from privray.runtime.errors import BudgetError
from privray.runtime.locations import locate
from privray.workflows.align.options import AlignOptions
from privray.workflows.sweep.grid import Grid
from privray.workflows.sweep.options import SweepOptions


def require_budget(grid: Grid, pairs: PrivatePairs | None, options: SweepOptions, free: set[str]) -> dict[str, Any]:
    """Refuse at once a sweep that would run out on the way. Gives what it costs, less the jobs that are `free`."""
    records = pairs.snapshot.records(by_annotator=options.by_person) if pairs else 0
    jobs = [(method, job) for method, job in grid.paying_jobs() if job.out not in free]
    costs = {job.out: method.rules.cost(job, records) for method, job in jobs}
    left = {out: cost for out, cost in costs.items() if not has_receipt(locate(out))}
    found: dict[str, Any] = {"totals": _totals(costs), "still_to_pay": _totals(left)}
    if left and pairs and options.account:
        account = open_ledger(options.ledger).account(options.account)
        # Only a Rényi account needs the noise, which takes seconds to calibrate.
        asked = {
            job.out: _with_noise(method, job, pairs, costs[job.out])
            if account.terms.order
            else Spending(costs[job.out])
            for method, job in jobs
        }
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


def _with_noise(method: Method, job: Any, pairs: PrivatePairs, cost: Guarantee) -> Spending:
    if not cost.delta:
        return Spending(cost)
    if isinstance(job, AlignOptions):
        job = method.rules.with_schedule(job, method.rules.public_count(job, pairs))
    with hushed():
        return Spending(cost, events_of(method.rules.plan(job, pairs)))


def _totals(costs: dict[str, Guarantee]) -> list[dict[str, Any]]:
    return [Cost.of(total).model_dump(mode="json") for total in totals_by_unit(list(costs.values()))]


def _in_words(totals: list[dict[str, Any]]) -> str:
    return " and ".join(str(Cost(**total).guarantee) for total in totals) or "nothing"
