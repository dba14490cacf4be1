"""What an evaluation shows, in one sentence."""

from typing import Any

from privray.evaluation.comparison import LONGER_WINS

Row = dict[str, Any]


def conclude(compared: list[Row], differences: list[Row], votes: str) -> str:
    """Speak of the best run: by its answers if a judge can be believed, and otherwise by its agreement with votes."""
    runs = [row for row in compared if "run" in row]
    judged = [row for row in runs if "win_rate" in row and not row["no_evidence_because"]]
    if not judged and "loss" in runs[0]:
        return _on_loss(runs)
    measure = "win_rate" if judged else "reward_accuracy" if "reward_accuracy" in runs[0] else "reward_auc"
    best = max(judged or runs, key=lambda row: row[measure] or 0)
    low, high = best[f"{measure}_interval"] or (0, 1)
    found = f"{best[measure] or 0:.0%} ({low:.0%} to {high:.0%})"
    who = best["label"] + (f", the best of {len(judged or runs)} runs," if (judged or runs)[1:] else "")
    if judged:
        outcome = "better answers than" if low > 0.5 else "worse answers than" if high < 0.5 else "answers level with"
        level = best["win_rate_at_equal_length_interval"]
        caveat = ", though length may explain that" if low > 0.5 and level and level[0] <= 0.5 else ""
        return f"{who} writes {outcome} {best['against']}: it wins {found} of {best['prompts']:,} prompts{caveat}."
    against_length = (one for one in differences if (one["minus"], one["measure"]) == (LONGER_WINS, measure))
    gap = next((one for one in against_length if one["label"] == best["label"]), {})
    if high < 0.5:
        outcome = "worse than chance"
    elif low <= 0.5:
        outcome = "not clearly better than chance"
    elif (gap.get("difference_interval") or [0])[0] > 0:
        outcome = "better than chance, and than picking the longer response"
    else:
        outcome = "better than chance, but not clearly better than picking the longer response"
    return f"{who} agrees with {found} of the {votes} votes, which is {outcome}."


def _on_loss(runs: list[Row]) -> str:
    best = min(runs, key=lambda row: row["loss"])
    low, high = best["loss_change_interval"] or (0, 0)
    outcome = "better than" if high < 0 else "worse than" if low > 0 else "about as well as"
    return (
        f"{best['label']} predicts the held-out conversations {outcome} its base: its loss is {best['loss']:.3f} nats "
        f"a token, a change of {best['loss_change']:+.3f} ({low:+.3f} to {high:+.3f})."
    )
