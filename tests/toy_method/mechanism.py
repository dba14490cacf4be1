"""A toy mechanism: each vote's sign gets Gaussian noise, and the sign of that is released."""

from dataclasses import dataclass

import numpy as np

from privray.data.votes import Vote
from privray.privacy.accounting import Gaussian
from privray.privacy.guarantee import Guarantee, Unit, as_typed
from privray.privacy.noise import Noise


@dataclass(frozen=True)
class ToyPlan:
    epsilon: float
    delta: float
    noise_multiplier: float

    @property
    def guarantee(self):
        return Guarantee(Unit.VOTE, as_typed(self.epsilon), as_typed(self.delta))

    @property
    def events(self):
        return [Gaussian(self.noise_multiplier)]

    def parameters(self):
        return {"noise_multiplier": self.noise_multiplier}

    def protected(self):
        return "Each vote, by the toy's noise."


def second_won(votes, plan, coins):
    signs = np.where(votes == Vote.SECOND, 1.0, -1.0)
    return Noise(coins, "toy").noised(signs, 2 * plan.noise_multiplier) > 0
