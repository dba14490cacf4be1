import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from privray.mechanisms.dp_sgd.plan import DpSgdPlan, PoissonBatches
from privray.methods import DP_SGD
from privray.privacy.accounting import MIN_NOISE_MULTIPLIER, Gaussian, epsilon_of
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts, Training
from privray.privacy.receipt import Claim, Paid, Receipt
from tests import oracles


@pytest.mark.parametrize(
    ("epsilon", "records", "batch_size", "steps"),
    [
        (1, 1000, 100, 30),
        (0.1, 10**5, 4096, 74),
        pytest.param(8, 160_000, 64, 2500, marks=pytest.mark.slow),
        (2, 50, 50, 3),
    ],
)
def test_the_noise_meets_the_target_by_both_accountants_with_none_to_spare(epsilon, records, batch_size, steps):
    plan = DpSgdPlan.calibrated(epsilon, None, records=records, batch_size=batch_size, steps=steps)
    events = [(plan.noise_multiplier, batch_size / records, steps)]
    assert plan.delta == min(1e-5, 1 / (10 * records))
    assert 0.995 * epsilon < oracles.pld_epsilon(events, plan.delta) <= epsilon
    assert 0.995 * epsilon < oracles.prv_epsilon(events, plan.delta) <= epsilon + 2 * oracles.PRV_ERROR


@settings(max_examples=8)
@given(st.floats(0.01, 20), st.floats(1e-9, 1e-3), st.integers(1, 30))
def test_full_batches_meet_the_closed_form(epsilon, delta, steps):
    plan = DpSgdPlan.calibrated(epsilon, delta, records=7, batch_size=7, steps=steps)
    assert oracles.gaussian_delta(plan.noise_multiplier / steps**0.5, epsilon) <= delta
    if plan.noise_multiplier > MIN_NOISE_MULTIPLIER:
        assert oracles.gaussian_delta(0.99 * plan.noise_multiplier / steps**0.5, epsilon) > delta


def test_the_worked_example():
    assert epsilon_of([Gaussian(1, 0.01, 1000)], 1e-5, near=2) == pytest.approx(1.83, abs=0.005)


def test_each_row_joins_each_batch_by_a_coin_of_its_own():
    batch, taken = PoissonBatches(np.arange(50), 0.04, Coins(b"k")), np.zeros((6000, 50), bool)
    for step in range(len(taken)):
        taken[step, batch(step)] = True
    sizes = taken.sum(axis=1)
    assert np.abs(taken.mean(axis=0) - 0.04).max() < 0.01
    # Shuffled batches of a fixed size would have the same mean, but no variance and no empty batch.
    assert sizes.var() == pytest.approx(50 * 0.04 * 0.96, rel=0.08)
    assert (sizes == 0).mean() == pytest.approx(0.96**50, abs=0.015)
    assert (taken[1:] & taken[:-1]).mean() == pytest.approx(0.04**2, rel=0.15)


def test_an_annotator_gives_at_most_one_row_however_many_they_have():
    owners = np.random.default_rng(0).permutation(np.repeat([7, 2**63, 3], [1, 4, 40]).astype(np.uint64))
    batch = PoissonBatches(owners, 0.5, Coins(b"k"))
    batches = [batch(step) for step in range(4000)]
    assert all(len(set(owners[rows])) == len(rows) for rows in batches)
    counts = np.bincount(np.concatenate(batches), minlength=len(owners))
    for owner in np.unique(owners):
        assert counts[owners == owner].sum() == pytest.approx(2000, abs=110)
    assert stats.chisquare(counts[owners == 3]).pvalue > 1e-3


def test_only_a_bf16_receipt_that_was_charged_without_the_notes_is_at_fault():
    plan = DpSgdPlan(1, 1e-5, 1.7, 0.1, 9, 0.1, 1000, False)

    def receipt(precision, **notes):
        training = precision and Training(sft=False, lora=False, beta=0.1, max_length=8, precision=precision)
        facts = Facts(**plan.parameters(), training=training, **notes)
        return Receipt.making(Claim("dp-sgd", plan.guarantee, facts, "", []), Paid("team", "1", plan.guarantee))

    [problem] = DP_SGD.rules.flaws(receipt("bf16"))
    assert "true ε may be larger" in problem
    for sound in (receipt("bf16", pairs_per_pass=1), receipt("fp32"), receipt(None)):
        assert DP_SGD.rules.flaws(sound) == []
    assert receipt("bf16", pairs_per_pass=1).plan(DpSgdPlan) == plan
