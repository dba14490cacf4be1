"""`privray sweep`: train over a grid, for as little privacy as it can cost, and draw the privacy-utility curve."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from privray.artifacts.charging import data_digest
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.releases import Release
from privray.data.selection import PrivatePairs
from privray.evaluation.samples import Sample
from privray.methods import Votes
from privray.models.source import find_model, require_model
from privray.privacy.receipt import read_receipt
from privray.reports.pages import save_findings, write_findings
from privray.runtime.console import hushed, say, warn
from privray.runtime.errors import BudgetError, InputError, PrivRayError, require_readable
from privray.runtime.home import claim, scratch
from privray.runtime.locations import locate
from privray.runtime.process import CPU_ALLOCATOR
from privray.runtime.storage import is_occupied, output_path, require_free, staged, write_atomically
from privray.runtime.tasks import as_they_finish
from privray.training.launch import train_here
from privray.training.sinks import require_sinks
from privray.training.verdict import DAMAGED
from privray.workflows.align import workflow as align
from privray.workflows.inputs import PrivateData, open_input, require_pairs
from privray.workflows.measuring.judging import dependence
from privray.workflows.measuring.options import JudgingOptions
from privray.workflows.model_config import slots_for
from privray.workflows.options import FREE_ON_RESUME, flag
from privray.workflows.release import workflow as release
from privray.workflows.sweep.budget import free_sources, require_budget
from privray.workflows.sweep.grid import Grid, Run
from privray.workflows.sweep.measures import Measures, best_on_each_release, curve
from privray.workflows.sweep.options import SweepOptions
from privray.workflows.synth import workflow as synth
from privray.workflows.synth.options import SynthOptions

# A sweep of version 1 began before columns were found and text was guarded by default.
SWEEP, FORMAT_VERSION = "sweep.json", 2
# These are private, or change nothing that is trained, so they are not recorded and may differ on going on.
_FREE = {"data", "out", "held_out", "max_pairs", *FREE_ON_RESUME, *JudgingOptions.model_fields} - {
    "max_new_tokens",
    "fresh_coins",
}


def run(options: SweepOptions) -> dict[str, Any]:
    out, source = output_path(options.out), open_input(options)
    require_pairs(source, "`privray sweep`")
    if isinstance(source, Release):
        require_nobody_forgotten(source.folder, [source.receipt], options.ledger)
    version = read_sweep(out)["format_version"] if is_occupied(out) and (out / SWEEP).exists() else FORMAT_VERSION
    if isinstance(source, PrivateData):
        if version < FORMAT_VERSION:
            began = options.model_copy(update={"drop_quoting_rows": bool(options.drop_quoting_rows)})
            source = PrivateData.open(options.data, began, first_formats=True)
        else:
            options = source.options
    released = source if isinstance(source, Release) else None
    if released and max(options.epsilons, default=0) > released.as_votes("reused in a sweep").plan.epsilon:
        raise InputError(f"{released.folder} can be swept only if it is a release of votes, at its ε or below")
    grid = Grid(
        options,
        [str(source.folder)] if isinstance(source, Release) else source.locations,
        out,
        is_released=bool(released),
    )
    require_model(options.model, options.revision)
    require_sinks(options.report_to)
    settings = options.suited_to(is_thumbs=False).model_dump(mode="json", exclude=_FREE)
    with claim(out) as state, scratch() as temporary:
        is_begun = _require_same_sweep(out, settings)
        pairs = None if isinstance(source, Release) else source.read(temporary)
        free = free_sources(grid, out, options.ledger)
        if pairs and isinstance(source, PrivateData) and not is_begun:
            source.settle_doubts(pairs, is_paying=not free)
        plan: dict[str, Any] = {"out": str(out), **require_budget(grid, pairs, options, free)}
        if options.dry_run:
            return plan | {"dry_run": True, "runs": [run.point | {"out": run.options.out} for run in grid.runs]}
        if pairs:
            _require_same_data(pairs, state, is_begun)
        whole = Sample.write(pairs, temporary) if pairs and options.held_out else None
        measures = Measures.check(options, whole, state, temporary) if options.held_out else None
        base = _check_model(
            grid, pairs.snapshot.role_orders if pairs else released.role_orders() if released else set()
        )
        slots = slots_for(grid.runs[0].options, len(grid.runs), options.parallel)
        against = measures.write_opponent(base) if measures and measures.judge else None
        if not is_begun:
            with staged(out) as stage:
                _record(stage, version, settings, plan)
        # A generator can only be checked by starting, so sets come before any release is paid for.
        for job in sorted(grid.sources.values(), key=lambda job: not isinstance(job, SynthOptions)):
            # The sweep's cost was settled as a whole, so one of its payments is no reason to stop before the next.
            is_paid_for = job.out not in free and any(job is own for own in grid.paying_jobs())
            if is_paid_for and job.privacy_method.trains_on is not Votes.RELEASED:
                job = job.model_copy(update={"fresh_coins": True})
            synth.run(job) if isinstance(job, SynthOptions) else release.run(job)
        runs = _train_all(grid.runs, slots, measures)
        public = plan | _findings(
            [{key: value for key, value in run.items() if key != "measured"} for run in runs], out
        )
        _record(out, version, settings, public)
        write_findings(out / "report.html", "sweep", public, is_private=False)
    if not measures:
        return public
    private = {
        "runs": runs,
        "measured": curve(runs, "measured"),
        "judge": options.judge,
        "against": against,
        "no_evidence_because": dependence(options, [read_receipt(locate(one["out"])) for one in runs]),
    }
    return save_findings("sweep", public | private, report_key="owner_report")


def read_sweep(folder: Path) -> dict[str, Any]:
    record = json.loads((folder / SWEEP).read_bytes())
    require_readable(folder / SWEEP, record["format_version"], FORMAT_VERSION)
    return record


def _record(folder: Path, version: int, settings: dict[str, Any], found: dict[str, Any]) -> None:
    write_atomically(folder / SWEEP, json.dumps({"format_version": version, "settings": settings, **found}, indent=2))


def _require_same_sweep(out: Path, settings: dict[str, Any]) -> bool:
    if not (is_occupied(out) and (out / SWEEP).exists()):
        require_free(out)
        return False
    for name, began in read_sweep(out)["settings"].items():
        # Version 1 has False where the guards were not asked for.
        if settings.get(name, began) != began and (began, settings[name]) != (False, None):
            raise InputError(f"the sweep in {out} began with {flag(name)} {began}; name a new --out to change it")
    return True


def _require_same_data(pairs: PrivatePairs, state: Path, is_begun: bool) -> None:
    record, digest = state / "sweep.sha256", data_digest(pairs)
    if is_begun and record.exists() and record.read_text() != digest:
        raise InputError("the data has changed since this sweep began, so it cannot go on")
    record.write_text(digest)


def _check_model(grid: Grid, role_orders: set[tuple[str, ...]]) -> Any:
    from privray.workflows.align.training_plan import CheckedModel

    base = find_model(grid.runs[0].options.model, grid.runs[0].options.revision)
    for options in {run.options.protects_text: run.options for run in grid.runs}.values():
        CheckedModel.check(base, options, role_orders)
    return base


def _train_all(runs: list[Run], slots: Any, measures: Measures | None) -> list[dict[str, Any]]:
    say(f"Training {slots.count if slots else 1} at a time.")
    found: dict[int, dict[str, Any]] = {}
    for number, outcome in as_they_finish([partial(_train, run, measures) for run in runs], slots, CPU_ALLOCATOR):
        if isinstance(outcome, BudgetError):
            raise outcome
        run, name = runs[number], locate(runs[number].options.out).name
        if isinstance(outcome, PrivRayError):
            warn(f"{name} failed: {outcome}")
            outcome = {"validation": None, "error": str(outcome)}
        found[number] = (
            run.point | {"name": name, "out": run.options.out, "source": run.source, "error": None} | outcome
        )
        say(f"{len(found)} of {len(runs)}: {name}.")
    return [found[number] for number in range(len(runs))]


def _train(run: Run, measures: Measures | None) -> dict[str, Any]:
    with hushed():
        result = align.run(run.options, None, train_here if (run.options.workers or 1) == 1 else None)
        rate = read_receipt(locate(run.options.out)).training.learning_rate
        found = {
            "unit": result["unit"],
            "delta": result["delta"],
            "learning_rate": rate,
            "validation": result["validation"],
            "verdict": result["verdict"]["outcome"],
        }
        return found | ({"measured": measures.of(locate(run.options.out))} if measures else {})


def _findings(runs: list[dict[str, Any]], out: Path) -> dict[str, Any]:
    problems = [f"{run['name']} failed: {run['error']}" for run in runs if run["error"]]
    best = best_on_each_release(runs)
    problems += [
        f"{run['name']} is damaged, and so is every other run on its release"
        for run in best
        if run["verdict"] == DAMAGED
    ]
    return {
        "ok": not problems,
        "problems": problems,
        "runs": runs,
        "best": best,
        "curve": curve(runs, "validation"),
        "report": str(out / "report.html"),
    }
