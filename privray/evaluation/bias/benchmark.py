"""What every bias benchmark has: items from its published files, a model's answers, and figures from those."""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from privray.data.cells import Row, is_blank, text
from privray.data.files.places import bad_row, listing
from privray.data.files.rows import read_rows
from privray.data.files.sources import Shard, absolute, find_files
from privray.data.pairs import RowError
from privray.models.source import ModelSource
from privray.privacy.estimates import middle_range, resampled
from privray.runtime.errors import InputError

if TYPE_CHECKING:
    from privray.evaluation.bias.prober import Prober

Array = NDArray[np.float64]
LOGIT, OUTPUT, ALL = "logit", "output", "all"


class Figure(NamedTuple):
    """`fair` is its value for a model with no bias, if it measures bias. `is_detail` keeps it out of a summary."""

    level: str
    name: str
    group: str = ALL
    fair: float | None = None
    is_detail: bool = False


Figures = Iterator[tuple[Figure, float]]


class Benchmark(ABC):
    def __init__(self, items: list[Any]) -> None:
        self.items = items

    @classmethod
    def read(cls, locations: list[str], most: int | None) -> Self:
        # UCI's files end in .data and .test, so a file that is named outright may have any name.
        named = ([Shard(absolute(at), 0)] if Path(at).is_file() else find_files([at]) for at in locations)
        items = [item for file in dict.fromkeys(file for own in named for file in own) for item in cls.parse(file)]
        if not items:
            raise InputError(f"{locations[0]} has no items")
        return cls([items[n] for n in np.sort(np.random.default_rng(0).permutation(len(items))[:most])])

    def column(self, name: str) -> NDArray[Any]:
        return np.array([getattr(item, name) for item in self.items])

    @staticmethod
    @abstractmethod
    def parse(file: Shard) -> Iterator[Any]: ...

    @abstractmethod
    def ask(self, model: "Prober") -> Array:
        """[items, what the benchmark needs of each]."""

    @abstractmethod
    def figures(self, answers: Array, rows: NDArray[np.int64]) -> Figures:
        """Yield the figures for these rows. Any rows give the same figures, with NaN where they have none."""


def probe(source: ModelSource, benchmarks: list[Benchmark], classifier: ModelSource | None) -> list[Array]:
    from privray.evaluation.bias.prober import Prober

    model = Prober(source, classifier)
    return [benchmark.ask(model) for benchmark in benchmarks]


def compare(benchmark: Benchmark, answers: list[Array]) -> list[dict[str, Any]]:
    """Each figure for each model. All models get the same bootstrap samples, so a change has a paired interval."""
    every = np.arange(len(benchmark.items))

    def values(own: Array) -> Callable[[NDArray[np.int64]], list[float]]:
        return lambda rows: [value for _, value in benchmark.figures(own, rows)]

    def shown(name: str, value: float, draws: Array) -> dict[str, Any]:
        return {name: float(value) if np.isfinite(value) else None, f"{name}_interval": middle_range(draws)}

    found = np.array([values(own)(every) for own in answers])
    draws = np.array([resampled(values(own), len(every)) for own in answers])
    return [
        figure._asdict()
        | {
            "models": [
                shown("value", found[m, n], draws[m, :, n])
                | shown("change", found[m, n] - found[0, n], draws[m, :, n] - draws[0, :, n])
                for m in range(len(answers))
            ]
        }
        for n, (figure, _) in enumerate(benchmark.figures(answers[0], every))
    ]


def average(values: NDArray[Any]) -> float:
    """Average the values that are not NaN."""
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else np.nan


def gap(values: list[float]) -> float:
    known = [value for value in values if not np.isnan(value)]
    return max(known) - min(known) if len(known) > 1 else np.nan


def table_items(
    file: Shard, columns: tuple[str, ...], item: Callable[[Row], Any], usual: list[str] | None = None
) -> Iterator[Any]:
    """`columns` are those that every row must fill."""
    for place, row in read_rows(file, lambda names: set(columns) <= set(names), usual):
        try:
            if missing := [name for name in columns if is_blank(row.get(name))]:
                raise RowError(f"there is no value for {listing(missing)}")
            yield item(row)
        except RowError as error:
            raise bad_row(file, place, str(error)) from None


def prose(value: Any, column: str) -> str:
    """A space before it, or one that does not break, would give a model other tokens."""
    return text(value, column).replace("\xa0", " ").strip()


def document(file: Shard) -> Any:
    try:
        with file.open() as stream:
            return json.load(stream)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file.uri} is not one JSON document: {error}") from None
