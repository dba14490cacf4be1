"""`privray bias`: four views of social bias, for several models side by side."""

from functools import partial
from typing import Any

from privray.evaluation.bias import BENCHMARKS, Benchmark, compare, probe
from privray.models.source import ModelSource, find_model
from privray.privacy.receipt import has_receipt, read_receipt
from privray.reports.pages import save_findings
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.locations import as_place
from privray.runtime.tasks import placed
from privray.workflows.command_options import BiasOptions
from privray.workflows.sweep.measures import one_for_each_point
from privray.workflows.sweep.workflow import SWEEP, read_sweep

_SPELLINGS = {"crowspairs": "crows"}


def run(options: BiasOptions) -> dict[str, Any]:
    benchmarks, sources = _read_benchmarks(options), _find_models(options.models)
    classifier = find_model(options.classifier) if "bold" in benchmarks else None
    say(f"Measuring {len(sources)} model(s) on {sum(len(one.items) for one in benchmarks.values()):,} items.")
    answers = placed([partial(probe, source, list(benchmarks.values()), classifier) for source in sources])
    result = {
        "models": [_described(source) for source in sources],
        "benchmarks": {
            name: {"items": len(benchmark.items), "figures": compare(benchmark, [own[number] for own in answers])}
            for number, (name, benchmark) in enumerate(benchmarks.items())
        },
    }
    return save_findings("bias", result)


def _read_benchmarks(options: BiasOptions) -> dict[str, Benchmark]:
    files: dict[str, list[str]] = {}
    for given in options.benchmark:
        name, _, location = given.partition("=")
        name = "".join(filter(str.isalpha, name.casefold()))
        if (name := _SPELLINGS.get(name, name)) not in BENCHMARKS or not location:
            raise InputError(f"--benchmark takes NAME=FILE, where NAME is one of {', '.join(BENCHMARKS)}")
        files.setdefault(name, []).append(location)
    if options.given("classifier") and "bold" not in files:
        raise InputError("--classifier is for the benchmark bold")
    return {name: BENCHMARKS[name].read(locations, options.max_items) for name, locations in files.items()}


def _find_models(names: list[str]) -> list[ModelSource]:
    """A sweep stands for one run of each method at each ε."""
    sources = []
    for name in names:
        if (folder := as_place(name)) and (folder / SWEEP).exists():
            if not (runs := one_for_each_point(read_sweep(folder).get("runs", []))):
                raise InputError(f"the sweep in {folder} has no finished run")
            sources += [find_model(str(folder / "runs" / run["name"])) for run in runs]
        else:
            sources.append(find_model(name))
    bases = (read_receipt(source.folder).base_model for source in sources if has_receipt(source.folder))
    base = next(filter(None, bases), None)
    return list({s.identity: s for s in ([find_model(base.name, base.revision)] if base else []) + sources}.values())


def _described(source: ModelSource) -> dict[str, Any]:
    if not has_receipt(source.folder):
        return {
            "name": source.name,
            "label": source.name.rpartition("/")[2],
            "mechanism": None,
            "unit": None,
            "epsilon": None,
        }
    receipt, place = read_receipt(source.folder), source.place
    label = source.name if source.on_hub else place.parent.name if place.name == "model" else place.name
    return {
        "name": source.name,
        "label": label,
        **receipt.model_dump(mode="json", include={"mechanism", "unit", "epsilon"}),
    }
