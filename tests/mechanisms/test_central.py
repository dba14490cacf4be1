import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from privray.data.pairs import Vote
from privray.mechanisms.central import CentralPlan, bounded_sum, noisy_sum
from privray.privacy.coins import Coins
from privray.reward.from_a_sum import Directions, Rows, SumModel, log_odds
from tests import oracles

PLAN = CentralPlan(1, 1e-5, 3.731, by_annotator=True)


def world(pairs, rows, people, seed=0):
    rng = np.random.default_rng(seed)
    differences = rng.normal(size=(pairs, 25)) / np.arange(1, 26)
    own = Rows.of(rng.integers(pairs, size=rows), rng.integers(people, size=rows) if people else None)
    return Directions.of([differences], own.repeats(pairs)).features(differences, 16), own, rng


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 3, 20]), st.sampled_from([1e-3, 1, 1e6]))
def test_one_persons_votes_move_the_sum_by_at_most_two_whatever_the_features(seed, people, scale):
    features, rows, rng = world(12, 40, people, seed)
    features, votes, own = features * scale, rng.integers(3, size=40), rows.people == rows.people[0]
    sums = [bounded_sum(features, rows, np.where(own, changed, votes)) for changed in (0, 1, 2, rng.permutation(votes))]
    assert max(np.linalg.norm(a - b) for a in sums for b in sums) <= 2
    assert np.linalg.norm(sums[0] - sums[1]) == pytest.approx(2, abs=1e-4)


def test_a_person_whose_features_are_not_finite_adds_nothing():
    features, rows = np.array([[np.nan, 1], [0, 3]]), Rows.of(np.arange(2), None)
    assert bounded_sum(features, rows, np.zeros(2)) == pytest.approx([0, 1], abs=1e-5)


def test_the_noise_has_the_scale_that_the_sensitivity_needs():
    features, rows = np.full((1, 40_000), 0.005), Rows.of(np.zeros(1, int), None)
    noise = noisy_sum(features, rows, np.array([Vote.FIRST]), PLAN, Coins(b"k")) - 0.005
    assert noise.std() == pytest.approx(2 * 3.731, rel=0.015) and abs(noise.mean()) < 0.15


@pytest.mark.parametrize(("epsilon", "delta"), [(0.25, 1e-5), (1, 1e-5), (4, 1e-7)])
def test_the_noise_meets_epsilon_by_dp_accounting_and_by_the_closed_form(epsilon, delta):
    multiplier = CentralPlan.calibrated(epsilon, delta, by_annotator=False).noise_std / 2
    assert 0.99 * epsilon < oracles.pld_epsilon([(multiplier, 1.0, 1)], delta) <= epsilon * (1 + 1e-6)
    assert 0.9 * delta < oracles.gaussian_delta(multiplier, epsilon) <= delta


def test_directions_count_repeats_and_do_not_depend_on_the_blocks():
    differences, repeats = np.random.default_rng(0).normal(size=(30, 6)), np.arange(1, 31)
    spelt_out = np.repeat(differences, repeats, axis=0)
    found = Directions.of(np.split(differences, [7, 20]), repeats)
    assert found.mean_squares == pytest.approx(np.linalg.svd(spelt_out[:, :-1])[1] ** 2 / len(spelt_out))
    assert found.length_mean_square == pytest.approx(np.mean(spelt_out[:, -1] ** 2))


def test_pairs_that_the_features_cannot_tell_apart_get_even_odds():
    differences, rows = np.zeros((3, 5)), Rows.of(np.arange(3), None)
    features = Directions.of([differences], rows.repeats(3)).features(differences, 16)
    weights = SumModel.of(features, rows, PLAN.noise_std).weights(noisy_sum(features, rows, np.zeros(3), PLAN, Coins()))
    assert log_odds(features, weights).tolist() == [0, 0, 0]


def test_a_planted_preference_comes_back_with_its_odds_and_a_clear_signal():
    features, rows, rng = world(4000, 8000, None)
    truth = features[:, :3] @ [1.0, -1.0, 0.5]
    votes = rng.random(8000) > expit(truth[rows.pairs])
    model, total = SumModel.of(features, rows, PLAN.noise_std), noisy_sum(features, rows, votes, PLAN, Coins(b"k"))
    assert np.abs(expit(log_odds(features, model.weights(total))) - expit(truth)).mean() < 0.025
    assert model.signal(total) > 10


@pytest.mark.parametrize("people", [None, 30, 1000])
def test_votes_with_no_signal_seldom_look_like_any(people):
    """With many people their own scatter outweighs the noise, and with few the noise does."""
    features, rows, rng = world(500, 3000, people)
    model = SumModel.of(features, rows, PLAN.noise_std)
    sums = (noisy_sum(features, rows, rng.integers(2, size=3000), PLAN, Coins(bytes(n))) for n in range(300))
    passed = np.mean([model.signal(total) > 1.645 for total in sums])
    assert 0 < passed < 0.05 + 2 * math.sqrt(0.05 * 0.95 / 300)
