"""What a model's scores and a judge's verdicts say of its quality."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from privray.evaluation.judges import NO_VERDICT, Judge, ServerJudge
from privray.evaluation.samples import Sample
from privray.evaluation.subjects import Scores, placed_for
from privray.generation.protocols import ResponseSettings
from privray.privacy.estimates import agreement, mean, middle_range, resampled, share
from privray.runtime.errors import PrivRayError

# Among smaller groups, the worst would be the unluckiest.
_FAIR_SIZE = 10


def drift(scores: Scores) -> dict[str, Any]:
    """Measure how far a model has moved, in nats a response. `drift` is the size of that, whichever way it went."""
    found = mean("drift", np.abs(scores.ratios).mean(axis=1))
    if scores.ratios.shape[1] == 1:
        return found
    return found | mean("chosen_log_ratio", scores.ratios[:, 0]) | mean("rejected_log_ratio", scores.ratios[:, 1])


def by_group(margins: NDArray[np.float64], names: list[str], flip_probability: float) -> dict[str, Any]:
    """The worst comes first."""
    labels, members = np.unique([name or "(blank)" for name in names], return_inverse=True)
    groups = [
        {"group": str(name), **agreement(margins[members == n], flip_probability)} for n, name in enumerate(labels)
    ]
    groups.sort(key=lambda group: (group["pairs"] < _FAIR_SIZE, group["reward_accuracy"], group["reward_margin"]))
    return {"groups": groups, "worst_group": groups[0]}


class Contest(NamedTuple):
    """`wins` is from 0 to 1 for each prompt, or NaN without a verdict."""

    figures: dict[str, Any]
    wins: NDArray[np.float64]


def contest(
    subject: Any, judge: Judge, sample: Sample, sampling: ResponseSettings, ours: Path, theirs: Path
) -> Contest:
    """The subject's win rate against the answers in `theirs`, where a tie counts half. Its own go to `ours`."""
    log_ratios, files = subject.answer(sample, sampling, ours), [ours, theirs]
    judging = partial(_judged, judge, sample, files)
    verdicts = judging() if isinstance(judge, ServerJudge) else placed_for(judge.source, [judging])[0]
    lengths = np.array([list(map(len, json.loads(file.read_bytes()))) for file in files])
    kl = mean("kl", log_ratios) if log_ratios is not None else {"kl": None, "kl_interval": None}
    return Contest(win_rate(verdicts, *lengths) | kl, verdicts.mean(axis=1))


def _judged(judge: Judge, sample: Sample, files: list[Path]) -> NDArray[np.float64]:
    return judge.verdicts([text.prompt for text in sample], *(json.loads(file.read_bytes()) for file in files))


def win_rate(verdicts: NDArray[np.float64], ours: NDArray[np.int64], theirs: NDArray[np.int64]) -> dict[str, Any]:
    """A prompt counts only if both orders got a verdict. `ours` and `theirs` are the answers' characters."""
    judged = ~np.isnan(verdicts).any(axis=1)
    if not judged.any():
        raise PrivRayError(NO_VERDICT)
    wins, longer = verdicts[judged].mean(axis=1), np.sign(ours - theirs)[judged]
    decided = (wins != 0.5) & (longer != 0)
    return {
        "prompts": int(judged.sum()),
        "prompts_without_verdict": int((~judged).sum()),
        **share("win_rate", wins),
        **_at_equal_length(wins, np.log((1 + ours) / (1 + theirs))[judged]),
        "same_verdict_in_both_orders": float(np.mean(verdicts[judged, 0] == verdicts[judged, 1])),
        **mean("characters", ours),
        **mean("opponent_characters", theirs),
        "longer_answer_won": float(np.mean((wins > 0.5)[decided] == (longer > 0)[decided])) if decided.any() else None,
    }


def _at_equal_length(wins: NDArray[np.float64], log_ratios: NDArray[np.float64]) -> dict[str, Any]:
    """Fit the wins to a line in how much longer the answer was, and read it where both were as long."""
    name, longer = "win_rate_at_equal_length", np.tanh(log_ratios)
    if not ((longer <= 0).any() and (longer >= 0).any()):
        return {name: None, f"{name}_interval": None}

    def intercept(rows: Any) -> float:
        design = np.column_stack([np.ones(len(wins)), longer])[rows]
        return float(np.clip(np.linalg.lstsq(design, wins[rows])[0][0], 0, 1))

    return {name: intercept(slice(None)), f"{name}_interval": middle_range(resampled(intercept, len(wins)))}


def add_win_rates_at_equal_kl(rows: list[dict[str, Any]]) -> None:
    """Take each win rate back to the least KL among them, since going further wins more by itself.

    If a reward is normal under the base, tilting by it makes the win rate's probit grow as the root of the KL.
    """
    from scipy.special import ndtr, ndtri

    moved = [row for row in rows if (row["kl_interval"] or [0])[0] > 0]
    for row in moved if len(moved) > 1 else ():
        shrink = math.sqrt(min(one["kl"] for one in moved) / row["kl"])
        rate, *interval = ndtr(shrink * ndtri([row["win_rate"], *row["win_rate_interval"]])).tolist()
        row |= {"win_rate_at_equal_kl": rate, "win_rate_at_equal_kl_interval": interval}
