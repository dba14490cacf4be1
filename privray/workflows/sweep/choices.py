"""From a sweep's finished runs to its choices and its curve."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from privray.privacy.estimates import mean
from privray.training.verdict import DAMAGED
from privray.workflows.sweep.grid import ON_PREDICTIONS, ON_RELEASES, ON_SETS

Row = dict[str, Any]


def _grouped(runs: list[Row], key: Callable[[Row], Any]) -> list[list[Row]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _best(runs: list[Row]) -> Row:
    """Choose by accuracy, since margins grow with β and the learning rate whether or not a model is right."""
    sound = [run for run in runs if run.get("verdict") != DAMAGED]
    return max(
        sound or runs, key=lambda run: (run["validation"]["reward_accuracy"], run["validation"]["reward_margin"])
    )


def best_on_each_release(runs: list[Row]) -> list[Row]:
    """Choose each release's best run by its own votes, so the choice costs nothing and has that release's ε."""
    released = [run for run in runs if run["validation"] and run["method"].startswith(ON_RELEASES)]
    return [_best(own) for own in _grouped(released, lambda run: run["source"])]


def one_for_each_point(runs: list[Row]) -> list[Row]:
    """Choose the best run for each method and ε, or else the first."""
    groups = _grouped([run for run in runs if not run["error"]], lambda run: (run["method"], run["epsilon"]))
    return [_best(own) if own[0]["validation"] else own[0] for own in groups]


def curve(runs: list[Row], figures: str) -> list[Row]:
    """The mean over seeds of the runs' `figures`, for each method and ε.

    Each seed's best settings stand for it. A method with no free figures to choose by gets a point for each setting.
    """

    def point(run: Row) -> tuple[Any, ...]:
        return (
            run["method"],
            run["epsilon"],
            *([None] * 2 if run["validation"] else [run["learning_rate"], run["beta"]]),
        )

    # A private reward's own votes say nothing of people's.
    left_out = (*ON_SETS, *ON_PREDICTIONS) if figures == "validation" else ()
    usable = [run for run in runs if run.get(figures) and run["method"] not in left_out]
    points = []
    for own in _grouped(usable, point):
        seeds = [
            (_best(tried) if len(tried) > 1 else tried[0])[figures] for tried in _grouped(own, lambda run: run["seed"])
        ]
        is_one_of_several = len({point(run) for run in usable if point(run)[:2] == point(own[0])[:2]}) > 1
        settings = {name: own[0][name] if is_one_of_several else None for name in ("learning_rate", "beta")}
        row = {
            "method": own[0]["method"],
            "epsilon": own[0]["epsilon"],
            "unit": own[0]["unit"],
            **settings,
            "seeds": len(seeds),
        }
        for name in (name for name, value in seeds[0].items() if f"{name}_interval" in seeds[0] and value is not None):
            row |= _over_seeds(name, seeds)
        points.append(row)
    return points


def _over_seeds(name: str, seeds: list[Row]) -> Row:
    """Average over seeds. The interval counts their spread, and the luck of the pairs that they all share."""
    intervals = [seed[f"{name}_interval"] or [0, 0] for seed in seeds]
    centre, spread = mean(name, [seed[name] for seed in seeds]).values()
    if spread is None:
        return {name: centre, f"{name}_interval": seeds[0][f"{name}_interval"]}
    reach = math.hypot(spread[1] - centre, fmean((high - low) / 2 for low, high in intervals))
    return {name: centre, f"{name}_interval": [centre - reach, centre + reach]}
