"""From embedded pairs to the few features that a reward can afford. Under a guarantee for votes, all this is free.

The features are length, any prior's score, the principal directions of the responses' embeddings, and the products
of the first of those with the principal directions of the prompts. The products let a taste depend on the prompt.
"""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from privray.reward.fit import Array, Block, second_moment
from privray.reward.linear import ByPrompt, Features, Rewards, unit
from privray.runtime.locations import mapped

FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 16, 2048
_NEGLIGIBLE = 1e-10
# Each part's share of the features' mean square, and so of the privacy budget. The directions take the rest.
_CONSTANT_SHARE, _LENGTH_SHARE, _PRIOR_SHARE, _PRODUCTS_SHARE = 0.1, 0.12, 0.4, 0.2
# Each call gives the embedded rows anew, in blocks of a `row_type`.
Embedded = Callable[[], Iterable[NDArray[Any]]]


@dataclass(frozen=True)
class Basis:
    """A row's `difference`, less `centre`, times `plain` gives the features that ignore the prompt.

    Times `by_topic` it gives the responses' factors of the products. Its `prompt`, less `prompt_mean`, times `topics`
    gives the prompts'. Only thumbs have a `centre`, and a constant as their first feature.
    """

    centre: Array
    plain: Array
    by_topic: Array
    prompt_mean: Array
    topics: Array
    plain_count: int

    @staticmethod
    def of(
        embedded: Embedded, repeats: NDArray[np.int64], affordable: float, plain_count: int, *, is_thumbs: bool = False
    ) -> "Basis":
        """`repeats` counts the votes on each row, and `affordable` the directions that the noise leaves room for."""
        (mean, moment), (prompt_mean, prompt_moment) = (
            _moments((block[name] for block in embedded()), repeats) for name in ("difference", "prompt")
        )
        centre = mean if is_thumbs else np.zeros_like(mean)
        moment, width = moment - np.outer(centre, centre), len(mean) - plain_count
        count = int(np.clip(affordable, FEWEST_DIRECTIONS, _MOST_DIRECTIONS))
        factors = int(np.clip(affordable / 8, FEWEST_DIRECTIONS, 64))
        sizes, directions = _principal(moment[:width, :width], count)
        prompt_spread = prompt_moment - np.outer(prompt_mean, prompt_mean)
        topic_sizes, topics = _principal(prompt_spread, int(np.clip(affordable / (2 * factors), 4, 32)))

        shares = np.array([_LENGTH_SHARE, _PRIOR_SHARE][:plain_count])
        rest, directions = 1 - shares.sum(), np.pad(directions, ((0, plain_count), (0, 0)))
        own = np.eye(len(mean))[:, width:] * list(map(_scale, shares, moment.diagonal()[width:]))
        plain = np.column_stack([own, directions * _scale(rest * (1 - _PRODUCTS_SHARE), sizes.sum())])
        by_topic = directions[:, :factors] * _scale(rest * _PRODUCTS_SHARE, sizes[:factors].sum())
        return Basis(centre, plain, by_topic, prompt_mean, topics * _scale(1, topic_sizes.sum()), plain_count)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **vars(self))

    @staticmethod
    def load(path: Path) -> "Basis":
        stored: dict[str, Any] = dict(np.load(io.BytesIO(path.read_bytes())))
        return Basis(plain_count=int(stored.pop("plain_count")), **stored)

    @property
    def has_constant(self) -> bool:
        return bool(self.centre.any())

    @property
    def blocks(self) -> list[Block]:
        # Beside a prior, the other features have less left to explain.
        usual = 0.015 if self.plain_count == 1 else 0.001
        blocks = [Block(1, 0.25)] if self.has_constant else []
        blocks += [Block(1, usual), *([Block(1, 0.1, mean=0.4)] if self.plain_count > 1 else [])]
        blocks += [Block(self.plain.shape[1] - self.plain_count, 2 * usual)]
        return [*blocks, Block(self.topics.shape[1] * self.by_topic.shape[1], usual / 4)]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def features(self, rows: NDArray[Any]) -> Array:
        """Give rows of unit length. They are not whitened, which would only spread the noise."""
        differences = rows["difference"] - self.centre
        products = ((rows["prompt"] - self.prompt_mean) @ self.topics)[:, :, None] * (differences @ self.by_topic)[
            :, None
        ]
        constant = np.full((len(rows), int(self.has_constant)), np.sqrt(_CONSTANT_SHARE))
        return unit(np.column_stack([constant, differences @ self.plain, products.reshape(len(rows), -1)]))

    def write_features(self, embedded: Embedded, file: IO[bytes]) -> None:
        for block in embedded():
            file.write(self.features(block).astype("<f4").tobytes())

    def rewards(self, weights: Array, features: Features) -> Rewards:
        """Give the reward for single responses that sides with each pair as `weights` do."""
        plain, products = np.split(2 * weights[self.has_constant :], [self.plain.shape[1]])
        by_prompt = products.reshape(self.topics.shape[1], self.by_topic.shape[1]) @ self.by_topic.T
        vector = self.plain @ plain - self.prompt_mean @ self.topics @ by_prompt
        varying = ByPrompt(self.topics, by_prompt) if by_prompt.size else None
        return Rewards(vector[None], np.ones(1), features, by_prompt=varying)


def load_features(path: Path, size: int) -> NDArray[np.float32]:
    """Map the file that `write_features` wrote, so that memory does not grow with its rows."""
    return np.frombuffer(mapped(path), "<f4").reshape(-1, size)


def _moments(blocks: Iterable[NDArray[np.floating]], repeats: NDArray[np.int64]) -> tuple[Array, Array]:
    mean, moment, start, total = np.zeros(()), np.zeros(()), 0, repeats.sum()
    for block in blocks:
        weights = repeats[start : start + len(block)] / total
        mean, moment, start = mean + weights @ block, moment + second_moment(block, weights), start + len(block)
    return mean, moment


def _principal(moment: Array, most: int) -> tuple[Array, Array]:
    """Give the largest mean squares, and their directions as columns."""
    sizes, vectors = np.linalg.eigh(moment)
    kept = np.flatnonzero(sizes > _NEGLIGIBLE)[::-1][:most]
    return sizes[kept], vectors[:, kept]


def _scale(share: float, mean_square: float) -> float:
    return float(np.sqrt(share / mean_square)) if mean_square > _NEGLIGIBLE else 0.0
