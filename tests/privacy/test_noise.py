import numpy as np
import pytest
import torch
from scipy import stats

from privray.privacy import noise
from privray.privacy.coins import Coins
from privray.privacy.noise import Noise


def draws(count, purpose="a", key=b"k", std=1.0):
    tensor = torch.zeros(count, dtype=torch.float64)
    Noise(Coins(key), purpose).add_gaussian(tensor, std)
    return tensor.numpy()


def test_draws_are_independent_gaussians_of_the_given_scale():
    found = draws(1_000_000, std=3)
    assert stats.kstest(found, stats.norm(scale=3).cdf).pvalue > 1e-3
    assert found.std() == pytest.approx(3, rel=3e-3)
    assert len(np.unique(found)) == len(found)
    for lag in (1, 2, noise._BLOCK["cpu"]):
        assert abs(np.corrcoef(found[:-lag], found[lag:])[0, 1]) < 5e-3


def test_tails_that_are_drawn_again_keep_the_distribution(monkeypatch):
    monkeypatch.setattr(noise, "TAILS", 0.3)
    assert stats.kstest(draws(300_000), "norm").pvalue > 1e-3


def test_each_draw_is_its_words_quantile_to_float64s_precision():
    words = Noise(Coins(b"k"), "a")._words(5000).view(np.int64)
    assert draws(5000, std=3) == pytest.approx(3 * stats.norm.ppf(0.5 + words / 2**64), abs=1e-10)


@pytest.mark.parametrize("word", [2**63 - 1, -(2**63)])
def test_the_most_extreme_word_gives_a_finite_draw_in_its_own_tail(word, monkeypatch):
    stream, tensor = Noise(Coins(b"k"), "a"), torch.zeros(1, dtype=torch.float64)
    replies = iter([np.array([word], np.int64).view(np.uint64), np.zeros(1, np.uint64)])
    monkeypatch.setattr(stream, "_words", lambda _: next(replies))
    stream.add_gaussian(tensor, 1)
    assert float(tensor) == pytest.approx(np.sign(word) * stats.norm.isf(2.0**-74))


def test_a_float32_sum_is_rounded_once_so_its_last_bits_do_not_tell_what_it_started_from():
    start = torch.linspace(-1, 1, 100_001)
    noisy = start.clone()
    Noise(Coins(b"k"), "a").add_gaussian(noisy, 1)
    assert torch.equal(noisy, (start.double() + torch.from_numpy(draws(len(start)))).float())


def test_a_worker_whose_shard_is_empty_draws_nothing():
    assert draws(0).shape == (0,)


def test_the_key_and_the_purpose_each_give_another_stream():
    base = draws(20_000)
    assert (draws(20_000) == base).all()
    for other in (draws(20_000, purpose="b"), draws(20_000, key=b"l")):
        assert abs(np.corrcoef(base, other)[0, 1]) < 0.03


def test_torchs_seed_has_no_say():
    seen = []
    for _ in range(2):
        torch.manual_seed(0)
        seen.append(Noise(Coins(), "a").noised(np.zeros(8), 1))
    assert (seen[0] != seen[1]).all()


def test_uniform_draws_are_uniform_and_never_zero():
    found = Noise(Coins(b"k"), "a").uniform(200_000)
    assert 0 < found.min() <= found.max() <= 1
    assert stats.kstest(found, "uniform").pvalue > 1e-3


def test_noise_that_is_drawn_ahead_is_gaussian_and_no_block_repeats(monkeypatch):
    monkeypatch.setattr("privray.privacy.noise._MOST_AHEAD", 3 << 15)
    noise, tensors = Noise(Coins(b"k"), "a"), [torch.zeros(2 << 15, dtype=torch.float64) for _ in range(2)]
    noise.draw_ahead(tensors, threads=2)
    for tensor in tensors:
        noise.add_gaussian(tensor, 2.0)
    blocks = torch.cat(tensors).view(4, -1).numpy()
    assert stats.kstest(blocks.ravel() / 2, "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(blocks) - np.eye(4)).max() < 0.03
