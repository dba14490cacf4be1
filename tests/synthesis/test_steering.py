"""Pairs for the rounds: they follow the reward, but not its taste for length, and they push drift back."""

import random

import numpy as np
import pytest

from privray.generation.protocols import Candidate
from privray.synthesis.steering import Answered, Change, steered_pairs
from tests.helpers import sentence

STEADY = Change(0, 1, 1)


def answered(reward, text=lambda rng: sentence(rng, rng.randint(3, 30))):
    rng = random.Random(0)
    groups = [[text(rng) for _ in range(4)] for _ in range(400)]
    rewards = [[reward(one, rng) for one in own] for own in groups]
    return [
        Answered((("user", str(n)),), Candidate(own[0], True), scores[0], own, scores)
        for n, (own, scores) in enumerate(zip(groups, rewards, strict=True))
    ]


def wins(answers, change, trait):
    return np.mean([np.sign(trait(pair.chosen) - trait(pair.rejected)) for pair in steered_pairs(answers, change)])


def test_a_taste_for_length_is_taken_out_and_the_rest_is_followed():
    answers = answered(lambda text, _: 3 * np.log1p(len(text)) + ord(text[0]) / 10)
    assert np.mean([np.corrcoef(one.rewards, list(map(len, one.texts)))[0, 1] for one in answers]) > 0.7
    assert abs(wins(answers, STEADY, len)) < 0.15 and wins(answers, STEADY, lambda text: ord(text[0])) > 0.9


@pytest.mark.parametrize(("ratio", "sign"), [(1.3, -1), (0.75, 1)])
def test_a_drift_in_length_is_pushed_back(ratio, sign):
    assert sign * wins(answered(lambda _, rng: rng.gauss(0, 1)), Change(0, ratio, 1), len) > 0.6


def test_a_loss_of_variety_is_pushed_back():
    def text(rng):
        return " ".join(["great"] * (count := rng.randint(0, 7)) + [sentence(rng, 8 - count)])

    answers = answered(lambda _, rng: rng.gauss(0, 1), text)
    assert wins(answers, Change(0, 1, 0.8), lambda text: text.count("great")) < -0.5


def test_shrinking_repeating_and_babbling_count_as_gaming():
    base = answered(lambda *_: 0.0)
    assert Change.between(base, base).gaming(1) is None
    assert "as long" in Change.between(base, answered(lambda *_: 1.0, lambda rng: sentence(rng, 2))).gaming(1)
    assert "variety" in Change.between(base, answered(lambda *_: 1.0, lambda _: "really great " * 9)).gaming(1)
    assert "perplexity" in STEADY.gaming(3)
