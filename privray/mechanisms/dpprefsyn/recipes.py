"""From noisy sums to a reward for each cluster. Nothing here sees private data, or the true size of a cluster."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

from privray.mechanisms.dpprefsyn import bounded_sums
from privray.mechanisms.dpprefsyn.bounded_sums import Traits
from privray.mechanisms.dpprefsyn.contributors import Vectors
from privray.mechanisms.dpprefsyn.plan import NoisySums, SynthesisPlan
from privray.reward.fit import Block, SumModel, signal
from privray.reward.linear import ByPrompt, Features, Rewards, unit

PAPER_FEATURES = Features(reads_prompt=True, length_weight=0.0)
_PAPER_DIMENSIONS = 20
_CORRECTED_DIMENSIONS = 32
_TOPICS, _FACTORS = 4, 12
_RIDGE, _NOISE_RIDGE = 3.0, 2.0
# A noisy size within this many deviations of zero may be an empty cluster's.
_EMPTY = 3


def fit(plan: SynthesisPlan, noisy: NoisySums, features: Features = PAPER_FEATURES) -> Rewards:
    """`features` are only noted in the result."""
    return (_paper if plan.recipe == "paper" else _default)(plan, noisy, features)


def _paper(plan: SynthesisPlan, noisy: NoisySums, features: Features) -> Rewards:
    """Clusters the differences themselves. They carry the vote in their sign, so clusters split by it."""
    basis = _components(noisy("pca", bounded_sums.difference_moment))[1][:, :_PAPER_DIMENSIONS]
    traits = Traits("all-votes", basis)
    centroids, sizes = _clusters(plan, noisy, traits, basis.shape[1])
    _, rate, steps = plan.sums["rewards"]
    # The authors' rate is 0.1 on the mean of 4 gradients. Past 8 on the mean, steps could overshoot.
    step_sizes = np.minimum(0.1 / 4, 8 / (rate * sizes.clip(1)))[:, None]
    rewards = np.zeros((plan.clusters, len(basis)))
    for _ in range(steps):
        statistic = partial(bounded_sums.reward_gradients, traits, centroids, rewards, 1, rescale=True)
        rewards = rewards - step_sizes * noisy("rewards", statistic) @ basis.T
    return Rewards(rewards, _weights(sizes), features)


def _default(plan: SynthesisPlan, noisy: NoisySums, features: Features) -> Rewards:
    """Fit one reward that everybody shares, and correct it by the prompt, or else for each cluster."""
    variances, axes = _components(noisy("pca", bounded_sums.difference_moment))
    width, total = len(axes), max(variances.sum(), 1)
    # Noise alone gives eigenvalues of up to σ·√(2·width).
    ridge = _RIDGE * total / width + _NOISE_RIDGE * plan.sums["pca"].noise_multiplier * np.sqrt(width / 2)
    whitening = axes / np.sqrt(variances.clip(0) + ridge)
    # Newton's first step on the Bradley–Terry loss. The sum's terms were cut to unit length, which this undoes.
    length = np.sqrt(max((variances / (variances.clip(0) + ridge)).sum(), 1) / total)
    votes = noisy("shared_reward", partial(bounded_sums.difference_sum, whitening))
    shared = 2 * length * whitening @ votes
    # Fair coins would spread the terms' unit lengths over the axes about so. The floor errs towards finding nothing.
    shares = variances.clip(0) / (variances.clip(0) + ridge)
    spread = plan.records * (shares / max(shares.sum(), 1e-30)).clip(1 / width)
    z = signal(votes / np.sqrt(spread + plan.sums["shared_reward"].noise_multiplier ** 2))

    if "by_prompt" in plan.sums:
        by_prompt, by_prompt_z = _by_prompt(plan, noisy, variances.clip(0) / total, axes)
        # The better of two tests passes by chance twice as often.
        z = max(0.0, -float(ndtri(min(0.5, 2 * ndtr(-max(z, by_prompt_z))))))
        return Rewards(shared[None], np.ones(1), features, None, z, by_prompt)

    # Scaled so that a typical difference has unit length along it.
    leading = variances[:_CORRECTED_DIMENSIONS].clip(0)
    basis = whitening[:, : len(leading)] * np.sqrt(total / max((leading / (leading + ridge)).sum(), 1))
    traits = Traits("prompt" if plan.clusters_prompts else "odd-votes", basis)
    projection = _components(noisy("trait_pca", partial(bounded_sums.trait_moment, traits)))[1][:, : plan.clusters]
    traits = replace(traits, projection=projection)
    centroids, sizes = _clusters(plan, noisy, traits, projection.shape[1])
    rewards = shared + _corrections(plan, noisy, traits, centroids, sizes, shared) @ basis.T
    topics = centroids @ projection.T if plan.clusters_prompts else None
    return Rewards(rewards, _weights(sizes), features, topics, z)


def _by_prompt(plan: SynthesisPlan, noisy: NoisySums, sizes: Vectors, axes: Vectors) -> tuple[ByPrompt, float]:
    """Fit the products of the prompts' principal directions with the differences', which `sizes` and `axes` give."""
    mean = noisy("prompt_mean", bounded_sums.prompt_sum) / plan.records
    usual = unit(mean[None])[0]
    topic_sizes, topics = _components(noisy("prompt_pca", partial(bounded_sums.prompt_moment, usual)))
    topic_sizes, topics = topic_sizes[:_TOPICS].clip(1) / plan.records, topics[:, :_TOPICS]
    topics, sizes, axes = topics - np.outer(usual, usual @ topics), sizes[:_FACTORS].clip(1e-6), axes[:, :_FACTORS]
    total = noisy("by_prompt", partial(bounded_sums.product_sum, topics, axes))

    products = np.outer(topic_sizes, sizes).ravel()
    moment = np.diag(products / products.sum())
    spread = np.sqrt(plan.records * moment + plan.sums["by_prompt"].noise_multiplier ** 2 * np.eye(len(total)))
    model = SumModel(moment, plan.records, spread)
    # The sum's terms were cut to unit length, which this undoes.
    length = np.sqrt(products.sum() * max(1 - mean @ mean, 0.02))
    weights = 2 * model.weights(total, [Block(len(total), 0.004)]) / length
    return ByPrompt(topics, weights.reshape(topics.shape[1], -1) @ axes.T), model.signal(total)


def _corrections(
    plan: SynthesisPlan, noisy: NoisySums, traits: Traits, centroids: Vectors, sizes: Vectors, shared: Vectors
) -> Vectors:
    multiplier, _, steps = plan.sums["rewards"]
    width, clip_norm = traits.basis.shape[1], 0.5
    # Newton's step, for a loss whose curvature is a quarter, spread evenly over the dimensions.
    newton = (4 * width * clip_norm / sizes.clip(1))[:, None]
    corrections = np.zeros((plan.clusters, width))
    for step in range(1, steps + 1):
        rewards = shared + corrections @ traits.basis.T
        statistic = partial(bounded_sums.reward_gradients, traits, centroids, rewards, clip_norm, rescale=False)
        # Steps that shrink as 1/t average the noise of them all.
        corrections = corrections - newton / step * noisy("rewards", statistic)
    # James–Stein: take off the squared length that chance and noise would give a cluster with no taste of its own.
    # Where the loss is flat, no step undoes an earlier one's noise, so this counts all of it.
    noise = width * multiplier**2 * sum(step**-2 for step in range(1, steps + 1))
    by_chance = newton**2 * (2 * sizes[:, None] + noise)
    found = np.square(corrections).sum(axis=1, keepdims=True).clip(1e-30)
    return corrections * (1 - by_chance / found).clip(0) * (sizes[:, None] > 0)


def _components(moment: Vectors) -> tuple[Vectors, Vectors]:
    """DP-PCA (Dwork et al. 2014), largest first. The data is not centred: its mean is the shared preference."""
    variances, axes = np.linalg.eigh((moment + moment.T) / 2)
    return variances[::-1], axes[:, ::-1]


def _clusters(plan: SynthesisPlan, noisy: NoisySums, traits: Traits, width: int) -> tuple[Vectors, Vectors]:
    """DP-KMeans on the sphere, and the noisy histogram, in which a cluster that may be empty has size zero.

    A centroid is its noisy sum's direction, so it needs no count, and an empty cluster's starts again at random.
    """
    numbers = np.arange(plan.clusters)
    centroids = np.eye(width)[numbers // 2 % width] * (-1.0) ** numbers[:, None]
    for _ in range(plan.sums["kmeans"].steps):
        centroids = unit(noisy("kmeans", partial(bounded_sums.cluster_sums, traits, centroids)))
    sizes = noisy("histogram", partial(bounded_sums.cluster_sizes, traits, centroids))
    return centroids, np.where(sizes > _EMPTY * plan.sums["histogram"].noise_multiplier, sizes, 0)


def _weights(sizes: Vectors) -> Vectors:
    return sizes / sizes.sum() if sizes.any() else np.full(len(sizes), 1 / len(sizes))
