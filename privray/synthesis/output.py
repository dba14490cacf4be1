"""`shards/`, a stored format that an unfinished synthesis keeps its work in, and the `pairs/` made from it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from privray.data.pair_files import write_parquet
from privray.data.prompts import Prompts
from privray.data.snapshot import MESSAGES
from privray.runtime.errors import require_readable
from privray.runtime.locations import make_folder
from privray.runtime.storage import files_under, write_atomically
from privray.synthesis.pools import SMALL_GAP, Pair, Work

FORMAT_VERSION = 1
SHARDS = "shards"
_PART_ROWS = 20_000
_SAMPLES = 8
# TRL's SFT trainer reads `completion`, which repeats `chosen`.
_SCHEMA = pa.schema([(name, MESSAGES) for name in ("prompt", "chosen", "rejected", "completion")])
_MEASURES = np.dtype([("cluster", "i4"), ("gap", "f8"), ("chosen", "i4"), ("rejected", "i4"), ("has_cut_off", "?")])


class ShardStore:
    """A file for each finished shard, which appears whole. A shard done twice overwrites itself."""

    def __init__(self, out: Path) -> None:
        self.folder = out / SHARDS
        self._plan = json.loads((self.folder / "plan.json").read_bytes())
        require_readable(self.folder, self._plan["format_version"], FORMAT_VERSION)

    @staticmethod
    def create(out: Path, prompts: int, inputs: dict[str, str]) -> None:
        """`inputs` has a digest of each thing that must not change before the job is finished."""
        # Enough shards to keep a pool busy, each large enough to fill a batch.
        plan = {"format_version": FORMAT_VERSION, "shard_size": min(64, max(8, prompts // 16)), "inputs": inputs}
        make_folder(out / SHARDS)
        (out / SHARDS / "plan.json").write_text(json.dumps(plan))

    def changed(self, inputs: dict[str, str]) -> list[str]:
        return [name for name, digest in self._plan["inputs"].items() if inputs[name] != digest]

    def remaining(self, prompts: Prompts, seed: int) -> tuple[list[Work], int]:
        """Give the shards that are still to do, and how many prompts they hold."""
        size, done = self._plan["shard_size"], set(files_under(self.folder))
        starts = {n: start for n, start in enumerate(range(0, len(prompts), size)) if self._path(n).name not in done}
        shards = [Work(n, prompts.stretch(start, start + size), _seed(seed, n)) for n, start in starts.items()]
        return shards, sum(min(size, len(prompts) - start) for start in starts.values())

    def add(self, work: Work) -> None:
        assert work.generated
        metrics = {"step": work.number + 1, "prompts": len(work.outcomes), "tokens": work.generated.tokens}
        times = {"began": round(work.began, 3), "seconds": round(work.ended - work.began, 3)}
        outcomes = [outcome if isinstance(outcome, str) else outcome._asdict() for outcome in work.outcomes]
        write_atomically(self._path(work.number), json.dumps({"metrics": metrics | times, "outcomes": outcomes}))

    def metrics(self) -> list[dict[str, Any]]:
        return [shard["metrics"] for shard in self._shards()]

    def outcomes(self) -> Iterator[Pair | str]:
        for shard in self._shards():
            yield from (outcome if isinstance(outcome, str) else Pair(**outcome) for outcome in shard["outcomes"])

    def _shards(self) -> Iterator[dict[str, Any]]:
        return (
            json.loads((self.folder / name).read_bytes())
            for name in files_under(self.folder)
            if name.startswith("shard-")
        )

    def _path(self, number: int) -> Path:
        return self.folder / f"shard-{number:08d}.json"


def _seed(seed: int, shard: int) -> int:
    # Small enough that adding a number for each candidate leaves it in 31 bits, as some servers need.
    return int.from_bytes(hashlib.sha256(f"{seed}/{shard}".encode()).digest()[:4]) >> 2


@dataclass(frozen=True)
class Summary:
    """`measures` has a row for each pair before the gap filter: lengths are in characters."""

    measures: NDArray[Any]
    kept: NDArray[np.bool_]
    dropped: dict[str, int]
    samples: list[Pair]


def filter_pairs(store: ShardStore, gap_quantile: float) -> Summary:
    """Drop each cluster's smallest gaps. Clusters' rewards have scales of their own, so each has its own bar."""
    dropped: Counter[str] = Counter()
    rows = []
    for outcome in store.outcomes():
        if isinstance(outcome, str):
            dropped[outcome] += 1
        else:
            rows.append((outcome.cluster, outcome.gap, len(outcome.chosen), len(outcome.rejected), outcome.has_cut_off))
    measures, kept = np.array(rows, _MEASURES), np.ones(len(rows), np.bool_)
    for cluster in np.unique(measures["cluster"]):
        own = np.flatnonzero(measures["cluster"] == cluster)
        kept[own[np.argsort(measures["gap"][own], kind="stable")[: int(gap_quantile * len(own))]]] = False
    dropped[SMALL_GAP] = int((~kept).sum())
    return Summary(measures, kept, dict(+dropped), list(islice(_kept_pairs(store, kept), _SAMPLES)))


def _kept_pairs(store: ShardStore, kept: NDArray[np.bool_]) -> Iterator[Pair]:
    pairs = (outcome for outcome in store.outcomes() if isinstance(outcome, Pair))
    return (pair for pair, keep in zip(pairs, kept, strict=True) if keep)


def write_synthetic_pairs(store: ShardStore, summary: Summary, folder: Path) -> None:
    write_ranked(_kept_pairs(store, summary.kept), folder)


def write_ranked(pairs: Iterator[Pair], folder: Path) -> None:
    for number, part in enumerate(iter(lambda: list(islice(pairs, _PART_ROWS)), [])):
        prompts = [[tuple(turn) for turn in pair.prompt] for pair in part]
        chosen, rejected = ([[("assistant", getattr(pair, side))] for pair in part] for side in ("chosen", "rejected"))
        table = pa.table([prompts, chosen, rejected, chosen], schema=_SCHEMA)
        write_parquet(table, folder / f"part-{number:05d}.parquet")
