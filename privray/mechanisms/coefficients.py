"""The Duchi and Piecewise baselines: perturb the one number through which a vote enters DPO's gradient.

Unit: one vote, or with a cap of m for each annotator, all of one person's votes.
Assumes: the text is known to the attacker, and the gradient's direction is set by the text's order.
Guarantee: each draw is ε′-private for any two inputs in [−1, 1], so v visits to m votes cost v·m·ε′.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.mechanisms.votes.randomized_response import VotePlan
from privray.privacy.facts import Facts
from privray.privacy.guarantee import Guarantee
from privray.privacy.noise import Noise

Values = NDArray[np.float64]
# Far above float64's rounding error, so that no draw is less noisy than its receipt says.
_ROUND_DOWN = 1 - 1e-12
# Past this, a draw's rarer outcome is too rare for 53 random bits to give at its true rate.
_MOST_A_DRAW = 20.0


def duchi(values: Values, epsilon: float, noise: Noise) -> Values:
    """±coth(ε/2), with the given mean (Duchi, Jordan, Wainwright 2018). That is ±2.164 at ε = 1."""
    reach = 1 / math.tanh(epsilon / 2)
    return np.where(noise.uniform(len(values)) <= (1 + values / reach) / 2, reach, -reach)


def piecewise(values: Values, epsilon: float, noise: Noise) -> Values:
    """Within ±coth(ε/4), e^ε times as dense in a window around the value as outside it (Wang et al. 2019)."""
    reach = 1 / math.tanh(epsilon / 4)
    width = reach - 1
    left = (reach + 1) / 2 * values - width / 2
    is_outside = noise.uniform(len(values)) <= 1 / (1 + math.exp(epsilon / 2))
    place = noise.uniform(len(values))
    outside = place * (reach + 1) - reach
    return np.where(is_outside, outside + width * (outside > left), left + place * width)


MECHANISMS = {"duchi": duchi, "piecewise": piecewise}


@dataclass(frozen=True)
class CoefficientPlan:
    """The one description that the draws and the receipt are made from. `steps` meet a pair at most `visits` times."""

    mechanism: str
    votes: VotePlan
    visits: int
    steps: int

    @property
    def guarantee(self) -> Guarantee:
        return self.votes.guarantee

    @property
    def epsilon_per_visit(self) -> float:
        return min(self.votes.epsilon / (self.votes.max_per_annotator or 1) / self.visits, _MOST_A_DRAW)

    def perturb(self, coefficients: Values, noise: Noise) -> Values:
        bounded = np.nan_to_num(coefficients).clip(-1, 1)
        return MECHANISMS[self.mechanism](bounded, self.epsilon_per_visit * _ROUND_DOWN, noise)

    def information(self) -> float:
        """The share of a vote's information that its visits keep, at the start, when its coefficient is ±½."""
        if self.mechanism == "duchi":
            variance = 1 / math.tanh(self.epsilon_per_visit / 2) ** 2 - 0.25
        else:
            growth = math.expm1(self.epsilon_per_visit / 2)
            variance = 0.25 / growth + (growth + 4) / (3 * growth**2)
        return 0.25 / (0.25 + variance / self.visits)

    def parameters(self) -> dict[str, Any]:
        return {
            "epsilon_per_visit": self.epsilon_per_visit,
            "visits": self.visits,
            "steps": self.steps,
            "max_per_annotator": self.votes.max_per_annotator,
            "ties": self.votes.ties,
        }

    def protected(self) -> str:
        return self.votes.protected()

    def not_protected(self, counts: Facts) -> list[str]:
        return [
            "The text. The model may repeat any prompt or response.",
            *self.votes.not_protected(counts)[1:],
            "Anything from those who ran the training: its machines held the true votes.",
        ]
