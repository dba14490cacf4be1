"""Canaries, which are made-up pairs whose votes are fair coins, and the lower bound on ε that guesses at them give.

The bound needs only one run (Steinke, Nasr and Jagielski 2023). The number of guesses is fixed beforehand.
At 95% and δ = 0, 75 right of 100 gives 0.702.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from privray.data.cells import written_id
from privray.data.pairs import NO_RESPONSE, Comparison, Vote
from privray.evaluation.samples import Sample
from privray.mechanisms.central import CentralPlan, noisy_sum, signs
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee
from privray.reward.fit import Rows

_LETTERS = np.array(list("abcdefghijklmnopqrstuvwxyz"))


def make_canaries(count: int, coins: Coins, *, is_thumbs: bool = False) -> tuple[list[Comparison], NDArray[np.bool_]]:
    """Make the canaries, and say whether each one's second response won, or its thumb is down."""
    words = _LETTERS[np.random.default_rng(0).integers(0, 26, (count, 3, 3, 5))].view("<U5")[..., 0]
    texts = ([" ".join(part) for part in own] for own in words.tolist())
    made = [Comparison((("user", asked),), min(said), max(said), False) for asked, *said in texts]
    if is_thumbs:
        made = [text._replace(second=NO_RESPONSE) for text in made]
    return made, coins.toss("canaries", count, 0.5)


def as_rows(texts: Iterable[Comparison], votes: Iterable[int], people: Iterable[str]) -> Iterator[dict[str, Any]]:
    for text, vote, person in zip(texts, votes, people, strict=True):
        prompt = [{"role": role, "content": content} for role, content in text.prompt]
        if text.is_thumb:
            label = {Vote.UP: "up", Vote.DOWN: "down", Vote.TIE: "tie"}[Vote(int(vote))]
            yield {"prompt": prompt, "completion": text.first, "label": label, "person": person}
            continue
        winner = {Vote.FIRST: "a", Vote.SECOND: "b", Vote.TIE: "tie"}[Vote(int(vote))]
        yield {
            "prompt": prompt,
            "response_a": text.first,
            "response_b": text.second,
            "winner": winner,
            "person": person,
        }


def sample_rows(sample: Sample) -> Iterator[dict[str, Any]]:
    return as_rows(sample, sample.votes[sample.rows].tolist(), map(written_id, sample.column("annotator")))


def write_rows(file: Path, rows: Iterable[dict[str, Any]]) -> str:
    with file.open("wb") as writing:
        for row in rows:
            writing.write(json.dumps(row).encode() + b"\n")
    return str(file)


# A 95% bound passes a tight claim one time in twenty, so only a surer one may call a claim false.
# A claim with a δ is never tight for these attacks, and its δ alone would outweigh one in a million.
_SURE, _SURE_WITH_DELTA = 1 - 1e-6, 0.99


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """The most that the chance of so many right guesses can be, under (ε, δ)."""
    luck = guesses, expit(epsilon)
    just_short = np.cumsum(binom.pmf(np.arange(right)[::-1], *luck)) / np.arange(1, right + 1) if delta else np.zeros(0)
    return float(min(1, binom.sf(right - 1, *luck) + 2 * canaries * delta * just_short.max(initial=0)))


def lower_bound(canaries: int, guesses: int, right: int, delta: float, confidence: float) -> float:
    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, right, epsilon, delta) - (1 - confidence)

    return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, 50, xtol=1e-6))


def judge_guesses(
    margins: NDArray[np.floating], guesses: int, claim: Guarantee | None, confidence: float
) -> dict[str, Any]:
    """`margins` are positive where a canary's true vote is favoured. The largest are guessed; a zero is wrong."""
    surest = np.argsort(-np.abs(margins), kind="stable")[:guesses]
    counts, delta = (len(margins), guesses, int((margins[surest] > 0).sum())), float(claim.delta) if claim else 0.0
    sure_bound = lower_bound(*counts, delta, _SURE_WITH_DELTA if delta else _SURE)
    return {
        **dict(zip(("canaries", "guesses", "right"), counts, strict=True)),
        "epsilon_lower_bound": lower_bound(*counts, delta, confidence),
        "most_provable": lower_bound(len(margins), guesses, guesses, delta, confidence),
        "disproves_claim": claim is not None and sure_bound > claim.epsilon,
    }


CANARIES, GUESSES = 2000, 200
_VOTES_A_PERSON = 10


def sum_margins(plan: CentralPlan, coins: Coins) -> NDArray[np.float64]:
    """Give margins that are positive where the noisy sum favours a canary's true side.

    Each canary has a feature that no other has. Text cannot give that, but the guarantee must hold for any features,
    so this shows a fault in the bound or the noise that canaries made of text would miss.
    """
    sides = coins.toss("canaries of the sum", CANARIES, 0.5).astype(np.int8)
    pairs = np.repeat(np.arange(CANARIES), _VOTES_A_PERSON if plan.by_annotator else 1)
    # The attacker sees every edition, and adds them up.
    keys = (Coins(coins.key + b"edition %d" % number) for number in range(plan.editions))
    sums = [noisy_sum(np.eye(CANARIES), Rows.of(pairs, pairs), sides[pairs], plan, own) for own in keys]
    return signs(sides) * np.sum(sums, axis=0)
