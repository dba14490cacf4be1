"""How often DPPrefSyn's rewards side with held-out human votes, in folds split by prompt.

The recipes are the product's own, on differences that are embedded once. A held-out pair meets the reward
that `synth` would use: its topic's, or else each cluster's in proportion to its weight. The one reward
without privacy is scikit-learn's logistic regression, at whichever penalty does best on the held-out votes.
"""

import hashlib
import json
import math
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks import common
from privray.data.files.sources import find_files
from privray.data.pairs import Skip, Vote
from privray.data.reader import Reader
from privray.mechanisms.dpprefsyn import recipes
from privray.mechanisms.dpprefsyn.contributors import ShardedContributors
from privray.mechanisms.dpprefsyn.plan import NoisySums, SynthesisPlan
from privray.methods import DEFAULT_ENCODER
from privray.privacy.coins import Coins
from privray.reward.encoder import Describers, Encoder
from privray.reward.linear import Rewards, row_type, unit

DATA = {"UKP": ("ukpconvarg1_*", "worker"), "HH": ("hh_*", None)}
# Label: the recipe, its clusters, and whether it protects annotators.
RECIPES = {
    "paper": ("paper", 5, False),
    "default": ("default", 1, False),
    "default, for each annotator": ("default", 5, True),
}


def embedded(name: str, encoder_name: str, folds: int) -> dict[str, Any]:
    """Each recipe's differences, chosen less rejected, with each pair's prompt, annotator and fold."""
    pattern, column = DATA[name]
    files = find_files(common.preference_files(pattern))
    reader = Reader.detect(files, annotator_column=column)
    entries = [e for f in files for e in reader.read(f) if not isinstance(e.outcome, Skip) and e.outcome[1] != Vote.TIE]
    prompts = [entry.outcome[0].prompt for entry in entries]
    sides = [entry.outcome[0][1:3][:: -1 if entry.outcome[1] == Vote.SECOND else 1] for entry in entries]
    arrays = {"annotators": np.unique([entry.annotator or "" for entry in entries], return_inverse=True)[1]}
    # A later turn of a conversation quotes the earlier ones, so it goes to the same fold.
    keys = [hashlib.sha256(json.dumps(prompt[0]).encode()).digest() for prompt in prompts]
    arrays["folds"] = np.unique(keys, return_inverse=True)[1] % folds
    models = Describers.find(encoder_name, None)
    for recipe, features in {"paper": recipes.PAPER_FEATURES, "default": models.default_features()}.items():
        encoder = Encoder(models, features, public=True)
        chosen, rejected = (encoder.responses(prompts, texts) for texts in zip(*sides, strict=True))
        arrays[recipe] = (chosen - rejected).astype(np.float32)
    return arrays | {"prompts": encoder.prompts(prompts).astype(np.float32)}


def agreement(margins: Any) -> Any:
    return (np.sign(margins).mean(axis=0) + 1) / 2


def held_out_agreement(rewards: Rewards, differences: Any, prompts: Any) -> float:
    each = (rewards.score(differences, prompts, np.array([cluster])) for cluster in range(len(rewards.weights)))
    return float(np.array(list(map(agreement, each))) @ rewards.weights)


def plan_at(epsilon: float, **settings: Any) -> SynthesisPlan:
    plan = SynthesisPlan.calibrated(min(epsilon, 8), None, **settings)
    silent = {name: event._replace(noise_multiplier=0.0) for name, event in plan.sums.items()}
    return plan if math.isfinite(epsilon) else replace(plan, sums=silent)


def private_figures(data: dict[str, Any], train: Any, label: str, options: Any) -> dict[float, float]:
    recipe, clusters, by_annotator = RECIPES[label]
    rows = np.empty(train.sum(), row_type(data[recipe].shape[1], data["prompts"].shape[1]))
    rows["difference"], rows["prompt"] = data[recipe][train], data["prompts"][train]
    owners, figures = data["annotators"][train] if by_annotator else np.arange(len(rows)), {}
    with tempfile.TemporaryDirectory() as name:
        np.save(part := Path(name, "rows.npy"), rows)
        contributors = ShardedContributors([part], owners, np.zeros(len(rows), np.bool_), Path(name))
        for epsilon in options.epsilons:
            plan = plan_at(
                epsilon, recipe=recipe, clusters=clusters, records=contributors.count, by_annotator=by_annotator
            )
            fits = [recipes.fit(plan, NoisySums(contributors, plan, Coins())) for _ in range(options.draws)]
            figures[epsilon] = np.mean(
                [held_out_agreement(f, data[recipe][~train], data["prompts"][~train]) for f in fits]
            )
    return figures


def baselines(differences: Any, train: Any) -> dict[str, list[float]]:
    """Each one's agreement, at each of its settings."""
    signs = (-1) ** np.arange(train.sum())

    def one_reward(features: Any) -> list[float]:
        models = (LogisticRegression(C=c, fit_intercept=False, max_iter=300) for c in (0.001, 0.01, 0.1, 1))
        rows = unit(features[train]) * signs[:, None]
        return [float(agreement(features[~train] @ model.fit(rows, signs).coef_[0])) for model in models]

    directions = np.random.default_rng().normal(size=(differences.shape[1], 200))
    return {
        "one reward, not private": one_reward(differences),
        "the same without the length feature": one_reward(differences[:, :-1]),
        "the longer response wins": [float(agreement(differences[~train, -1]))],
        "a random reward": [float(agreement(differences[~train] @ directions).mean())],
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--epsilons", nargs="+", type=float, default=[0.5, 1, 2, 4, 8, math.inf])
    parser.add_argument("--folds", type=int, default=4)
    parser.add_argument("--draws", type=int, default=1, help="fits with fresh noise in each fold")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the embeddings between runs")
    options = parser.parse_args()
    raw: dict[str, dict[str, Any]] = {}
    table = []
    for name in options.data:
        cached = options.cache and options.cache / f"{name}-{options.folds}-{Path(options.encoder).name}.npz"
        data = dict(np.load(cached)) if cached and cached.exists() else embedded(name, options.encoder, options.folds)
        if cached:
            np.savez(cached, **data)
        splits = [data["folds"] != fold for fold in range(options.folds)]
        found = raw[name] = defaultdict(dict)
        for label in options.recipes:
            if DATA[name][1] or not RECIPES[label][2]:
                by_fold = [private_figures(data, train, label, options) for train in splits]
                found[label] = {f"{e:g}": np.mean([fold[e] for fold in by_fold]) for e in options.epsilons}
        plain = [baselines(data["default"], train) for train in splits]
        for label in plain[0]:
            found[label] = {"inf": np.mean([fold[label] for fold in plain], axis=0).max()}
        for label, figures in found.items():
            cells = {
                f"ε = {e:g}": f"{100 * figures[f'{e:g}']:.1f}" if f"{e:g}" in figures else "" for e in options.epsilons
            }
            table.append({"data": name, "reward": label, **cells})
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
