"""DPPrefSyn's mechanism on made-up embeddings: sensitivity, noise, accounting, and what it recovers."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats

from privray.mechanisms.dpprefsyn import bounded_sums, recipes
from privray.mechanisms.dpprefsyn import contributors as contributors
from privray.mechanisms.dpprefsyn.bounded_sums import Traits
from privray.mechanisms.dpprefsyn.contributors import Contributors, ShardedContributors
from privray.mechanisms.dpprefsyn.plan import NoisySums, SynthesisPlan
from privray.privacy.coins import Coins
from privray.reward.linear import row_type, unit
from tests import oracles
from tests.helpers import slow

WIDTH = 24
KINDS = [("default", False), ("default", True), ("paper", False), ("paper", True)]


@cache
def plan_for(recipe, by_annotator, records, epsilon=2.0, clusters=5):
    return SynthesisPlan.calibrated(
        epsilon, None, recipe=recipe, clusters=clusters, records=records, by_annotator=by_annotator
    )


def sharded(folder, differences, prompts, owners):
    rows = np.empty(len(differences), row_type(WIDTH, WIDTH))
    # As stored: first response less second, with the votes apart.
    second_won = np.arange(len(rows)) % 3 == 0
    rows["difference"], rows["prompt"] = np.where(second_won[:, None], -differences, differences), prompts
    folder.mkdir(exist_ok=True)
    parts = [folder / f"part-{number}.npy" for number in range(3)]
    for part, piece in zip(parts, np.array_split(rows, 3), strict=True):
        np.save(part, piece)
    return ShardedContributors(parts, owners, second_won, folder)


def votes(rng, tastes):
    """A pair for each row of `tastes`, voted on by it. The first axes vary most, as in real embeddings."""
    differences = rng.normal(size=tastes.shape) / np.sqrt(1 + np.arange(WIDTH) / 2)
    return differences * np.sign((differences * tastes).sum(axis=1, keepdims=True))


def fitted(plan, shards, key=b"k"):
    return recipes.fit(plan, NoisySums(shards, plan, Coins(key)))


@pytest.fixture(
    scope="module", params=[*((*kind, 5) for kind in KINDS), ("default", False, 1), ("default", True, 1)], ids=str
)
def real_steps(request, tmp_path_factory):
    """A plan, and every sum that its recipe asked for in a real fit."""
    rng, (recipe, by_annotator, clusters) = np.random.default_rng(0), request.param
    owners = rng.integers(0, 60, 300) if by_annotator else np.arange(300)
    rows = votes(rng, np.ones((300, WIDTH)))
    shards = sharded(tmp_path_factory.mktemp("fit"), rows, rng.normal(size=rows.shape), owners)
    plan, asked = plan_for(recipe, by_annotator, shards.count, clusters=clusters), []
    noisy = NoisySums(shards, plan, Coins(b"k"))

    def watched(name, statistic):
        asked.append((name, statistic))
        return noisy(name, statistic)

    recipes.fit(plan, watched)
    return plan, asked


def test_a_fit_takes_exactly_the_sums_that_the_plan_pays_for(real_steps):
    plan, asked = real_steps
    assert Counter(name for name, _ in asked) == {name: event.steps for name, event in plan.sums.items()}


@given(seed=st.integers(0, 99), count=st.integers(1, 40), size=st.sampled_from([1e-9, 1, 1e30, np.nan, np.inf]))
def test_one_contributor_moves_each_sum_by_at_most_one(real_steps, seed, count, size):
    rng, others = np.random.default_rng(seed), [3, 1, 2, 5]
    rows = rng.normal(size=(2, sum(others) + count, WIDTH))
    # Rows that all point one way do the most harm.
    rows[:, :count] = size * (rows[:, :1] if seed % 2 else rows[:, :count])
    everyone = Contributors(*rows, np.array([count, *others]))
    without = everyone.only(np.arange(5) > 0)
    for name, statistic in dict(real_steps[1]).items():
        assert np.linalg.norm(statistic(everyone) - statistic(without)) <= 1, name


def test_the_bound_of_one_is_reached_so_no_noise_is_wasted(real_steps):
    rows = np.repeat(np.random.default_rng(0).normal(size=(2, 1, WIDTH)), 400, axis=1)
    for name, statistic in dict(real_steps[1]).items():
        # A reward's gradient is large for one of the two votes.
        moves = [np.linalg.norm(statistic(Contributors(sign * rows[0], rows[1], np.array([400])))) for sign in (1, -1)]
        assert max(moves) == pytest.approx(1), name


def test_each_sum_gets_its_own_fresh_noise_of_the_planned_size(real_steps, tmp_path):
    plan, shards = real_steps[0], sharded(tmp_path, *np.ones((2, 9, WIDTH)), np.arange(9))
    noisy, draws = NoisySums(shards, plan, Coins(b"k")), []
    for name, event in plan.sums.items():
        for _ in range(min(event.steps, 2)):
            draws.append((noisy(name, lambda _: np.full(40_000, 7.0)) - 7) / event.noise_multiplier)
            assert draws[-1].std() == pytest.approx(1, abs=0.015)
            assert stats.kstest(draws[-1], "norm").pvalue > 1e-4
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03
    with pytest.raises(ValueError, match="pays for only 1 pca"):
        noisy("pca", bounded_sums.difference_moment)


def test_the_papers_steps_sample_whole_contributors_at_the_planned_rate(tmp_path):
    owners, plan = np.repeat(np.arange(400), 3), plan_for("paper", True, 400)
    shards = sharded(tmp_path, np.ones((1200, WIDTH)), owners[:, None] * np.ones(WIDTH), owners)
    noisy, (_, rate, steps), batches = NoisySums(shards, plan, Coins(b"k")), plan.sums["rewards"], []
    for _ in range(steps):
        noisy("rewards", lambda taken: batches.append(Counter(taken.prompts[:, 0])) or np.zeros(1))
    assert {count for batch in batches for count in batch.values()} == {3}
    sizes = np.array(list(map(len, batches)))
    assert stats.binomtest(sizes.sum(), 400 * steps, rate).pvalue > 1e-3
    assert sizes.var() == pytest.approx(400 * rate * (1 - rate), rel=0.5)


@pytest.mark.parametrize(("recipe", "epsilon"), [("default", 0.5), slow("default", 8), ("paper", 1), slow("paper", 4)])
def test_the_whole_plan_meets_its_epsilon_by_other_accountants(recipe, epsilon):
    plan = plan_for(recipe, False, 5000, epsilon)
    assert plan.delta == 1e-5
    assert 0.98 * epsilon < oracles.prv_epsilon(plan.events, plan.delta) < epsilon + 2 * oracles.PRV_ERROR
    if recipe == "default":
        # Gaussians without sampling compose into one, whose δ has a closed form.
        together = sum(steps / multiplier**2 for multiplier, _, steps in plan.events) ** -0.5
        assert 0.9 * plan.delta < oracles.gaussian_delta(together, epsilon) <= plan.delta


def test_clipped_reward_gradients_are_opacuss():
    rng = np.random.default_rng(0)
    rows, reward = unit(rng.normal(size=(50, WIDTH))), 3 * rng.normal(size=(1, WIDTH))
    layer = torch.nn.Linear(WIDTH, 1, bias=False).double()
    layer.weight.data = torch.tensor(reward)
    settings = {"noise_multiplier": 0, "max_grad_norm": 0.4, "expected_batch_size": 50, "loss_reduction": "sum"}
    optimizer = DPOptimizer(torch.optim.SGD(layer.parameters(), lr=0), **settings)
    margins = GradSampleModule(layer, loss_reduction="sum")(torch.tensor(rows, requires_grad=True))
    (-torch.nn.functional.logsigmoid(margins)).sum().backward()
    optimizer.step()
    traits, everyone = Traits("all-votes", np.eye(WIDTH)), Contributors(rows, rows, np.ones(50, int))
    ours = bounded_sums.reward_gradients(traits, rows[:1], reward, 0.4, everyone, rescale=False)
    np.testing.assert_allclose(0.4 * ours, layer.weight.grad, atol=1e-4)


@pytest.mark.parametrize(("recipe", "by_annotator"), KINDS)
def test_many_shards_give_what_one_does(recipe, by_annotator, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    owners = rng.integers(0, 60, 300) if by_annotator else np.arange(300)
    data = votes(rng, np.ones((300, WIDTH))), rng.normal(size=(300, WIDTH)), owners
    one = sharded(tmp_path / "one", *data)
    monkeypatch.setattr(contributors, "SHARD_ROWS", 80)
    many, plan = sharded(tmp_path / "many", *data), plan_for(recipe, by_annotator, one.count)
    assert len(list((tmp_path / "many").glob("shard-*"))) == 4
    np.testing.assert_allclose(fitted(plan, many).vectors, fitted(plan, one).vectors, atol=1e-4)


@pytest.mark.slow
@pytest.mark.ray
def test_sums_on_ray_are_the_sums_here(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    data = *rng.normal(size=(2, 300, WIDTH)), rng.integers(0, 60, 300)
    one = sharded(tmp_path / "one", *data)
    monkeypatch.setattr(contributors, "SHARD_ROWS", 40)
    many, taken = sharded(tmp_path / "many", *data), rng.random(one.count) < 0.3
    statistic = partial(bounded_sums.difference_sum, np.eye(WIDTH))
    assert many._on_ray
    np.testing.assert_allclose(many.total(statistic, taken), one.total(statistic, taken))


def test_groups_of_annotators_with_opposite_tastes_are_recovered(tmp_path):
    rng, taste = np.random.default_rng(0), np.eye(WIDTH)[1]
    owners = np.repeat(np.arange(1500), 10)
    rows = votes(rng, np.where(owners < 900, 1, -1)[:, None] * taste)
    rewards = fitted(plan_for("default", True, 1500), sharded(tmp_path, rows, rows * 0, owners))
    siding = (votes(rng, np.tile(taste, (2000, 1))) @ rewards.vectors.T > 0).mean(axis=0)
    assert rewards.weights[siding > 0.75].sum() == pytest.approx(0.6, abs=0.12)
    assert rewards.weights[siding < 0.25].sum() == pytest.approx(0.4, abs=0.12)


def test_topics_with_opposite_tastes_are_recovered_from_single_records(tmp_path):
    rng, axes = np.random.default_rng(0), np.eye(WIDTH)
    topics = np.arange(8000) % 2
    rows, prompts = (
        votes(rng, axes[1] * (1 - 2 * topics[:, None])),
        axes[5 + topics] + rng.normal(0, 0.1, (8000, WIDTH)),
    )
    rewards = fitted(plan_for("default", False, 6000), sharded(tmp_path, rows[:6000], prompts[:6000], np.arange(6000)))
    assert ((rows * rewards.vectors[rewards.nearest(prompts)]).sum(axis=1)[6000:] > 0).mean() > 0.85


def test_one_reward_follows_a_taste_that_turns_with_prompts_which_are_much_alike(tmp_path):
    rng, axes = np.random.default_rng(0), np.eye(WIDTH)
    topics = np.arange(4000) % 2
    rows = votes(rng, axes[1] * (1 - 2 * topics[:, None]))
    prompts = unit(3 * axes[0] + axes[5 + topics] + rng.normal(0, 0.1, (4000, WIDTH)))
    shards = sharded(tmp_path, rows[:2000], prompts[:2000], np.arange(2000))
    rewards = fitted(plan_for("default", False, 2000, clusters=1), shards)
    assert (rewards.score(rows, prompts, np.zeros(1, int))[2000:] > 0).mean() > 0.85 and rewards.signal > 5


@pytest.mark.slow
def test_one_shared_taste_survives_the_default_and_not_the_papers_clusters(tmp_path):
    rng = np.random.default_rng(0)
    rows = votes(rng, np.eye(WIDTH)[8] + rng.normal(0, 0.02, (9000, WIDTH)))
    shards = sharded(tmp_path, rows[:6000], rng.normal(size=(6000, WIDTH)), np.arange(6000))
    default, paper = (fitted(plan_for(recipe, False, 6000), shards) for recipe in ("default", "paper"))
    ours, theirs = ((rows[6000:] @ found.vectors.T > 0).mean(axis=0) @ found.weights for found in (default, paper))
    assert ours > 0.88 and 0.5 < theirs < ours - 0.1


@pytest.mark.parametrize(("recipe", "by_annotator"), KINDS)
def test_more_clusters_than_records_still_gives_rewards(recipe, by_annotator, tmp_path):
    shards = sharded(tmp_path, *np.zeros((2, 3, WIDTH)), np.arange(3))
    rewards = fitted(replace(plan_for(recipe, by_annotator, 3), clusters=64), shards)
    assert np.isfinite(rewards.vectors).all() and rewards.vectors.shape == (64, WIDTH)
    assert rewards.weights.sum() == pytest.approx(1) and rewards.weights.min() >= 0


def test_the_rewards_depend_on_the_data_through_the_noisy_sums_alone(real_steps, tmp_path):
    """Given the first data set's noisy answers, a fit that holds no data at all gives the same rewards."""
    plan, rng, answers = real_steps[0], np.random.default_rng(1), []
    noisy = NoisySums(sharded(tmp_path, *rng.normal(size=(2, 90, WIDTH)), np.arange(90)), plan, Coins(b"k"))
    first = recipes.fit(plan, lambda *asked: answers.append(noisy(*asked)) or answers[-1].copy())
    again = recipes.fit(plan, lambda *_: answers.pop(0))
    np.testing.assert_array_equal(first.vectors, again.vectors)
    np.testing.assert_array_equal(first.weights, again.weights)


@pytest.mark.parametrize("clusters", [1, 5])
def test_the_signal_tells_a_shared_taste_from_fair_coins(clusters, tmp_path):
    def signal(seed, tastes):
        rng = np.random.default_rng(seed)
        rows = votes(rng, tastes(rng))
        shards = sharded(tmp_path / str(seed), rows, rng.normal(size=rows.shape), np.arange(600))
        return fitted(plan_for("default", False, 600, clusters=clusters), shards, bytes([seed])).signal

    assert signal(0, lambda _: np.ones((600, WIDTH))) > 5
    assert sum(signal(seed, lambda rng: rng.normal(size=(600, WIDTH))) > 1.645 for seed in range(1, 21)) <= 2
