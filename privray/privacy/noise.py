"""Uniform and Gaussian draws from AES-256 in counter mode, fast enough for one draw a model weight."""

import hashlib
import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from privray.privacy.coins import Coins

if TYPE_CHECKING:
    from torch import Tensor

# Draws made at once: few enough to stay in a CPU's cache, and enough to fill a GPU.
_BLOCK = {"cpu": 1 << 15, "cuda": 1 << 23}
# The share of draws, both tails together, that are made again with all their bits spent on the tail.
TAILS = 2.0**-20


# At eight bytes each, this many draws may wait in host memory.
_MOST_AHEAD = 1 << 30


class _Block(NamedTuple):
    """A signed word for each draw, and for the draws at `tails`, a uniform that says how far out they lie."""

    words: NDArray[np.int64]
    tails: NDArray[np.int64]
    depths: NDArray[np.float64]


class Noise:
    """One stream for each key and purpose. Nothing may use a key and purpose twice on different data."""

    def __init__(self, coins: Coins, purpose: str) -> None:
        key = hashlib.shake_256(coins.key + b"noise/" + purpose.encode()).digest(32)
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._coins, self._purpose, self._zeros = coins, purpose, b""
        self._drawn_ahead: deque[Future[_Block]] = deque()

    def _words(self, count: int) -> NDArray[np.uint64]:
        if len(self._zeros) < 8 * count:
            self._zeros = bytes(8 * count)
        # The cipher asks for a block of slack.
        words = np.empty(count + 2, np.uint64)
        self._cipher.update_into(memoryview(self._zeros)[: 8 * count], words.view(np.uint8).data)
        return words[:count]

    def uniform(self, count: int) -> NDArray[np.float64]:
        """On (0, 1], in steps of 2⁻⁵³, so `uniform <= p` holds with a probability of at most p."""
        return ((self._words(count) >> np.uint64(11)) + np.uint64(1)) * 2.0**-53

    def draw_ahead(self, tensors: "Iterable[Tensor]", threads: int) -> None:
        """Start drawing for these tensors on other threads. `add_gaussian` must then be given them, in this order.

        The noise does not depend on the data, so the host can run the cipher while a GPU runs the passes.
        """
        pool, left = ThreadPoolExecutor(threads), _MOST_AHEAD
        for number, size in enumerate(size for tensor in tensors for size in _block_sizes(tensor)):
            if (left := left - size) < 0:
                break
            self._drawn_ahead.append(pool.submit(self._block_apart, number, size))
        pool.shutdown(wait=False)

    def _block_apart(self, number: int, size: int) -> _Block:
        return Noise(self._coins, f"{self._purpose}/ahead/{number}")._block(size)

    def _block(self, size: int) -> _Block:
        words, edge = self._words(size).view(np.int64), int((1 - TAILS) * 2**63)
        has_tails = words.max() > edge or words.min() < -edge
        tails = np.flatnonzero((words > edge) | (words < -edge)) if has_tails else np.empty(0, np.int64)
        return _Block(words, tails, self.uniform(len(tails)) if has_tails else np.empty(0))

    def add_gaussian(self, tensor: "Tensor", std: float) -> None:
        """Add N(0, std²) to each entry of a contiguous float32 or float64 tensor, in place.

        The sum is taken in float64 and rounded once. A float32 result then stands for millions of
        possible draws, which closes the gaps that attacks on floating-point noise look for.
        """
        import torch

        def operand(own: "Tensor") -> Any:
            """On a CPU, numpy's plain arithmetic takes a quarter off the time. The results are the same."""
            return own.numpy() if own.is_cpu else own

        def moved(values: Any) -> "Tensor":
            return torch.as_tensor(values).to(tensor.device, non_blocking=True)

        entries, sizes = operand(tensor.view(-1)), _block_sizes(tensor)
        scratch = tensor.new_empty(max(sizes, default=0), dtype=torch.float64)
        for end, size in zip(accumulate(sizes), sizes, strict=True):
            words, tails, depths = self._drawn_ahead.popleft().result() if self._drawn_ahead else self._block(size)
            if len(words) != size:
                raise ValueError("the noise was drawn ahead for other tensors")
            block, draws = entries[end - size : end], scratch[:size]
            sums = operand(draws)
            sums[:] = words if tensor.is_cpu else moved(words)
            sums *= 2.0**-63
            draws.erfinv_()
            if len(tails):
                # Floats are coarse near 1, which alone would cut the noise off at 8.3 σ. This reaches 10 σ.
                places, far = moved(tails), torch.special.ndtri(torch.from_numpy(depths) * (TAILS / 2))
                draws[places] = moved(far).copysign(draws[places]) / math.sqrt(2)
            sums *= std * math.sqrt(2)
            sums += block
            block[:] = sums

    def noised(self, values: NDArray[np.floating], std: float) -> NDArray[np.float64]:
        """A copy of `values` with N(0, std²) added, rounded to float32's precision."""
        import torch

        copy = np.array(values, np.float64, order="C")
        self.add_gaussian(torch.from_numpy(copy), std)
        return copy.astype(np.float32).astype(np.float64)


def _block_sizes(tensor: "Tensor") -> list[int]:
    most = _BLOCK.get(tensor.device.type, _BLOCK["cuda"])
    return [min(most, tensor.numel() - start) for start in range(0, tensor.numel(), most)]
