"""Simulate the flips and the central noise on a linear reward, and measure it on prompts that it never saw.

All of this reads true votes, so it is for the data's owner.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from privray.data.pairs import Comparison
from privray.data.selection import PrivatePairs
from privray.evaluation.samples import Sample
from privray.mechanisms.central import CentralPlan, bounded_sum, signs
from privray.mechanisms.votes.randomized_response import VotePlan, randomize
from privray.privacy.coins import Coins
from privray.privacy.estimates import middle_range, resampled
from privray.reward.basis import Basis
from privray.reward.fit import Array, Rows, SumModel, distinct_pairs
from privray.reward.linear import row_type

NO_PRIVACY, LONGER_WINS = "no_privacy", "longer_wins"
# It keeps a forecast to seconds.
_MOST_DIRECTIONS = 64
Arm = CentralPlan | VotePlan | str
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class VotedPairs:
    """`embedded` and `prompts` have an entry for each distinct pair, and `votes` one for each of the `rows`.

    `embedded` is of a `row_type`. `share` says how much of the data this is a sample of.
    """

    embedded: NDArray[Any]
    prompts: NDArray[np.int64]
    rows: Rows
    votes: NDArray[np.int8]
    share: float = 1.0

    @staticmethod
    def of(
        pairs: PrivatePairs, folder: Path, embed: Callable[[Comparison], tuple[Array, Array]], *, by_annotator: bool
    ) -> "tuple[VotedPairs, list[str]]":
        """Embed the pairs, and list their prompts. A conversation's later turns count as its first prompt."""
        distinct, rows = distinct_pairs(pairs, by_annotator=by_annotator)
        embedded, prompts = [], []
        numbers: dict[str, int] = {}
        for text in tqdm(Sample.write(distinct, folder), desc="Reading the sample", mininterval=5, delay=2):
            embedded.append(embed(text))
            asked = next(content for role, content in text.prompt if role != "system")
            prompts.append(numbers.setdefault(asked, len(numbers)))
        votes, kind = pairs.snapshot.index["vote"][pairs.kept], row_type(*map(len, embedded[0]))
        return VotedPairs(np.array(embedded, kind), np.array(prompts), rows, votes), list(numbers)

    def where(self, pairs: Mask) -> "VotedPairs":
        kept, renumbered = pairs[self.rows.pairs], np.cumsum(pairs) - 1
        rows = Rows.of(renumbered[self.rows.pairs[kept]], self.rows.people[kept])
        return VotedPairs(self.embedded[pairs], self.prompts[pairs], rows, self.votes[kept], self.share)

    def tally(self, margins: NDArray[np.floating], prompts: int) -> Array:
        """[2, prompts]: the votes that these margins side with, and all votes but ties. A margin of 0 counts half."""
        own, cast = self.prompts[self.rows.pairs], signs(self.votes)
        agreeing = (np.abs(cast) + cast * np.sign(margins)[self.rows.pairs]) / 2
        return np.array([np.bincount(own, weights, prompts) for weights in (agreeing, np.abs(cast))])


def simulate(data: VotedPairs, folds: Sequence[Mask], arms: Sequence[Arm], draws: int) -> dict[Arm, Array]:
    """Give each arm's tallies, as [draws, 2, prompts]. A fold marks the pairs that it holds out.

    Nothing here is published, so the noise is seeded, and the same data gives the same forecast.
    """
    prompts = int(data.prompts.max()) + 1
    tallies: dict[Arm, Array] = defaultdict(lambda: np.zeros((draws, 2, prompts)))
    for number, fold in enumerate(tqdm(folds, desc="Simulating", unit="fold", mininterval=5, delay=2)):
        train, held_out = data.where(~fold), data.where(fold)
        tallies[LONGER_WINS] += held_out.tally(held_out.embedded["difference"][:, -1], prompts)
        coins, repeats = [Coins(b"%d %d" % (number, draw)) for draw in range(draws)], train.rows.repeats((~fold).sum())
        for arm in (NO_PRIVACY, *arms):
            size = arm.affordable(train.rows.people_count) / data.share if isinstance(arm, CentralPlan) else math.inf
            basis = Basis.of(partial(list, [train.embedded]), repeats, min(size, _MOST_DIRECTIONS), 1)
            fits, unseen = _fits(arm, basis, train, coins), basis.features(held_out.embedded)
            tallies[arm] += [held_out.tally(unseen @ weights, prompts) for weights in fits]
    return dict(tallies)


def _fits(arm: Arm, basis: Basis, train: VotedPairs, draws: list[Coins]) -> Iterator[Array]:
    """A sample gets so much less noise that each weight has the error that it would have on all the data."""
    features = basis.features(train.embedded)
    if isinstance(arm, CentralPlan):
        model = SumModel.of(features, train.rows, noise_std := arm.noise_std * train.share)
        total = bounded_sum(features, train.rows, train.votes)
        for coins in draws:
            noise = np.random.default_rng(list(coins.key)).normal(0, noise_std, len(total))
            yield model.weights(total + noise, basis.blocks)
    elif isinstance(arm, VotePlan):
        cap = arm.max_per_annotator or 1
        on_a_sample = VotePlan(2 * math.asinh(math.sinh(arm.epsilon / cap / 2) / math.sqrt(train.share)))
        for draw, coins in enumerate(draws):
            kept = _within_cap(train.rows.people, cap, np.random.default_rng(draw))
            rows, flipped = Rows.of(train.rows.pairs[kept], None), randomize(train.votes[kept], on_a_sample, coins)
            total = bounded_sum(features, rows, flipped.astype(np.int8))
            yield SumModel.of(features, rows, 0, on_a_sample.flip_probability).weights(total, basis.blocks)
    else:
        total = bounded_sum(features, train.rows, train.votes)
        yield SumModel.of(features, train.rows, 0).weights(total, basis.blocks)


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
