"""DPPrefSyn's plan (Gao and Yang 2026): which noisy sums are taken, and the only way to take one.

Unit: one record, or all the records of one annotator.
Assumes: the count of records is public, and the encoder owes nothing to the private data.
Guarantee: each sum has sensitivity 1 and gets N(0, σ²) on every entry. Later sums depend on earlier
results, which the composition of their privacy loss distributions allows.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from privray.mechanisms.dp_sgd import plan as dp_sgd
from privray.mechanisms.dpprefsyn.contributors import Contributors, ShardedContributors, Vectors
from privray.privacy.accounting import Gaussian, calibrate, default_delta
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee
from privray.privacy.noise import Noise
from privray.privacy.receipt import DPPREFSYN

MECHANISM = DPPREFSYN
_USUAL_CLUSTERS = 5
KMEANS_STEPS = 3

# The default recipe's sums: each one's share of the total 1/σ², and how often it is taken.
_DEFAULT_SUMS = {
    "pca": (0.2, 1),
    "shared_reward": (0.45, 1),
    "trait_pca": (0.1, 1),
    "kmeans": (0.06, KMEANS_STEPS),
    "histogram": (0.02, 1),
    "rewards": (0.17, 6),
}
# With one cluster, the rest goes to how the reward depends on the prompt.
_ONE_CLUSTER_SUMS = {
    "pca": (0.2, 1),
    "shared_reward": (0.45, 1),
    "prompt_mean": (0.05, 1),
    "prompt_pca": (0.12, 1),
    "by_prompt": (0.18, 1),
}
_PAPER_EPOCHS, _PAPER_BATCH, _PAPER_STEPS_AN_EPOCH = 4, 4, 64


def default_clusters(recipe: str, *, by_annotator: bool) -> int:
    """One vote says nothing of its contributor's taste, so the default recipe clusters only people."""
    return _USUAL_CLUSTERS if by_annotator or recipe == "paper" else 1


@dataclass(frozen=True)
class SynthesisPlan:
    """The one description that the noise and the receipt are made from. `records` counts annotators if need be."""

    epsilon: float
    delta: float
    recipe: str
    clusters: int
    records: int
    by_annotator: bool
    sums: dict[str, Gaussian]

    @staticmethod
    def calibrated(
        epsilon: float, delta: float | None, *, recipe: str, clusters: int, records: int, by_annotator: bool
    ) -> "SynthesisPlan":
        delta = delta or default_delta(records)
        by_default = partial(_default_sums, shares=_DEFAULT_SUMS if clusters > 1 else _ONE_CLUSTER_SUMS)
        sums_at = _paper_sums(epsilon, delta, records, clusters) if recipe == "paper" else by_default
        multiplier = calibrate(lambda multiplier: list(sums_at(multiplier).values()), epsilon, delta)
        return SynthesisPlan(epsilon, delta, recipe, clusters, records, by_annotator, sums_at(multiplier))

    @property
    def guarantee(self) -> Guarantee:
        return dp_sgd.record_guarantee(self.epsilon, self.delta, self.by_annotator)

    @property
    def events(self) -> list[Gaussian]:
        return list(self.sums.values())

    @property
    def clusters_prompts(self) -> bool:
        """Without annotators, the default recipe's clusters go by topic."""
        return self.recipe != "paper" and not self.by_annotator

    @property
    def reads_prompts(self) -> bool:
        return self.clusters_prompts or "by_prompt" in self.sums

    def parameters(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("recipe", "clusters", "records", "by_annotator")}
        return settings | {"sums": {name: event._asdict() for name, event in self.sums.items()}}

    def protected(self) -> str:
        return dp_sgd.record_claim(self.epsilon, self.delta, self.by_annotator)

    def not_protected(self) -> list[str]:
        return [
            *dp_sgd.record_limits(self.records, self.by_annotator),
            "The prompts given with --prompts, which are taken as public and appear verbatim.",
            "Any data that the encoder or the generator was itself trained on.",
            "Anything from those who ran the fitting: its machines held the data, and could see how long it took.",
        ]


def _default_sums(multiplier: float, shares: dict[str, tuple[float, int]]) -> dict[str, Gaussian]:
    """Split one Gaussian mechanism with this multiplier among the default recipe's sums."""
    return {
        name: Gaussian(math.ceil(multiplier * math.sqrt(steps / share) * 1e4) / 1e4, 1.0, steps)
        for name, (share, steps) in shares.items()
    }


def _paper_sums(epsilon: float, delta: float, records: int, clusters: int) -> Callable[[float], dict[str, Gaussian]]:
    """An eighth of ε for PCA, an eighth for clustering, and all that those leave for DP-SGD."""
    once = calibrate(lambda multiplier: [Gaussian(multiplier)], epsilon / 8, delta)
    each = round(once * math.sqrt(KMEANS_STEPS + 1), 4)
    # The authors' batches of 4 would take a round over the shards for every record.
    rate = min(1.0, max(1 / _PAPER_STEPS_AN_EPOCH, _PAPER_BATCH * clusters / records))
    fixed = {"pca": Gaussian(once), "kmeans": Gaussian(each, 1.0, KMEANS_STEPS), "histogram": Gaussian(each)}
    return lambda multiplier: fixed | {"rewards": Gaussian(multiplier, rate, round(_PAPER_EPOCHS / rate))}


class NoisySums:
    """Holds the private data, and answers as often as the plan pays for. The charge must be committed already."""

    def __init__(self, contributors: ShardedContributors, plan: SynthesisPlan, coins: Coins) -> None:
        self._contributors, self._plan, self._coins = contributors, plan, coins
        self.taken: Counter[str] = Counter()

    def __call__(self, name: str, statistic: Callable[[Contributors], Vectors]) -> Vectors:
        multiplier, rate, steps = self._plan.sums[name]
        if self.taken[name] >= steps:
            raise ValueError(f"the plan pays for only {steps} {name} sums")
        self.taken[name] += 1
        noise = Noise(self._coins, f"{MECHANISM}/{name}/{self.taken[name]}")
        sample = None if rate == 1 else noise.uniform(self._contributors.count) <= rate
        return noise.noised(self._contributors.total(statistic, sample), multiplier)
