"""Agreement with true votes, with 95% intervals, estimated from votes that may have been randomized."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Z = 1.959963984540054


def agreement(margins: NDArray[np.floating], flip_probability: float = 0.0) -> dict[str, Any]:
    """Accuracy and mean margin, where a margin is positive if the model sides with the recorded vote.

    Flips at rate p turn a true accuracy t into p + (1 − 2p)·t and shrink the mean margin by 1 − 2p,
    so both are scaled back. A margin of exactly zero counts half. Pairs are taken as independent.
    """
    from scipy.special import stdtrit

    count, signal = len(margins), 1 - 2 * flip_probability
    seen = float(np.mean((np.sign(margins) + 1) / 2))
    # Wilson's interval, which stays honest near 0 and 1.
    centre = (seen + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(seen * (1 - seen) / count + (_Z / (2 * count)) ** 2) / (1 + _Z**2 / count)
    accuracy, low, high = (
        min(max((share - flip_probability) / signal, 0.0), 1.0) for share in (seen, centre - reach, centre + reach)
    )
    margin, interval = float(np.mean(margins)) / signal, None
    if count > 1:
        error = float(stdtrit(count - 1, 0.975) * np.std(margins, ddof=1)) / math.sqrt(count) / signal
        interval = [margin - error, margin + error]
    return {
        "pairs": count,
        "reward_accuracy": accuracy,
        "reward_accuracy_interval": [low, high],
        "reward_margin": margin,
        "reward_margin_interval": interval,
    }
