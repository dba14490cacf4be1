"""The strongest case against a central release's noisy sum: each canary has a feature that no other has.

Text cannot give that, as the reward has few features. But the guarantee must hold for any features, and so this shows
a fault in the bound or the noise that canaries made of text would miss.
"""

import numpy as np
from numpy.typing import NDArray

from privray.mechanisms.central import CentralPlan, noisy_sum, signs
from privray.privacy.coins import Coins
from privray.reward.from_a_sum import Rows

CANARIES, GUESSES = 2000, 200
_VOTES_A_PERSON = 10


def sum_margins(plan: CentralPlan, coins: Coins) -> NDArray[np.float64]:
    """Positive where the noisy sum favours a canary's true side. A canary who is a person votes for it many times."""
    sides = coins.toss("canaries of the sum", CANARIES, 0.5).astype(np.int8)
    pairs = np.repeat(np.arange(CANARIES), _VOTES_A_PERSON if plan.by_annotator else 1)
    return signs(sides) * noisy_sum(np.eye(CANARIES), Rows.of(pairs, pairs), sides[pairs], plan, coins)
