"""Cryptographic coins: each is a function of a secret key, a purpose and a position, and nothing else."""

import hashlib
import math
import secrets
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 16


@dataclass(frozen=True)
class Coins:
    """A keyed SHAKE-256 stream. Use a key for one release only, and store it in no output."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def toss(self, purpose: str, count: int, probability: float) -> NDArray[np.bool_]:
        """`count` independent coins, each True with `probability`, rounded up to a multiple of 2⁻⁶⁴."""
        threshold = np.uint64(math.ceil(math.ldexp(probability, 64)))
        coins = np.empty(count, dtype=np.bool_)
        for start in range(0, count, _BLOCK):
            size = min(_BLOCK, count - start)
            stream = hashlib.shake_256(self.key + f"{purpose}/{start}".encode())
            coins[start : start + size] = np.frombuffer(stream.digest(8 * size), "<u8") < threshold
        return coins
