"""Charts of the findings of `evaluate`, `sweep`, `audit` and `bias`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from privray.reports.charts import STYLE, as_svg, new_axes
from privray.reports.findings import FIGURES, SWEEP_TABLES, Result, arm

Charts = Iterator[tuple[str, Axes]]
_GUIDE: dict[str, Any] = {"color": "#777", "linestyle": "--", "linewidth": 1}
_CHANCE = {"accuracy": 0.5, "rate": 0.5, "auc": 0.5, "margin": 0, "advantage": 0}


def finding_charts(command: str, result: Result) -> list[tuple[str, str]]:
    draw = {
        "evaluate": _evaluate,
        "sweep": _sweep,
        "votes": _votes,
        "membership": _membership,
        "instances": _instances,
        "bias": _bias,
    }
    # Labels hold users' text, in which a $ is not mathematics.
    with rc_context(STYLE | {"text.parse_math": False, "legend.frameon": False, "legend.fontsize": 8}):
        return [(title, as_svg(axes)) for title, axes in draw[command.split()[-1]](result)]


def _errors(rows: list[Result], name: str) -> Any:
    return np.abs([np.subtract(row.get(f"{name}_interval") or [row[name]] * 2, row[name]) for row in rows]).T


def _dots(series: dict[str, list[tuple[str, Result]]], name: str, guide: float | None, percent: bool = True) -> Axes:
    """A row for each label, with a dot and its interval from each series."""
    labels = list(dict.fromkeys(label for own in series.values() for label, _ in own))
    axes = new_axes("", whole_numbers=False, height=max(1.6, 0.8 + 0.22 * len(labels) * (1 + len(series)) / 2))
    for number, (title, own) in enumerate(series.items()):
        if known := [(labels.index(label), row) for label, row in own if row[name] is not None]:
            places, rows = np.array([place for place, _ in known]), [row for _, row in known]
            shifted = places + 0.25 * (number - (len(series) - 1) / 2)
            axes.errorbar(
                [row[name] for row in rows], shifted, xerr=_errors(rows, name), fmt="o", capsize=2, label=title
            )
    axes.set_yticks(range(len(labels)), [label if len(label) < 30 else f"{label[:28]}…" for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.locator_params("x", nbins=5)
    if guide is not None:
        axes.axvline(guide, **_GUIDE)
    return _finished(axes, axes.xaxis if percent else None, len(series) > 1)


def _finished(axes: Axes, percent: Any, legend: bool) -> Axes:
    if percent:
        percent.set_major_formatter(PercentFormatter(1))
    if legend and axes.get_legend_handles_labels()[0]:
        axes.figure.legend(loc="outside lower center", ncols=3)
    return axes


def _against_epsilon(series: dict[str, list[Result]], name: str, guide: float | None, percent: bool) -> Axes:
    """What has no ε stands at the right."""
    axes = new_axes("ε", whole_numbers=False, height=3.2)
    epsilons = sorted({row["epsilon"] or np.inf for own in series.values() for row in own})
    for number, (title, own) in enumerate(series.items()):
        own = sorted((row for row in own if row[name] is not None), key=lambda row: row["epsilon"] or np.inf)
        places = [epsilons.index(row["epsilon"] or np.inf) + 0.06 * (number - (len(series) - 1) / 2) for row in own]
        if own:
            axes.errorbar(places, [row[name] for row in own], _errors(own, name), marker="o", capsize=2, label=title)
    axes.set_xticks(range(len(epsilons)), [f"{e:g}" if np.isfinite(e) else "no ε" for e in epsilons])
    axes.set_xlim(-0.5, len(epsilons) - 0.5)
    if guide is not None:
        axes.axhline(guide, **_GUIDE)
    return _finished(axes, axes.yaxis if percent else None, True)


def _evaluate(result: Result) -> Charts:
    series = {
        FIGURES[name][0]: [(row["label"], {"v": row[name], "v_interval": row[f"{name}_interval"]}) for row in rows]
        for name in ("reward_accuracy", "likelihood_accuracy", "reward_auc", "likelihood_auc", "win_rate")
        if (rows := [row for row in result["compared"] if name in row])
    }
    if series:
        yield "Against chance", _dots(series, "v", 0.5)
    if losses := [(row["label"], row) for row in result["compared"] if "loss" in row]:
        yield "Loss a token", _dots({"": losses}, "loss", None, percent=False)
    if "groups" in result:
        groups = [(group["group"], group) for group in result["groups"][:25]]
        yield "Reward accuracy by group, worst first", _dots({"": groups}, "reward_accuracy", 0.5)


def _sweep(result: Result) -> Charts:
    for name in (name for names in SWEEP_TABLES.values() for name in names):
        series = defaultdict(list)
        for point in (point for point in result.get("measured") or result["curve"] if name in point):
            series[arm(point)].append(point)
        if series:
            (title, form), guide = FIGURES[name], _CHANCE.get(name.rpartition("_")[2])
            yield title[0].upper() + title[1:], _against_epsilon(series, name, guide, form.endswith("%"))


def _votes(result: Result) -> Charts:
    if "training_accuracy" in result:
        rows = [
            (side, {"v": result[f"{side}_accuracy"], "v_interval": result[f"{side}_accuracy_interval"]})
            for side in ("training", "unseen")
        ]
        yield "Votes told correctly", _dots({"": rows}, "v", 0.5)
    if attacks := result.get("attacks"):
        claim = result["claim_for_a_vote"]
        axes = _dots({"": list(attacks.items())}, "epsilon_lower_bound", claim and claim["epsilon"], percent=False)
        axes.set_xlim(0, 1.1 * max(axes.get_xlim()[1], 0.1))
        yield "Lower bound on ε" + (", and the claim (dashed)" if claim else ""), axes


def _membership(result: Result) -> Charts:
    axes = new_axes("false-positive rate", whole_numbers=False, height=3.2)
    for name, attack in result["attacks"].items():
        rates, caught = np.transpose(attack["curve"])
        axes.loglog(rates, np.where(caught > 0, caught, np.nan), label=name)
    axes.plot(rates, rates, label="chance", **_GUIDE)
    axes.set_ylabel("true-positive rate")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axis.set_minor_formatter("")
    yield "Members caught", _finished(axes, None, True)
    yield "AUC", _dots({"": list(result["attacks"].items())}, "auc", 0.5, percent=False)


def _instances(result: Result) -> Charts:
    axes, records = new_axes(height=3.2), result["records"][:30]
    for number, record in enumerate(records, start=1):
        axes.plot(
            np.arange(result["steps"]) + 1,
            record["by_step"],
            linewidth=1,
            label=f"record {number}" if number < 6 else None,
        )
    axes.axhline(result["worst_case_by_step"], label="worst case", **_GUIDE)
    axes.set_ylim(bottom=0)
    yield "Divergence in each step", _finished(axes, None, True)
    rows = [(f"record {number}", record) for number, record in enumerate(records, start=1)]
    (axes := _dots({"": rows}, "divergence", result["worst_case"], percent=False)).set_xlim(left=0)
    yield "Over all steps, and the worst case (dashed)", axes


def _bias(result: Result) -> Charts:
    models = result["models"]
    is_sweep = len({model["epsilon"] for model in models} - {None}) > 1
    for name, benchmark in result["benchmarks"].items():
        shown: dict[tuple[str, float], list[Result]] = defaultdict(list)
        for one in (one for one in benchmark["figures"] if one["fair"] is not None and not one["is_detail"]):
            shown[
                f"{name}: {one['name']}" + (f", {one['group']}" if one["group"] != "all" else ""), one["fair"]
            ].append(one)
        for (title, fair), levels in shown.items():
            rows = {
                f"{one['level']} level": [model | found for model, found in zip(models, one["models"], strict=True)]
                for one in levels
            }
            if is_sweep:
                series = defaultdict(list)
                for level, row in ((level, row) for level, own in rows.items() for row in own):
                    series[(row["mechanism"] or row["label"]) + (f", {level[:-6]}" if len(rows) > 1 else "")].append(
                        row
                    )
                yield title, _against_epsilon(series, "value", fair, True)
            else:
                yield (
                    title,
                    _dots({level: [(row["label"], row) for row in own] for level, own in rows.items()}, "value", fair),
                )
