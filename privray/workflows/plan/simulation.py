"""Simulate the flips and the central noise on a linear reward, and measure it on prompts that it never saw.

All of this reads true votes, so it is for the data's owner.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.pairs import Comparison
from privray.data.selection import PrivatePairs
from privray.evaluation.samples import Sample
from privray.mechanisms.central import MOST_DIMENSIONS, CentralPlan, bounded_sum, noisy_sum, signs
from privray.mechanisms.votes.randomized_response import VotePlan, randomize
from privray.privacy.coins import Coins
from privray.privacy.estimates import middle_range, resampled
from privray.reward.from_a_sum import Array, Directions, Rows, SumModel, distinct_pairs

NO_PRIVACY, LONGER_WINS = "no_privacy", "longer_wins"
Arm = CentralPlan | VotePlan | str
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class VotedPairs:
    """`differences` and `prompts` have an entry for each distinct pair, and `votes` one for each of the `rows`."""

    differences: NDArray[np.floating]
    prompts: NDArray[np.int64]
    rows: Rows
    votes: NDArray[np.int8]

    @staticmethod
    def of(
        pairs: PrivatePairs, folder: Path, difference: Callable[[Comparison], Array], *, by_annotator: bool
    ) -> "tuple[VotedPairs, list[str]]":
        """Also gives the prompts. A conversation's later turns quote its first, so they count as that prompt."""
        distinct, rows = distinct_pairs(pairs, by_annotator=by_annotator)
        differences, prompts = [], []
        numbers: dict[str, int] = {}
        for text in Sample.write(distinct, folder):
            differences.append(difference(text).astype(np.float32))
            asked = next(content for role, content in text.prompt if role != "system")
            prompts.append(numbers.setdefault(asked, len(numbers)))
        votes = pairs.snapshot.index["vote"][pairs.kept]
        return VotedPairs(np.array(differences), np.array(prompts), rows, votes), list(numbers)

    def where(self, pairs: Mask) -> "VotedPairs":
        kept, renumbered = pairs[self.rows.pairs], np.cumsum(pairs) - 1
        rows = Rows.of(renumbered[self.rows.pairs[kept]], self.rows.people[kept])
        return VotedPairs(self.differences[pairs], self.prompts[pairs], rows, self.votes[kept])

    def tally(self, margins: NDArray[np.floating], prompts: int) -> Array:
        """[2, prompts]: the votes that these margins side with, and all votes but ties. A margin of 0 counts half."""
        own, cast = self.prompts[self.rows.pairs], signs(self.votes)
        agreeing = (np.abs(cast) + cast * np.sign(margins)[self.rows.pairs]) / 2
        return np.array([np.bincount(own, weights, prompts) for weights in (agreeing, np.abs(cast))])


def simulate(data: VotedPairs, folds: Iterable[Mask], arms: Sequence[Arm], draws: int) -> dict[Arm, Array]:
    """Each arm's tallies, as [draws, 2, prompts]. A fold marks the pairs that it holds out."""
    prompts = int(data.prompts.max()) + 1
    tallies: dict[Arm, Array] = defaultdict(lambda: np.zeros((draws, 2, prompts)))
    for fold in folds:
        train, held_out = data.where(~fold), data.where(fold)
        directions = Directions.of([train.differences], train.rows.repeats(len(train.differences)))
        tallies[LONGER_WINS] += held_out.tally(held_out.differences[:, -1], prompts)
        for arm in (NO_PRIVACY, *arms):
            size = arm.dimensions(train.rows.people_count) if isinstance(arm, CentralPlan) else MOST_DIMENSIONS
            seen, unseen = (directions.features(part.differences, size) for part in (train, held_out))
            tallies[arm] += [held_out.tally(unseen @ weights, prompts) for weights in _fits(arm, seen, train, draws)]
    return dict(tallies)


def _fits(arm: Arm, features: Array, train: VotedPairs, draws: int) -> Iterator[Array]:
    if isinstance(arm, CentralPlan):
        model = SumModel.of(features, train.rows, arm.noise_std)
        yield from (model.weights(noisy_sum(features, train.rows, train.votes, arm, Coins())) for _ in range(draws))
    elif isinstance(arm, VotePlan):
        for draw in range(draws):
            kept = _within_cap(train.rows.people, arm.max_per_annotator or 1, np.random.default_rng(draw))
            rows, flipped = Rows.of(train.rows.pairs[kept], None), randomize(train.votes[kept], arm, Coins())
            total = bounded_sum(features, rows, flipped.astype(np.int8))
            yield SumModel.of(features, rows, 0, arm.flip_probability).weights(total)
    else:
        yield SumModel.of(features, train.rows, 0).weights(bounded_sum(features, train.rows, train.votes))


def _within_cap(people: NDArray[np.int64], cap: int, rng: np.random.Generator) -> NDArray[np.int64]:
    order = np.lexsort((rng.random(len(people)), people))
    return order[np.arange(len(order)) - np.searchsorted(people[order], people[order]) < cap]


def agreement(name: str, tallies: Array, less: Array | None = None, *, draws: int = 1) -> dict[str, Any]:
    """Agreement with held-out votes, or its paired difference from that of `less`.

    The interval resamples prompts, as votes on one prompt are not independent, and each time averages `draws`
    draws of the noise. A release gets one.
    """
    has_votes = tallies[0, 1] > 0
    agreeing, cast = (tallies - (0 if less is None else less))[:, 0, has_votes], tallies[0, 1, has_votes]
    rng = np.random.default_rng(0)
    shares = resampled(lambda own: rng.choice(agreeing, draws).mean(axis=0)[own].sum() / cast[own].sum(), len(cast))
    return {name: float(agreeing.mean(axis=0).sum() / cast.sum()), f"{name}_interval": middle_range(shares)}
