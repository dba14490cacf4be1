"""The audits' arithmetic, against published values and other libraries."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants.analysis.rdp import compute_rdp
from scipy.stats import binom
from sklearn.metrics import roc_auc_score, roc_curve

from privray.auditing.attacks import attack, composed, log_moment, memorization, weighted_moments
from privray.auditing.canaries import judge_guesses, lower_bound, p_value
from privray.privacy.guarantee import Guarantee, Unit, as_typed


def test_the_bound_is_the_papers():
    assert lower_bound(100, 100, 75, 0, 0.95) == pytest.approx(0.702, abs=5e-4)
    assert lower_bound(100, 100, 75, 1e-4, 0.95) < 0.7 and lower_bound(100, 100, 52, 0, 0.95) == 0
    luck = binom(40, math.e / (1 + math.e))
    slack = max((luck.cdf(34) - luck.cdf(34 - i)) / i for i in range(1, 36))
    assert p_value(90, 40, 35, 1, 1e-3) == pytest.approx(luck.sf(34) + 2 * 90 * 1e-3 * slack)


def test_a_95_percent_bound_passes_a_tight_claim_about_one_time_in_twenty_and_never_calls_it_false():
    right = np.random.default_rng(0).random((200, 500)) < math.e / (1 + math.e)
    found = [judge_guesses(2.0 * own - 1, 500, Guarantee(Unit.VOTE, as_typed(1)), 0.95) for own in right]
    assert 2 <= sum(one["epsilon_lower_bound"] > 1 for one in found) <= 18
    assert not any(one["disproves_claim"] for one in found)


def test_the_surest_canaries_are_guessed():
    assert judge_guesses(np.array([0.1, -5, 3, 0, 2, -0.2]), 3, None, 0.95)["right"] == 2


@given(*[st.lists(st.integers(0, 9), min_size=10, max_size=60)] * 2)
def test_auc_and_rates_are_scikit_learns(members, others):
    found, labels = attack(np.array(members, float), np.array(others, float)), [1] * len(members) + [0] * len(others)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, members + others))
    false, true, _ = roc_curve(labels, members + others, drop_intermediate=False)
    assert [rate["true_positive_rate"] for rate in found["rates"]] == [pytest.approx(true[false <= 0.1].max())]


def test_the_aucs_interval_has_the_width_of_its_real_spread():
    rng = np.random.default_rng(0)
    found = [attack(rng.normal(1, 1, 150), rng.normal(0, 1, 100)) for _ in range(300)]
    reach = np.mean([np.ptp(one["auc_interval"]) / 2 for one in found])
    assert reach == pytest.approx(1.96 * np.std([one["auc"] for one in found]), rel=0.12)


def test_the_advantages_interval_is_newcombes_worked_example():
    found = memorization(np.repeat([1.0, -1], [56, 14]), np.repeat([1.0, -1], [48, 32]))
    assert found["memorization_advantage"] == pytest.approx(0.2)
    assert found["memorization_advantage_interval"] == pytest.approx([0.0524, 0.3339], abs=1e-4)


@given(st.floats(0.7, 20), st.floats(0.001, 1), st.integers(2, 32), st.floats(0.1, 0.9))
def test_a_steps_divergence_is_opacuss_and_never_less(multiplier, rate, order, part):
    ours = [log_moment(alpha, rate, np.array(multiplier)) / (alpha - 1) for alpha in (order, order + part)]
    whole, between = compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=[order, order + part])
    assert ours[0] == pytest.approx(whole, rel=1e-6, abs=1e-12) and ours[1] >= between * (1 - 1e-6) - 1e-12


def test_two_steps_compose_as_by_hand():
    """Without sampling, (α − 1)·ε is α(α − 1)/2σ². Here p = 6, and the orders are 2 and then 2.2333."""
    runs = np.array([[1.0, 2.0], [4.0, 1.0]])
    last = math.log(np.mean(np.exp(6 * 2 / (2 * runs[:, 1] ** 2)))) / 6
    chord = 2 + (6 * 2 / 5 - 1 / 6 - 2) * (6 - 2)
    first = 5 / 6 * math.log(np.mean(np.exp(6 * chord / (2 * runs[:, 0] ** 2)))) / 6
    multipliers = np.stack([runs, 9 * runs])[:, :, None]
    assert composed(2, *weighted_moments(2, 1, multipliers)) == pytest.approx([first + last])
