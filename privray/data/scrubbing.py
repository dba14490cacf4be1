"""Replace details and find duplicates, a row group at a time. No vote is looked at."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from privray.data.pair_files import PAIRS, metadata, part_files, read_parquet, read_part, write_pairs
from privray.data.pairs import Comparison
from privray.data.pii import Detector
from privray.data.selection import PrivatePairs
from privray.data.turns import TOOLS, as_json, map_strings, map_text, restored
from privray.runtime.arrays import load_array, save_array
from privray.runtime.locations import make_folder
from privray.runtime.placement import Pool
from privray.runtime.shards import map_shards

_BANDS, _ROWS = 32, 4
# Where many pairs have one long prompt, comparing each with all the others would take quadratic time.
_REMEMBERED_IN_A_BAND = 64
Signature = NDArray[np.uint32]


@cache
def _blank() -> Any:
    from datasketch import MinHash

    return MinHash(_BANDS * _ROWS, hashfunc=crc32)


def sign(texts: Iterable[str]) -> Signature:
    """[texts, hashes]. Case and spacing do not count."""
    rows = []
    for text in (" ".join(text.casefold().split()) for text in texts):
        (sketch := _blank().copy()).update_batch({text[n : n + 5].encode() for n in range(max(len(text) - 4, 1))})
        rows.append(sketch.digest())
    return np.array(rows).astype(np.uint32)


def similarity(one: Signature, others: Signature) -> NDArray[np.float64]:
    """The least Jaccard similarity among the prompts and both responses, which are matched either way round."""
    return np.maximum(*((one[order] == others).mean(axis=-1).min(axis=-1) for order in ([0, 1, 2], [0, 2, 1])))


def near_duplicates(signatures: Signature, groups: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
    """For [pairs, 3, hashes], which are like an earlier pair of the same group that was itself kept."""
    # The least of the three is the signature of all a pair's text.
    weights = np.random.default_rng(0).integers(1, 2**63, _ROWS + 1, np.uint64)
    keys = signatures.min(axis=1).reshape(-1, _BANDS, _ROWS) @ weights[1:] + (groups * weights[0])[:, None]
    is_shared = np.zeros(keys.shape, np.bool_)
    for band in range(_BANDS):
        _, places, counts = np.unique(keys[:, band], return_inverse=True, return_counts=True)
        is_shared[:, band] = counts[places] > 1
    kept: dict[int, list[int]] = defaultdict(list)
    repeats = np.zeros(len(keys), np.bool_)
    for row in np.flatnonzero(is_shared.any(axis=1)).tolist():
        buckets = [kept[key] for key in keys[row, is_shared[row]].tolist()]
        earlier = list({other for bucket in buckets for other in bucket[-_REMEMBERED_IN_A_BAND:]})
        repeats[row] = bool(earlier) and (similarity(signatures[row], signatures[earlier]) >= threshold).any()
        for bucket in () if repeats[row] else buckets:
            bucket.append(row)
    return repeats


@dataclass
class _Scrubber:
    model: str

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self.model)

    def __call__(self, job: tuple[Path, int, NDArray[np.bool_]]) -> Path:
        part, group, wanted = job
        signatures, target = [], part.with_suffix(f".{group}.jsonl")
        with target.open("wb") as file:
            for (text, _), is_wanted in zip(read_part(part, [group]), wanted, strict=True):
                if is_wanted:
                    counts: Counter[str] = Counter()
                    clean = self._scrubbed(text, counts)
                    file.write(json.dumps([clean, counts]).encode() + b"\n")
                    asked = "\n".join(content for _, content in clean.prompt)
                    signatures.append(sign([asked, clean.first, clean.second]))
        save_array(target.with_suffix(".npy"), np.array(signatures))
        return target

    def _scrubbed(self, text: Comparison, counts: Counter[str]) -> Comparison:
        def scrub(said: str) -> str:
            said, found = self._detector.scrub(said)
            counts.update(found)
            return said

        prompt = tuple(
            (role, as_json(map_strings(json.loads(said), scrub)) if role == TOOLS else map_text(said, scrub))
            for role, said in text.prompt
        )
        second = text.second if text.is_thumb else map_text(text.second, scrub)
        return Comparison(prompt, map_text(text.first, scrub), second, text.plain)


class Scrubbed:
    """Iterating gives each kept row's position in the snapshot, its text and its names. It fills the counts."""

    def __init__(self, pairs: PrivatePairs, model: str, threshold: float, folder: Path) -> None:
        make_folder(ids := folder / "ids")
        # With no votes to sort by, repeats stay in the input's order, and the first of them is kept.
        positions = write_pairs(pairs, np.zeros(len(pairs.kept), np.bool_), folder / PAIRS, ids)
        index = pairs.snapshot.index[positions]
        firsts = np.unique(
            np.column_stack([index[name] for name in ("high", "low", "annotator")]), axis=0, return_index=True
        )[1]
        self._is_first, self._ids = np.isin(np.arange(len(index)), firsts), part_files(ids)
        jobs, start = [], 0
        for part in part_files(folder / PAIRS):
            for group in range((sizes := metadata(part)).num_row_groups):
                wanted = self._is_first[start : (start := start + sizes.row_group(group).num_rows)]
                if wanted.any():
                    jobs.append((part, group, wanted))
        # One row group is done here before an actor could start.
        self._files = list(map_shards(_Scrubber(model), jobs, on_ray=len(jobs) > 1, pool=Pool(1, len(jobs), 1)))
        signatures = np.concatenate([load_array(file.with_suffix(".npy")) for file in self._files])
        self._positions = positions[self._is_first]
        self._is_near = near_duplicates(signatures, index["annotator"][self._is_first], threshold)
        self.replaced: Counter[str] = Counter()
        self.removed = {
            "exact_duplicates": len(index) - len(firsts),
            "near_duplicates": int(self._is_near.sum()),
            "equal_responses": 0,
        }

    def __iter__(self) -> Iterator[tuple[int, Comparison, dict[str, str | None]]]:
        every = (names for file in self._ids for names in read_parquet(file).to_pylist())
        named = (names for names, is_first in zip(every, self._is_first, strict=True) if is_first)
        rows = (json.loads(line) for file in self._files for line in file.read_bytes().splitlines())
        for position, is_near, names, (stored, counts) in zip(self._positions, self._is_near, named, rows, strict=True):
            if is_near:
                continue
            prompt = tuple((role, restored(said)) for role, said in stored[0])
            text = Comparison(prompt, restored(stored[1]), restored(stored[2]), stored[3])
            if text[1].strip() == text[2].strip():
                self.removed["equal_responses"] += 1
                continue
            self.replaced.update(counts)
            yield position, text, names
