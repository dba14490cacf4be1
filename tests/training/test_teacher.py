"""The teacher, on votes from a known linear reward."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import Ridge

from privray.reward import fit, teacher
from privray.reward.teacher import FOLDS, teach


def world(seed, count=2000, flip=0.27, signal=2.0, width=12):
    """Features, true and released votes for the second response, each row's flip probability and its fold."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, width)) * rng.uniform(0.1, 10, width)
    true = rng.random(count) > expit(signal * (features / features.std(0))[:, :4].sum(1))
    return features, true, true ^ (rng.random(count) < flip), np.full(count, flip), np.arange(count) % FOLDS


@pytest.mark.parametrize("seed", range(3))
def test_its_labels_are_nearer_the_true_votes_than_the_released_ones_and_calibrated(seed):
    features, true, released, flips, folds = world(seed)
    labels = teach(features, released, flips, folds).labels
    assert np.mean((labels < 0.5) == true) > np.mean(released == true) + 0.08
    for group in (labels < 0.2, labels > 0.8):
        assert labels[group].mean() == pytest.approx(1 - true[group].mean(), abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_with_no_signal_a_label_is_what_its_own_vote_says(seed):
    features, _, released, flips, folds = world(seed, signal=0)
    labels = teach(features, released, flips, folds).labels
    assert np.abs(labels - np.where(released, 0.27, 0.73)).mean() < 0.04


def test_a_fold_is_scored_by_a_ridge_regression_on_the_others(monkeypatch):
    monkeypatch.setattr(fit, "_FACTORS", np.ones(1))
    monkeypatch.setattr(teacher, "ROWS_AT_ONCE", 300)
    features, _, released, flips, folds = world(0)
    standard, expected = features / np.sqrt(np.mean(features**2, axis=0)), np.empty(len(folds))
    # Each feature is scaled by its prior's deviation, and by the share of a vote that the flips keep.
    standard *= np.sqrt([0.03 / 10] * 10 + [0.015] * 2) * (1 - 2 * 0.27)
    for own in (folds == fold for fold in range(FOLDS)):
        expected[own] = Ridge(1, fit_intercept=False).fit(standard[~own], 1 - 2 * released[~own]).predict(standard[own])
    scales = teach(features, released, flips, folds).log_odds / expected
    assert scales.min() > 0 and scales.max() == pytest.approx(scales.min(), rel=1e-6)


def test_a_sharper_vote_counts_for_more_in_its_own_label():
    features, _, released, _, folds = world(0, signal=0)
    flips = np.where(np.arange(len(folds)) % 2, 0.05, 0.4)
    sureness = np.abs(teach(features, released, flips, folds).labels - 0.5)
    assert sureness[1::2].min() > sureness[::2].max()


def test_it_never_holds_all_the_features():
    def peak(count):
        features, _, *rest = world(0, count, width=256)
        tracemalloc.start()
        teach(features, *rest)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    # A row's features take 2,048 bytes here.
    assert (peak(20_000) - peak(5000)) / 15_000 < 150


def test_an_encoders_features_teach_what_the_base_models_cannot(tmp_path):
    useful, true, released, flips, folds = world(0)
    useless = np.random.default_rng(1).normal(size=(len(true), 20))
    (useful / useful.std(0)).astype("<f4").tofile(tmp_path / "described")
    described = teacher.Described(tmp_path / "described", [fit.Block(12, 0.03)])
    alone, helped = (teach(useless, released, flips, folds, own).labels < 0.5 for own in (None, described))
    assert np.mean(helped == true) > np.mean(alone == true) + 0.08
