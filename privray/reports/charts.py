"""Charts as inline SVG."""

import io
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

_INK, _CONTRAST = "#2457a6", "#d9822b"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaee",
}


def training_charts(metrics: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """(title, SVG) for whichever curves these metrics allow."""
    charts = []
    with rc_context(STYLE):
        for stage in ("sft", "dpo"):
            if rows := [row for row in metrics if row["stage"] == stage and "loss" in row]:
                charts.append((f"{stage.upper()} loss", _curve(rows, "loss")))
        if rows := [row for row in metrics if "validation_pairs" in row]:
            charts.append(("Held-out accuracy", _with_intervals(rows, "validation_reward_accuracy", 0.5)))
            charts.append(("Held-out margin", _with_intervals(rows, "validation_reward_margin", 0.0)))
        if rows := [row for row in metrics if "validation_thumbs" in row]:
            charts.append(("Held-out AUC", _with_intervals(rows, "validation_reward_auc", 0.5)))
        for name, title in (("kl", "KL from the base, nats"), ("reward_gain", "Gain in reward, standard errors")):
            if rows := [row for row in metrics if name in row]:
                charts.append((title, _curve(rows, name, smooth=False)))
        for name, title in (("learning_rate", "Learning rate"), ("pairs_per_second", "Pairs a second")):
            if rows := [row for row in metrics if name in row]:
                charts.append((title, _curve(rows, name, smooth=name != "learning_rate")))
    return charts


def synthesis_charts(
    weights: NDArray[np.float64], measures: NDArray[Any], kept: NDArray[np.bool_]
) -> list[tuple[str, str]]:
    with rc_context(STYLE):
        shares = new_axes("cluster")
        shares.bar(np.arange(len(weights)) + 1, weights, color=_INK)
        shares.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        gaps = {"kept": measures["gap"][kept], "dropped": measures["gap"][~kept]}
        lengths = {side: measures[side][kept] for side in ("chosen", "rejected")}
        return [
            ("Cluster weights", as_svg(shares)),
            ("Reward gaps", _histogram(gaps, "reward of chosen, less rejected", stacked=True)),
            ("Lengths", _histogram(lengths, "characters", stacked=False)),
        ]


def _histogram(series: dict[str, NDArray[Any]], label: str, stacked: bool) -> str:
    axes = new_axes(label, whole_numbers=False)
    axes.hist(list(series.values()), 20, label=list(series), color=[_INK, _CONTRAST], stacked=stacked)
    axes.set_ylabel("pairs")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return as_svg(axes)


def new_axes(label: str = "step", whole_numbers: bool = True, height: float = 2.7, layout: Any = "constrained") -> Axes:
    axes = Figure(figsize=(4.6, height), layout=layout).subplots()
    axes.set_xlabel(label)
    if whole_numbers:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _step_axes() -> Axes:
    """Every run ends by drawing several of these, and fitting the margins to the labels would double that wait."""
    axes = new_axes(layout=None)
    axes.set_position((0.16, 0.17, 0.81, 0.75))
    return axes


def _curve(rows: list[dict[str, Any]], name: str, smooth: bool = True) -> str:
    steps, values = (np.array([row[key] for row in rows]) for key in ("step", name))
    axes, window, stride = _step_axes(), len(rows) // 10 if smooth else 0, 1 + len(rows) // 1000
    marker = "o" if len(rows) < 10 else None
    axes.plot(steps[::stride], values[::stride], color=_INK, alpha=0.25 if window > 1 else 1, marker=marker)
    if window > 1:
        means = (np.convolve(series, np.ones(window) / window, "valid")[::stride] for series in (steps, values))
        axes.plot(*means, color=_INK, label=f"mean of {window} steps")
        axes.legend(frameon=False)
    return as_svg(axes)


def _with_intervals(rows: list[dict[str, Any]], name: str, chance: float) -> str:
    axes, values = _step_axes(), np.array([row[name] for row in rows])
    bounds = np.array([row[f"{name}_interval"] or [row[name]] * 2 for row in rows]).T
    axes.axhline(chance, color="#777", linestyle="--", linewidth=1)
    axes.errorbar([row["step"] for row in rows], values, np.abs(bounds - values), color=_INK, marker="o", capsize=3)
    axes.set_xlim(left=0)
    return as_svg(axes)


def as_svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
