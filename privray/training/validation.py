"""What a model's margins on held-out votes say, allowing for the flips."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from privray.privacy.estimates import agreement
from privray.privacy.ranking import rank_thumbs


def validation_metrics(
    margins: NDArray[np.float64],
    flips: NDArray[np.float64],
    at_start: NDArray[np.float64] | float = 0.0,
    prompts: NDArray[np.int64] | None = None,
) -> dict[str, Any]:
    """`margins` are positive where the model sides with the recorded vote. `prompts` numbers each row's prompt."""
    estimates = {f"validation_{name}": value for name, value in agreement(margins, float(flips.mean())).items()}
    losses = -np.log(flips + (1 - 2 * flips) * expit(margins) + 1e-12)
    return estimates | {
        "held_out_loss": float(losses.mean()),
        "held_out_loss_error": float(losses.std() / math.sqrt(len(losses))),
        # Margins that were there from the start were not learnt, and a gain that leaves them wrong is no use.
        "held_out_signal": min(_signal(margins, prompts), _signal(margins - at_start, prompts)),
    }


def _signal(margins: NDArray[np.float64], prompts: NDArray[np.int64] | None) -> float:
    # If the votes were coins, each margin's sign would be one too. A few huge margins would drown the rest.
    size = np.abs(margins).mean()
    bounded = margins.clip(-2 * size, 2 * size)
    variance = float(bounded @ bounded)
    if prompts is not None and prompts.any():
        # A model may be right on one prompt by luck, however many votes that prompt has.
        deviations = np.bincount(prompts, bounded - bounded.mean())
        variance = max(variance, float(deviations @ deviations) * len(deviations) / (len(deviations) - 1))
    return float(bounded.sum() / math.sqrt(max(variance, 1e-60)))


def thumb_metrics(
    margins: NDArray[np.float64], is_down: NDArray[np.bool_], flips: NDArray[np.float64]
) -> dict[str, Any]:
    """By rank, since a model that raises every reward sides with most thumbs where most are up."""
    ranking = rank_thumbs(np.where(is_down, -margins, margins), is_down, float(flips.mean()))
    return {
        "validation_thumbs": len(margins),
        **ranking.named("validation_reward_auc"),
        "held_out_signal": ranking.signal,
    }
