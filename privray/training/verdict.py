"""Which checkpoint a run keeps, and a plain verdict on it. Both read only metrics that cost no privacy."""

import math
from typing import Any

from privray.training.drift import DAMAGED_PERPLEXITY_RATIO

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
        reason = "no votes that are free to read were held out"
        if "held_out_signal" in kept and not judged_by_reward:
            reason = f"the held-out votes are on fewer than {_FEWEST_PROMPTS} new prompts"
        return {"outcome": CANNOT_TELL, "reason": reason, "advice": "Run `privray evaluate` on held-out votes."}
    reason = f"{evidence} stand {signal:.1f} standard errors above chance"
    if signal >= CLEAR_SIGNAL:
        return {"outcome": LEARNED, "reason": reason, "advice": "Read some of its answers before you ship it."}
    advice = "Add votes, raise --epsilon or --validation-pairs, or run `privray evaluate` on held-out votes."
    return {"outcome": CANNOT_TELL, "reason": f"{reason}, and {CLEAR_SIGNAL} would be clear", "advice": advice}
