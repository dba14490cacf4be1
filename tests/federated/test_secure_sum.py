import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from privray import PrivRayError
from privray.federated.secure_sum import STEP, Masker, dequantize, join, quantize, split, unmask


def through_masking(updates, threshold, dealing=None):
    maskers = {name: Masker(name, threshold) for name in updates}
    keys = {name: masker.public_keys() for name, masker in maskers.items()}
    dealt = {name: maskers[name].deal(keys) for name in dealing or updates}
    masked = {
        name: maskers[name].mask(quantize(updates[name], 1 / len(updates)), {peer: dealt[peer][name] for peer in dealt})
        for name in dealt
    }
    return maskers, keys, masked


@settings(max_examples=25)
@given(st.permutations("abcdefg"), st.lists(st.integers(4, 7), min_size=3, max_size=3), st.integers(0, 99))
def test_the_secure_sum_is_the_plain_sum_whoever_drops_out_and_when(names, counts, seed):
    revealing, surviving, dealing = (list(names[:count]) for count in sorted(counts))
    updates = dict(zip(names, np.random.default_rng(seed).uniform(-64, 64, (7, 50)), strict=True))
    maskers, keys, masked = through_masking(updates, 4, dealing)
    total = np.sum([masked[name] for name in surviving], axis=0, dtype=np.uint32)
    found = dequantize(unmask(total, keys, surviving, {name: maskers[name].reveal(surviving) for name in revealing}))
    np.testing.assert_allclose(
        found, sum(updates[name] for name in surviving) / 7, rtol=0, atol=len(surviving) * STEP / 2
    )


def looks_uniform(vector):
    return stats.chisquare(np.bincount(vector.view(np.uint8), minlength=256)).pvalue > 1e-7


def test_one_update_looks_uniform_even_after_the_sum_is_unmasked():
    zeros = np.zeros(20_000)
    maskers, keys, masked = through_masking(dict.fromkeys("abc", zeros), 2)
    assert (
        looks_uniform(masked["a"])
        and looks_uniform(masked["a"] - masked["b"])
        and not looks_uniform(quantize(zeros, 1))
    )
    # The coordinator has a's own seed by then, which leaves the masks that a shares with its peers.
    revealed = {name: {"a": maskers[name].reveal(list("abc"))["a"]} for name in "abc"}
    assert looks_uniform(unmask(masked["a"], keys, ["a"], revealed))
    # An update that comes late has lost those, and keeps its own.
    maskers, keys, masked = through_masking(dict.fromkeys("abc", zeros), 2)
    revealed = {name: maskers[name].reveal(["b", "c"]) for name in "bc"}
    pairs_only = {name: {"a": shares["a"]} for name, shares in revealed.items()}
    assert looks_uniform(unmask(-masked["a"], keys, ["b", "c"], pairs_only))


def test_below_the_threshold_nothing_is_revealed():
    maskers, keys, masked = through_masking(dict.fromkeys("abcde", np.zeros(4)), 3)
    with pytest.raises(PrivRayError, match="without 3 silos"):
        maskers["a"].reveal(["a", "b", "b"])
    revealed = {name: maskers[name].reveal(list("abc")) for name in "ab"}
    with pytest.raises(PrivRayError, match="do not fit"):
        unmask(masked["a"], keys, list("abc"), revealed)
    with pytest.raises(PrivRayError, match="changed its account"):
        maskers["a"].reveal(list("abd"))
    # Two of three shares, and the line through them, are noise whatever the secret.
    shares = [split(bytes(32), [1, 2, 3], 3) for _ in range(300)]
    lines = [(2 * int.from_bytes(one) - int.from_bytes(two)) % (2**521 - 1) for one, two, _ in shares]
    assert stats.kstest([line / 2**521 for line in lines], "uniform").pvalue > 1e-7
    assert join(dict(enumerate(shares[0], start=1))) == bytes(32)
