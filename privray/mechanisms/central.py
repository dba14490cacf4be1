"""Central noise: one noisy sum over all of each person's votes fits a linear reward, which then votes on every pair.

Unit: one vote, or with annotators all of one person's votes.
Assumes: the attacker knows the text, and who was shown which pairs. A neighbour has the same rows, with one vote, or
any of one person's votes, changed to either side or to a tie.
Guarantee: votes enter `bounded_sum` and nothing else. Each person's part of it has a norm of at most 1, so a
neighbour moves it by at most 2, and Gaussian noise makes it (ε, δ)-private. At (1, 1e-5), σ = 2 × 3.731.
K editions are K such sums, each with its own noise, √K times as large. Together they cost what one sum does, even if
each one's rows are chosen after seeing the last.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from privray.data.exposure import receipt_limits
from privray.data.pairs import Vote
from privray.mechanisms.votes.randomized_response import person_limit
from privray.privacy import accounting
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.guarantee import Guarantee, Unit, as_typed
from privray.privacy.noise import Noise
from privray.reward.fit import ROWS_AT_ONCE, Array, Rows
from privray.reward.linear import unit

MECHANISM = "central"
# A person's part can turn from one unit vector to its opposite.
SENSITIVITY = 2.0
# A direction is worth its noise when about this many people stand behind it for each standard deviation.
_PEOPLE_A_DIMENSION = 12

# Short of half the sensitivity by far more than float64's rounding.
_PART_NORM = SENSITIVITY / 2 * (1 - 1e-6)


def guarantee_of(epsilon: float, delta: float, by_annotator: bool) -> Guarantee:
    return Guarantee(Unit.ANNOTATOR_VOTES if by_annotator else Unit.VOTE, as_typed(epsilon), as_typed(delta))


@dataclass(frozen=True)
class CentralPlan:
    epsilon: float
    delta: float
    noise_multiplier: float
    by_annotator: bool
    editions: int = 1

    @staticmethod
    def calibrated(epsilon: float, delta: float, *, by_annotator: bool, editions: int = 1) -> "CentralPlan":
        multiplier = accounting.calibrate(lambda own: [accounting.Gaussian(own, 1.0, editions)], epsilon, delta)
        return CentralPlan(epsilon, delta, multiplier, by_annotator, editions)

    @property
    def guarantee(self) -> Guarantee:
        return guarantee_of(self.epsilon, self.delta, self.by_annotator)

    @property
    def events(self) -> list[accounting.Gaussian]:
        return [accounting.Gaussian(self.noise_multiplier, 1.0, self.editions)]

    @property
    def noise_std(self) -> float:
        return SENSITIVITY * self.noise_multiplier

    def affordable(self, people: int) -> float:
        """Count the directions that are worth their noise."""
        return people / (_PEOPLE_A_DIMENSION * self.noise_std)

    def parameters(self) -> dict[str, Any]:
        return {
            "noise_multiplier": self.noise_multiplier,
            "sensitivity": SENSITIVITY,
            "by_annotator": self.by_annotator,
            "editions": self.editions,
        }

    def protected(self) -> str:
        what, whose = (
            ("All the votes of each annotator, however many", "how any one person voted")
            if self.by_annotator
            else ("Each vote", "any one vote")
        )
        return (
            f"{what}. Someone who knows all the text cannot shift the odds on {whose} by more than a factor of "
            f"e^{self.epsilon:g}, except with a probability of δ = {self.delta:g}."
        ) + (f" That holds for all {self.editions} editions together." if self.editions > 1 else "")

    def not_protected(self, counts: Facts, *, lacks_ties: bool) -> list[str]:
        limits = [
            "The text. Prompts and responses are released verbatim, and a model may repeat them.",
            "Who took part, and which pairs they were shown."
            if self.by_annotator
            else person_limit(self.epsilon, counts, ", and a larger δ"),
        ]
        if lacks_ties:
            limits.append("Which rows were ties: they were scrubbed out, which anyone with the input's text can see.")
        return limits + receipt_limits(counts)


def signs(votes: NDArray[np.int8]) -> Array:
    """A tie is 0, the mean of a fair coin. Its row counts everywhere else as any other does, so it does not show."""
    return (votes == Vote.FIRST).astype(np.float64) - (votes == Vote.SECOND)


def bounded_sum(features: NDArray[np.floating], rows: Rows, votes: NDArray[np.int8]) -> Array:
    """Each person's signed features, summed and scaled to unit length, and then summed over people.

    The scale factors depend on the votes, so they go no further.
    """
    net_votes = csr_array((signs(votes), (rows.people, rows.pairs)), shape=(rows.people_count, len(features)))
    total = np.zeros(features.shape[1])
    # Only some people's parts, and some of their pairs' features, are held at once.
    for start in range(0, rows.people_count, ROWS_AT_ONCE):
        some = net_votes[start : start + ROWS_AT_ONCE].tocsc()
        seen, parts = np.flatnonzero(np.diff(some.indptr)), np.zeros((some.shape[0], features.shape[1]))
        for pairs in np.split(seen, range(ROWS_AT_ONCE, len(seen), ROWS_AT_ONCE)):
            parts += some[:, pairs] @ features[pairs].astype(np.float64)
        total += unit(parts).sum(axis=0)
    return _PART_NORM * total


def noisy_sum(
    features: NDArray[np.floating], rows: Rows, votes: NDArray[np.int8], plan: CentralPlan, coins: Coins
) -> Array:
    """Add noise to the bounded sum. To publish anything made from it, the charge must be committed already."""
    return Noise(coins, "central").noised(bounded_sum(features, rows, votes), plan.noise_std)
