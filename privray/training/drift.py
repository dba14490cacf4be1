"""How far training has moved a model on ordinary text. The text is public, so this is free under every method."""

import math
from typing import Any

import numpy as np

from privray.data.pairs import Comparison
from privray.models.packing import TokenPair
from privray.models.sharding import ShardedModel
from privray.models.tokenizing import PairEncoder

# Past this rise in perplexity, a model has lost more than a preference is worth.
DAMAGED_PERPLEXITY_RATIO = 2.0
_EXCHANGES = (
    (
        "Why does bread go stale?",
        "The starch slowly gives up its water and turns hard again, so the loaf feels dry after a few days.",
        "It keeps longer in a closed box at room temperature than it does in the fridge.",
    ),
    (
        "What should I pack for a weekend in the mountains?",
        "Take warm layers, a rain jacket, good boots, and a map in case your phone has no signal.",
        "The weather can change within an hour, so check the forecast on the morning that you leave.",
    ),
    (
        "Explain what a percentage is.",
        "It is a number of parts in a hundred. If 5 of 20 people agree, that is 25 percent.",
        "To find one, divide the part by the whole and multiply the result by one hundred.",
    ),
    (
        "Write a short note to move a meeting.",
        "Hello, something has come up on Tuesday. Could we meet on Thursday at the same time instead?",
        "I am sorry for the late notice, and I hope that next week will suit everyone better.",
    ),
)


def public_pairs(tokenizer: Any, max_length: int) -> list[TokenPair]:
    encoder = PairEncoder(tokenizer, max_length)
    return [encoder.encode(Comparison((("user", asked),), a, b, True)) for asked, a, b in _EXCHANGES]


class Drift:
    """Make it before the first update. Every call is collective."""

    def __init__(self, model: ShardedModel, pairs: list[TokenPair]) -> None:
        self._model, self._pairs = model, pairs
        self._before = self._loss_a_token()

    def _loss_a_token(self) -> float:
        return -float(self._model.score(self._pairs).sum()) / sum(sum(pair.lengths) for pair in self._pairs)

    def perplexity_ratio(self) -> float:
        """Give the perplexity over what it was when the stage began."""
        return math.exp(np.nan_to_num(self._loss_a_token() - self._before, nan=20).clip(-20, 20))
