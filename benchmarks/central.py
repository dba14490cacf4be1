"""How often `--method central`'s reward sides with UKP's voters on prompts that it never saw, each person protected.

UKP has 16 topics, with two prompts each. The mechanism's constants were chosen on every other topic, in alphabetical
order from the first. Each of the other eight is held out in turn here, and the product's own mechanism runs on the
rest. Intervals resample the held-out prompts and the noise. The logistic regression has every vote, every dimension,
and whichever penalty does best on the held-out votes.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks import common
from privray.mechanisms.central import CentralPlan, signs
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods import DEFAULT_ENCODER
from privray.privacy.accounting import default_delta
from privray.reward.encoder import Describers, Encoder
from privray.workflows.inputs import PrivateData
from privray.workflows.options import ReadingOptions
from privray.workflows.plan.simulation import LONGER_WINS, NO_PRIVACY, VotedPairs, agreement, simulate


def read_ukp(encoder_name: str) -> tuple[VotedPairs, Any]:
    """The votes, and each distinct pair's topic."""
    encoder = Encoder(models := Describers.find(encoder_name, None), models.default_features(), public=True)

    def difference(text: Any) -> Any:
        return np.subtract(*encoder.responses([text.prompt] * 2, [text.first, text.second])), encoder.prompts(
            [text.prompt]
        )[0]

    options = ReadingOptions.parse(annotator_column="worker", max_per_annotator=10**6)
    with tempfile.TemporaryDirectory() as folder:
        pairs = PrivateData.open(common.preference_files("ukpconvarg1_*"), options).read(Path(folder))
        data, prompts = VotedPairs.of(pairs, Path(folder), difference, by_annotator=True)
    return data, np.unique_inverse([prompt.partition("\n")[0] for prompt in prompts])[1][data.prompts]


def logistic_regression(data: VotedPairs, folds: list[Any]) -> Any:
    penalties = (0.003, 0.01, 0.03, 0.1)
    tallies = np.zeros((len(penalties), 2, data.prompts.max() + 1))
    for fold in folds:
        train, held_out = data.where(~fold), data.where(fold)
        sides = [np.bincount(train.rows.pairs, signs(train.votes) == side) for side in (1, -1)]
        twice, labels = (
            np.tile(train.embedded["difference"], (2, 1)),
            np.repeat([1, 0], len(train.embedded["difference"])),
        )
        model = LogisticRegression(fit_intercept=False, warm_start=True)
        for tally, penalty in zip(tallies, penalties, strict=True):
            model.set_params(C=penalty).fit(twice, labels, np.concatenate(sides))
            tally += held_out.tally(held_out.embedded["difference"] @ model.coef_[0], tallies.shape[-1])
    return tallies[[tallies[:, 0].sum(axis=1).argmax()]]


def in_points(found: dict[str, Any], name: str, form: str) -> str:
    low, high = found[f"{name}_interval"]
    return f"{100 * found[name]:{form}} ({100 * low:{form}} to {100 * high:{form}})"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--epsilons", nargs="+", type=float, default=[0.25, 0.5, 1, 2])
    parser.add_argument("--draws", type=int, default=20, help="fits with fresh noise in each fold")
    options = parser.parse_args()
    data, topics = read_ukp(options.encoder)
    folds, delta = [topics == topic for topic in np.unique(topics)[1::2]], default_delta(data.rows.people_count)
    arms: dict[str, Any] = {
        **{f"central, ε = {e:g}": CentralPlan.calibrated(e, delta, by_annotator=True) for e in options.epsilons},
        "central, ε = 1, the last of 12 editions": CentralPlan.calibrated(1, delta, by_annotator=True, editions=12),
        **{f"one flipped vote a person, ε = {e:g}": VotePlan(e, 1) for e in options.epsilons},
    }
    tallies = simulate(data, folds, list(arms.values()), options.draws)
    named = {label: tallies[arm] for label, arm in arms.items()} | {
        "the same reward, no privacy": tallies[NO_PRIVACY],
        "logistic regression, no privacy": logistic_regression(data, folds),
        "the longer wins": tallies[LONGER_WINS],
    }
    raw = {
        label: agreement("agreement", own)
        | agreement("less_no_privacy", own, tallies[NO_PRIVACY][:1])
        | agreement("less_longer_wins", own, tallies[LONGER_WINS][:1])
        for label, own in named.items()
    }
    table = [
        {
            "reward": label,
            "agreement, %": in_points(found, "agreement", ".1f"),
            "less no privacy": in_points(found, "less_no_privacy", "+.1f"),
            "less the longer wins": in_points(found, "less_longer_wins", "+.1f"),
        }
        for label, found in raw.items()
    ]
    sizes = {"rows": len(data.votes), "people": data.rows.people_count, "held_out": tallies[NO_PRIVACY][0, 1].sum()}
    common.report(table, raw | sizes | {"delta": delta}, options.json)


if __name__ == "__main__":
    main()
