import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from privray.privacy.coins import Coins
from privray.privacy.estimates import agreement
from privray.privacy.guarantee import Guarantee, Unit, as_typed


@given(st.floats(1e-3, 20), st.floats(1e-12, 1e-3))
def test_a_record_guarantee_doubles_for_a_vote_and_rounds_up(epsilon, delta):
    vote = Guarantee(Unit.RECORD, as_typed(epsilon), as_typed(delta)).as_unit(Unit.VOTE)
    exact = (1 + as_typed(epsilon).exp()) * as_typed(delta)
    assert vote.epsilon == 2 * as_typed(epsilon)
    assert exact <= vote.delta <= exact * Decimal("1.000001")


def test_only_the_written_conversions_exist():
    allowed = {(a.value, b.value) for a in Unit for b in Unit if a != b and Guarantee(a, Decimal(1)).as_unit(b)}
    assert allowed == {
        ("annotator-votes", "vote"),
        ("record", "vote"),
        ("annotator-records", "vote"),
        ("annotator-records", "annotator-votes"),
    }


def test_coins_depend_on_key_purpose_and_position_alone():
    coins = Coins(b"key").toss("flip", 200_000, 0.5)
    assert (coins[:70_000] == Coins(b"key").toss("flip", 70_000, 0.5)).all()
    others = [Coins(b"other").toss("flip", 200_000, 0.5), Coins(b"key").toss("tie", 200_000, 0.5)]
    for other in [*others, np.roll(coins, 1), np.roll(coins, 1 << 16)]:
        assert np.mean(coins == other) == pytest.approx(0.5, abs=0.005)
    assert Coins().key != Coins().key
    assert "key" not in repr(Coins(b"key"))


def test_intervals_equal_scipys():
    margins = np.random.default_rng(0).normal(0.3, 1, 80)
    found = agreement(margins)
    wilson = stats.binomtest(int((margins > 0).sum()), 80).proportion_ci(method="wilson")
    assert found["reward_accuracy_interval"] == pytest.approx(list(wilson))
    assert found["reward_margin_interval"] == pytest.approx(list(stats.ttest_1samp(margins, 0).confidence_interval()))
    assert agreement(np.zeros(4))["reward_accuracy"] == 0.5


def test_estimates_from_flipped_votes_recover_the_true_figures():
    rng, flip = np.random.default_rng(0), 1 / (1 + math.e)
    margins = rng.normal(0.5, 1, 400_000)
    found = agreement(np.where(rng.random(len(margins)) < flip, -margins, margins), flip)
    assert found["reward_accuracy"] == pytest.approx(stats.norm.cdf(0.5), abs=0.006)
    assert found["reward_margin"] == pytest.approx(0.5, abs=0.015)
