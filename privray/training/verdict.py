"""What held-out votes say of a run: which checkpoint it keeps, and a plain verdict. None of it costs privacy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from privray.privacy.estimates import agreement, rank_thumbs
from privray.training.drift import DAMAGED_PERPLEXITY_RATIO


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
    """Measure by rank, since a model that raises every reward sides with most thumbs where most are up."""
    ranking = rank_thumbs(np.where(is_down, -margins, margins), is_down, float(flips.mean()))
    return {
        "validation_thumbs": len(margins),
        **ranking.named("validation_reward_auc"),
        "held_out_signal": ranking.signal,
    }


Row = dict[str, Any]
LEARNED, CANNOT_TELL, DAMAGED, HOPELESS = "learned", "cannot tell", "damaged", "hopeless"
# Chance passes this one time in a hundred.
CLEAR_SIGNAL = 2.33
# With fewer held-out prompts, nothing can be said of new ones.
_FEWEST_PROMPTS = 5


def is_worth_keeping(row: Row, earlier: list[Row]) -> bool:
    """A later checkpoint is kept unless it is damaged, or explains the held-out votes clearly worse than one did."""
    if row.get("perplexity_ratio", 1) > DAMAGED_PERPLEXITY_RATIO:
        return False
    sound = (one for one in earlier if one.get("perplexity_ratio", 1) <= DAMAGED_PERPLEXITY_RATIO)
    least = min((one["held_out_loss"] for one in sound if "held_out_loss" in one), default=math.inf)
    return row["held_out_loss"] - 2 * row["held_out_loss_error"] <= least


def kept_row(metrics: list[Row]) -> Row:
    """The metrics of the step whose weights are the model's."""
    return next((row for row in metrics if row["step"] == metrics[-1].get("kept_step")), metrics[-1])


def held_out_signal(row: Row) -> float | None:
    """Say how far a step's margins stand above chance, if enough prompts were held out to tell."""
    return row.get("held_out_signal") if row.get("held_out_prompts", math.inf) >= _FEWEST_PROMPTS else None


def verdict(
    metrics: list[Row], reward_signal: float | None, *, judged_by_reward: bool, hopeless_because: str | None = None
) -> dict[str, str]:
    """With `judged_by_reward`, the held-out votes are a private reward's own, so only its `reward_signal` counts."""
    kept, ratio = kept_row(metrics), 1.0
    for row in {row["stage"]: row for row in (*metrics, kept)}.values():
        ratio *= row.get("perplexity_ratio", 1)
    if ratio > DAMAGED_PERPLEXITY_RATIO:
        reason = f"its perplexity on ordinary text is {ratio:.3g} times what it was"
        return {"outcome": DAMAGED, "reason": reason, "advice": "Train again with a third of the --learning-rate."}
    signal = held_out_signal(kept)
    if judged_by_reward:
        signal = None if reward_signal is None else min(reward_signal, math.inf if signal is None else signal)
    if hopeless_because and (signal or 0) < CLEAR_SIGNAL:
        return {
            "outcome": HOPELESS,
            "reason": hopeless_because,
            "advice": "Do not ship it. Add votes, or raise --epsilon.",
        }

    evidence = "the private reward and the model's fit to it" if judged_by_reward else "its margins on held-out votes"
    if signal is None:
        if kept["stage"] == "sft":
            advice = "Run `privray evaluate` on held-out conversations."
            return {"outcome": CANNOT_TELL, "reason": "it was not measured on text that it never saw", "advice": advice}
        reason = "no votes that are free to read were held out"
        if "held_out_signal" in kept and not judged_by_reward:
            reason = f"the held-out votes are on fewer than {_FEWEST_PROMPTS} new prompts"
        return {"outcome": CANNOT_TELL, "reason": reason, "advice": "Run `privray evaluate` on held-out votes."}
    reason = f"{evidence} stand {signal:.1f} standard errors above chance"
    if signal >= CLEAR_SIGNAL:
        return {"outcome": LEARNED, "reason": reason, "advice": "Read some of its answers before you ship it."}
    advice = "Add votes, raise --epsilon or --validation-pairs, or run `privray evaluate` on held-out votes."
    return {"outcome": CANNOT_TELL, "reason": f"{reason}, and {CLEAR_SIGNAL} would be clear", "advice": advice}
