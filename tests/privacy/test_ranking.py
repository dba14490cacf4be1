import numpy as np
import pytest

from privray.privacy.estimates import rank_thumbs, up_share


def draw(rng, count, flip_probability):
    """Four in five are up, and the true AUC is Φ(1/√2) = 0.760."""
    is_down = rng.random(count) < 0.2
    return rng.normal(size=count) - is_down, is_down ^ (rng.random(count) < flip_probability)


def test_the_auc_is_the_share_of_ups_and_downs_that_are_in_order():
    scores, is_down = draw(np.random.default_rng(0), 60, 0)
    scores = scores.round()
    in_order = np.mean([(np.sign(up - down) + 1) / 2 for up in scores[~is_down] for down in scores[is_down]])
    found = rank_thumbs(scores, is_down)
    assert found.auc == pytest.approx(in_order) and found.outcomes.mean() == pytest.approx(in_order)


def test_on_flipped_thumbs_it_finds_the_true_auc_and_its_interval_holds_it():
    rng = np.random.default_rng(0)
    found = [rank_thumbs(*draw(rng, 1000, 0.2), 0.2) for _ in range(300)]
    assert np.mean([one.auc for one in found]) == pytest.approx(0.760, abs=0.012)
    assert np.mean([one.interval[0] < 0.760 < one.interval[1] for one in found]) > 0.92
    assert np.mean([np.diff(one.interval) for one in found]) < 0.3


def test_always_up_is_no_better_than_chance():
    rng = np.random.default_rng(0)
    is_down = np.arange(200) % 10 == 0
    same = rank_thumbs(np.full(200, 3.0), is_down)
    assert (same.auc, same.signal) == (0.5, 0)
    signals = [rank_thumbs(3 + rng.random(200), is_down).signal for _ in range(500)]
    assert np.mean(signals) == pytest.approx(0, abs=0.15) and np.std(signals) == pytest.approx(1, abs=0.1)


def test_thumbs_of_one_kind_say_nothing():
    found = rank_thumbs(np.arange(9.0), np.zeros(9, np.bool_))
    assert (found.auc, found.interval, found.signal) == (0.5, [0, 1], 0)


def test_the_share_of_ups_allows_for_the_flips_and_leaves_both_weights_finite():
    is_down = np.arange(10_000) < 3000
    assert up_share(is_down, np.full(10_000, 0.2)) == pytest.approx((0.7 - 0.2) / 0.6)
    assert up_share(is_down, np.full(10_000, 0.4)) == pytest.approx(1 - np.sqrt(0.24 / 10_000) / 0.2)
    assert up_share(is_down[:50], np.zeros(50)) == 0.01
