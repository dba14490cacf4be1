"""Near-duplicate pairs, by MinHash over runs of five characters."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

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
