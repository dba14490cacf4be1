import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import Ridge

from privray.data.pairs import Vote
from privray.mechanisms import central
from privray.mechanisms.central import CentralPlan, bounded_sum, noisy_sum
from privray.privacy.coins import Coins
from privray.reward import fit
from privray.reward.basis import Basis
from privray.reward.fit import Block, Rows, SumModel, log_odds
from privray.reward.linear import Features, row_type
from tests import oracles

PLAN = CentralPlan(1, 1e-5, 3.731, by_annotator=True)


def embedded(differences, prompts=None):
    prompts = np.zeros((len(differences), 3)) if prompts is None else prompts
    return np.array(list(zip(differences, prompts, strict=True)), row_type(differences.shape[1], prompts.shape[1]))


def world(pairs, rows, people, seed=0):
    rng = np.random.default_rng(seed)
    block = embedded(rng.normal(size=(pairs, 25)) / np.arange(1, 26))
    own = Rows.of(rng.integers(pairs, size=rows), rng.integers(people, size=rows) if people else None)
    return Basis.of(lambda: [block], own.repeats(pairs), 16, 1).features(block), own, rng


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
    found = Basis.of(lambda: np.split(embedded(differences), [7, 20]), repeats, 16, 1)
    mean_squares, expected = np.mean((spelt_out @ found.plain) ** 2, axis=0), np.linalg.svd(spelt_out[:, :-1])[1] ** 2
    assert mean_squares[1:] / mean_squares[1:].sum() == pytest.approx(expected / expected.sum(), rel=1e-5)
    assert mean_squares[0] == pytest.approx(0.12)


def test_pairs_that_the_features_cannot_tell_apart_get_even_odds():
    block, rows = embedded(np.zeros((3, 5))), Rows.of(np.arange(3), None)
    features = (basis := Basis.of(lambda: [block], rows.repeats(3), 16, 1)).features(block)
    total = noisy_sum(features, rows, np.zeros(3), PLAN, Coins())
    weights = SumModel.of(features, rows, PLAN.noise_std).weights(total, basis.blocks)
    assert log_odds(features, weights).tolist() == [0, 0, 0]


def test_a_planted_preference_comes_back_with_its_odds_and_a_clear_signal():
    features, rows, rng = world(4000, 8000, None)
    truth = features[:, :3] @ [1.0, -1.0, 0.5]
    votes = rng.random(8000) > expit(truth[rows.pairs])
    model, total = SumModel.of(features, rows, PLAN.noise_std), noisy_sum(features, rows, votes, PLAN, Coins(b"k"))
    weights = model.weights(total, [Block(1, 0.015), Block(16, 0.03)])
    assert np.abs(expit(log_odds(features, weights)) - expit(truth)).mean() < 0.025
    assert model.signal(total) > 10


@pytest.mark.parametrize("people", [None, 30, 1000])
def test_votes_with_no_signal_seldom_look_like_any(people):
    """With many people their own scatter outweighs the noise, and with few the noise does."""
    features, rows, rng = world(500, 3000, people)
    model = SumModel.of(features, rows, PLAN.noise_std)
    sums = (noisy_sum(features, rows, rng.integers(2, size=3000), PLAN, Coins(bytes(n))) for n in range(300))
    passed = np.mean([model.signal(total) > 1.645 for total in sums])
    assert 0 < passed < 0.05 + 2 * math.sqrt(0.05 * 0.95 / 300)


@pytest.mark.parametrize("editions", [2, 12])
def test_all_the_editions_together_meet_epsilon_by_the_closed_form(editions):
    multiplier = CentralPlan.calibrated(1, 1e-5, by_annotator=True, editions=editions).noise_std / 2
    assert 0.9e-5 < oracles.gaussian_delta(multiplier / math.sqrt(editions), 1) <= 1e-5


def test_the_sum_does_not_depend_on_how_many_rows_are_held_at_once(monkeypatch):
    features, rows, rng = world(50, 400, 30)
    votes = rng.integers(3, size=400)
    parts = [(central.signs(votes) * (rows.people == person)) @ features[rows.pairs] for person in range(30)]
    monkeypatch.setattr(central, "ROWS_AT_ONCE", 7)
    expected = sum(part / np.linalg.norm(part) for part in parts)
    assert bounded_sum(features, rows, votes) == pytest.approx(expected, abs=1e-4)


def fitted(block, first_wins, plain_count=1):
    """The scores, on all the rows, of the reward that one noisy sum over the first of them gives."""
    rows, seen = Rows.of(np.arange(len(first_wins)), None), block[: len(first_wins)]
    basis = Basis.of(lambda: [seen], rows.repeats(len(seen)), PLAN.affordable(len(seen)), plain_count)
    total = noisy_sum(features := basis.features(seen), rows, ~first_wins, PLAN, Coins(b"k"))
    weights = SumModel.of(features, rows, PLAN.noise_std).weights(total, basis.blocks)
    scores = basis.rewards(weights, Features(False, 1)).score(block["difference"], block["prompt"], np.zeros(1, int))
    assert np.array_equal(scores > 0, basis.features(block) @ weights > 0)
    return scores


def test_a_taste_that_turns_with_the_prompt_is_learnt():
    rng = np.random.default_rng(0)
    differences, topics = rng.normal(size=(4000, 25)) / np.arange(1, 26), rng.choice([-1, 1], 4000)
    block = embedded(differences, 1 + topics[:, None] * np.eye(9)[0] + rng.normal(0, 0.3, (4000, 9)))
    truth = differences[:, 0] * topics > 0
    assert np.mean((fitted(block, truth[:2000]) > 0)[2000:] == truth[2000:]) > 0.9


@pytest.mark.parametrize(("votes", "side"), [(30, 1), (2000, 1), (2000, -1)])
def test_few_votes_leave_the_prior_as_it_is_and_many_can_overturn_it(votes, side):
    rng = np.random.default_rng(0)
    differences = rng.normal(size=(4000, 26))
    truth = side * differences[:, -1] + rng.normal(0, 0.5, 4000) > 0
    alone = np.mean((side * differences[:, -1] > 0) == truth)
    assert np.mean((fitted(embedded(differences), truth[:votes], 2) > 0) == truth) > alone - 0.01


def test_the_fit_is_a_ridge_regression(monkeypatch):
    monkeypatch.setattr(fit, "_FACTORS", np.ones(1))
    features, rows, rng = world(300, 300, None)
    features, votes = features[rows.pairs], rng.integers(2, size=300)
    each = Rows.of(np.arange(300), None)
    found = SumModel.of(features, each, 0).weights(bounded_sum(features, each, votes), [Block(17, 0.05)])
    assert found == pytest.approx(Ridge(20, fit_intercept=False).fit(features, 1 - 2 * votes).coef_, abs=1e-4)
