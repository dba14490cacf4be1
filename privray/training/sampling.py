"""Which rows each step trains on. A function of the seed and the step alone, so a resumed run repeats it."""

from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def in_batches(rows: NDArray[np.int64], batch_size: int) -> Iterator[NDArray[np.int64]]:
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


def shuffled_batches(rows: int, batch_size: int, seed: int) -> Iterator[NDArray[np.int64]]:
    """Epoch after epoch, without end. An epoch's last batch may be short."""
    for epoch in count():
        yield from in_batches(np.random.default_rng([seed, epoch]).permutation(rows), batch_size)
