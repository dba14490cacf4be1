"""Draw the pictures of quality, from the tables in docs/benchmarks.md: `python scripts/draw_epsilon.py`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_PRIVATE, _PLAIN = "#1f6fb2", "#555555"
Rows = list[list[str]]


def table(heading: str) -> Rows:
    """Give the cells of the first table under a heading, without its own headings."""
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].replace("`", "").splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def _with_errors(cell: str) -> tuple[float, list[list[float]]]:
    middle, low, high = map(float, re.findall(r"[\d.]+", cell))
    return middle, [[middle - low], [high - middle]]


def _agreement(figure: Figure, rows: Rows) -> None:
    axes, rows = figure.subplots(), [row for row in rows if "reward" not in row[0]]
    for place, (name, cell, _) in enumerate(rows):
        middle, errors = _with_errors(cell)
        axes.errorbar(middle, place, xerr=errors, fmt="o", capsize=3, color=_PRIVATE if "ε" in name else _PLAIN)
    axes.axvline(50, color="#999999", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(rows)), [row[0].removeprefix("policy, ") for row in rows])
    axes.set(xlabel="Agreement with held-out votes, % (chance is 50)", ylim=(len(rows) - 0.5, -0.5))
    figure.set_size_inches(7.2, 2.2)


def _wins(figure: Figure, rows: Rows) -> None:
    sets, methods = (list(dict.fromkeys(row[column] for row in rows)) for column in (0, 1))
    panels: dict[str, Axes] = dict(zip(sets, figure.subplots(1, len(sets), sharey=True), strict=True))
    marks: dict[str, Any] = {}
    for data, method, wins, kl, *_ in rows:
        (middle, errors), number = _with_errors(wins), methods.index(method)
        style = {"fmt": "xos^DvP*<>pXh"[number], "color": f"C{number}", "capsize": 2}
        marks[method] = panels[data].errorbar(float(kl), middle, errors, **style)
        panels[data].set(title=data, xlabel="KL from the base, nats")
    panels[sets[0]].set_ylabel("Wins over the base, %")
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=4, frameon=False)
    figure.set_size_inches(7.2, 4.6)


PICTURES: dict[Path, tuple[str, Callable[[Figure, Rows], None]]] = {
    DOCS / "pictures/epsilon.svg": ("Agreement with people", _agreement),
    DOCS / "pictures/wins.svg": ("What models write", _wins),
}


def stamp(path: Path) -> str:
    """Give the figures as text, which the picture carries so that a test can tell when it is out of date."""
    return str(table(PICTURES[path][0]))


def draw(path: Path) -> None:
    heading, drawing = PICTURES[path]
    # With no date and fixed ids, the same figures give the same file.
    style = {"svg.hashsalt": "privray", "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style):
        drawing(figure := Figure(layout="constrained"), table(heading))
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Description": stamp(path)})


if __name__ == "__main__":
    for picture in PICTURES:
        draw(picture)
