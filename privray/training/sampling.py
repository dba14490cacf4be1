"""Which rows each step trains on. A function of the seed and the step alone, so a resumed run repeats it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def in_batches(rows: NDArray[np.int64], batch_size: int) -> Iterator[NDArray[np.int64]]:
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


class ShuffledBatches:
    """Epoch after epoch, without end. Steps count from 1, and an epoch's last batch may be short."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __call__(self, step: int) -> NDArray[np.int64]:
        epoch, place = divmod(step - 1, steps_per_epoch(self._rows, self._batch_size))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        return self._order[place * self._batch_size : (place + 1) * self._batch_size].copy()
