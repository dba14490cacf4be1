"""Which of a sweep's releases and sets were paid for before it began, and so cost it nothing."""

from pathlib import Path

from privray.artifacts.charging import Payer
from privray.artifacts.releases import PAIR_FILES
from privray.ledger.opening import ledger_at_hand
from privray.methods import CENTRAL, DPPREFSYN
from privray.models.rewards import REWARDS
from privray.privacy.receipt import has_receipt
from privray.runtime.home import claim, scratch
from privray.runtime.locations import locate
from privray.workflows.inputs import PrivateData
from privray.workflows.release import central, votes
from privray.workflows.release.earlier import same_payment
from privray.workflows.release.options import ReleaseOptions
from privray.workflows.sweep.grid import Grid
from privray.workflows.synth import fit_rewards
from privray.workflows.synth.options import SynthOptions


def free_sources(grid: Grid, out: Path, location: str | None) -> set[str]:
    """Give the `--out` of each. Where rows were released otherwise before, it asks now, before anything is spent."""
    ledger = ledger_at_hand(location)
    jobs = [job for _, job in grid.paying_jobs() if job.out in grid.sources and not job.fresh_coins]
    if ledger is None or not any(balance.tally.committed for balance in ledger.balances()):
        return set()

    free = set()
    for job in (job for job in jobs if not has_receipt(locate(job.out))):
        with claim(locate(job.out)) as state, scratch() as temporary:
            if _is_free(job, Payer(ledger, job.account, locate(job.out), state), out, temporary):
                free.add(job.out)
    return free


def _is_free(job: ReleaseOptions | SynthOptions, payer: Payer, sweep: Path, temporary: Path) -> bool:
    data = PrivateData.open(job.data, job)
    snapshot = data.snapshot_without_forgotten(payer.ledger, payer.account, temporary)
    if isinstance(job, ReleaseOptions) and not job.is_central:
        with votes.preparing(data, snapshot, payer, temporary, None) as prepared:
            return prepared.is_free

    pairs = data.select(snapshot)
    if isinstance(data.options, SynthOptions):
        mechanism, inputs, needed = DPPREFSYN.name, fit_rewards.inputs_of(pairs, data.options), REWARDS
    else:
        mechanism, inputs, needed = CENTRAL.name, central.inputs_of(pairs, data.options), PAIR_FILES
    return same_payment(data, pairs, payer, mechanism, inputs, needed, apart_from=sweep) is not None
