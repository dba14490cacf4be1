"""Set runs side by side with their base and with "the longer wins", and say in one sentence what that shows.

All meet the same pairs, so their differences pair up.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.evaluation.samples import Sample, towards_winner
from privray.privacy.estimates import agreement, mean, middle_range, rank_thumbs, resampled, sides_with

LONGER_WINS = "the longer wins"
Values = NDArray[np.float64]
Row = dict[str, Any]


@dataclass
class Measured:
    """One row of the comparison. `outcomes` has what each share is the mean of, a pair or a prompt at a time."""

    label: str
    figures: dict[str, Any]
    outcomes: dict[str, Values] = field(default_factory=dict)
    base: "Measured | None" = None

    def add_agreement(self, source: str, scores: Values, sample: Sample, flip_probability: float) -> None:
        """`scores` has the winner's first. Pairs give `SOURCE_accuracy`, and thumbs give `SOURCE_auc`."""
        if sample.is_thumbs:
            ranking = rank_thumbs(scores[:, 0], sample.second_won, flip_probability)
            self.figures |= ranking.named(name := f"{source}_auc")
            self.outcomes[name] = ranking.outcomes
        else:
            self.add_accuracy(f"{source}_accuracy", scores[:, 0] - scores[:, 1], flip_probability)

    def add_accuracy(self, name: str, margins: Values, flip_probability: float) -> None:
        found = agreement(margins, flip_probability)
        self.figures |= {name: found["reward_accuracy"], f"{name}_interval": found["reward_accuracy_interval"]}
        self.outcomes[name] = (sides_with(margins) - flip_probability) / (1 - 2 * flip_probability)

    def add_likelihood(self, log_probs: Values, tokens: Values, sample: Sample, flip_probability: float) -> None:
        """Add the figures that need no reference, and that a base therefore has too."""
        self.add_agreement("likelihood", log_probs / tokens, sample, flip_probability)
        self.figures["perplexity"] = float(np.exp(-log_probs.sum() / tokens.sum()))


def perplexity_ratio(own: Values, base: Values, tokens: Values) -> dict[str, Any]:
    """A model's perplexity on both responses, over its base's. Above 1, it has lost fluency on such text."""
    ratio, interval = per_token("lost", base - own, tokens).values()
    return {
        "perplexity_ratio": float(np.exp(ratio)),
        "perplexity_ratio_interval": interval and np.exp(interval).tolist(),
    }


def per_token(name: str, nats: Values, tokens: Values) -> dict[str, Any]:
    """Give the nats a token over all the examples, with an interval that resamples whole examples."""
    sums, counts = nats.sum(axis=1), tokens.sum(axis=1)

    def ratio(rows: Any) -> float:
        return float(sums[rows].sum() / counts[rows].sum())

    interval = middle_range(resampled(ratio, len(sums))) if len(sums) > 1 else None
    return {name: ratio(slice(None)), f"{name}_interval": interval}


def longer_wins(sample: Sample, flip_probability: float) -> Measured:
    """The reward that is a response's count of characters."""
    lengths = towards_winner(np.array([list(map(len, text.responses)) for text in sample]), sample.second_won)
    row = Measured(LONGER_WINS, {"role": "baseline"})
    row.add_agreement("reward", lengths, sample, flip_probability)
    return row


def side_by_side(runs: list[Measured], baseline: Measured | None) -> dict[str, Any]:
    """Each run is set against the first run, its own base and the baseline, on each share that both have."""
    bases = {run.base.label: run.base for run in runs if run.base}
    return {
        "compared": [{"label": row.label, **row.figures} for row in (*runs, *bases.values(), baseline) if row],
        "differences": [
            difference
            for run in runs
            for other in (runs[0], run.base, baseline)
            if other and other is not run
            for difference in _differences(run, other)
        ],
    }


def _differences(run: Measured, other: Measured) -> Iterator[dict[str, Any]]:
    for name in (name for name in run.outcomes if name in other.outcomes):
        # A judge may give no verdict on a prompt.
        gaps = run.outcomes[name] - other.outcomes[name]
        if len(gaps := gaps[~np.isnan(gaps)]):
            yield {"label": run.label, "minus": other.label, "measure": name, **mean("difference", gaps)}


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
