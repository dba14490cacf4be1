"""How often models trained with the defaults side with held-out people, on prompts that they never saw.

The prompts fall in four folds; UKP's go by topic. Defaults are chosen with `--split tuning`, which tests on the first
two folds. `--split report` tests on the other two.
"""

import os
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import privray
from benchmarks import common
from privray.data.pairs import Comparison, Vote
from privray.evaluation.inference import load_scorer
from privray.models.scoring import ModelScorer, score
from privray.models.source import find_model
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.objectives import OBJECTIVES
from privray.privacy.receipt import read_receipt
from privray.training.kinds import implicit_rewards

Votes = list[tuple[Comparison, Vote]]
# Each set's files, and the most characters of a response and of a prompt. Short texts keep the runs quick.
SETS = {"ukp": ("ukp*", 160, 1000), "hh": ("hh_*", 400, 400)}
MAX_LENGTH = 512


def split(name: str, which: str, count: int, seed: int) -> tuple[Votes, Votes]:
    pattern, most_response, most_prompt = SETS[name]
    votes: Votes = [
        (text, vote)
        for text, vote in common.real_pairs(pattern)
        if vote != Vote.TIE
        and max(len(text.first), len(text.second)) <= most_response
        and sum(len(content) for _, content in text.prompt) <= most_prompt
    ]

    def topic(text: Comparison) -> str:
        return text.prompt[0][1].split("\n")[0]

    fold = {title: index % 4 for index, title in enumerate(sorted({topic(text) for text, _ in votes}))}
    is_test = [(fold[topic(text)] < 2) == (which == "tuning") for text, _ in votes]
    train, test = ([one for one, own in zip(votes, is_test, strict=True) if own == side] for side in (False, True))
    return random.Random(seed).sample(train, min(count, len(train))), test


def as_thumbs(votes: Votes, seed: int) -> list[dict[str, Any]]:
    """One response of each pair, chosen without its vote, is up if it won. Both would show the vote twice, at 2ε."""
    sides = random.Random(seed).choices([Vote.FIRST, Vote.SECOND], k=len(votes))
    return [
        {"prompt": common.as_row(text, vote)["prompt"], "completion": text.responses[side], "label": vote == side}
        for (text, vote), side in zip(votes, sides, strict=True)
    ]


def log_probs(model: str, exchanges: list[tuple[Any, str]]) -> tuple[NDArray[np.float64], list[int]]:
    """And the counts of tokens."""
    source = find_model(model)
    encoder = PairEncoder(load_tokenizer(source), MAX_LENGTH)
    pairs = [encoder.encode(Comparison(prompt, response, response, False)).only(0) for prompt, response in exchanges]
    return score(load_scorer(source, MAX_LENGTH), pairs)[:, 0], [pair.lengths[0] for pair in pairs]


class HeldOut:
    """It scores each text once, however many pairs it is in."""

    def __init__(self, votes: Votes, base: str) -> None:
        sides = [
            (text.prompt, text.first, text.second) if vote == Vote.FIRST else (text.prompt, text.second, text.first)
            for text, vote in votes
        ]
        self.exchanges = sorted({(prompt, response) for prompt, *both in sides for response in both})
        place = {exchange: index for index, exchange in enumerate(self.exchanges)}
        self.winners, self.losers = np.array([[place[prompt, one] for one in both] for prompt, *both in sides]).T
        self.prompts = np.unique([repr(prompt) for prompt, *_ in sides], return_inverse=True)[1]
        self.reference = log_probs(base, self.exchanges)[0]
        self.by_length = self.agreement(np.array([len(response) for _, response in self.exchanges]))

    def agreement(self, rewards: NDArray[Any]) -> NDArray[np.float64]:
        return (1 + np.sign(rewards[self.winners] - rewards[self.losers])) / 2

    def of_policy(self, run: Path) -> NDArray[np.float64]:
        """By the implicit reward of its own objective."""
        own, tokens = log_probs(str(run), self.exchanges)
        return self.agreement(implicit_rewards(read_receipt(run).training, own, self.reference, tokens))

    def of_reward_model(self, run: Path) -> NDArray[np.float64]:
        scorer = ModelScorer(find_model(str(run / "model")), MAX_LENGTH, "fp32")
        return self.agreement(scorer.scores(*zip(*self.exchanges, strict=True))[0])

    def row(self, agreement: NDArray[np.float64]) -> dict[str, str]:
        return {
            "Agreement, %": common.in_percent(agreement, self.prompts),
            "Over the longer, points": common.in_percent(agreement - self.by_length, self.prompts),
        }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", choices=SETS, default="ukp")
    parser.add_argument("--split", choices=["report", "tuning"], default="report")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--votes", type=int, default=2000)
    parser.add_argument(
        "--epsilons", type=float, nargs="+", default=[np.inf, 2, 1, 0.5, 0.25], help="inf is no privacy"
    )
    parser.add_argument("--train", nargs="+", choices=["policy", "reward"], default=["policy", "reward"])
    parser.add_argument("--objective", nargs="+", choices=OBJECTIVES, default=["dpo"], help="a policy for each")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--seed", type=int, default=0, help="which votes are trained on; the coins are always new")
    options = parser.parse_args()
    train, test = split(options.data, options.split, options.votes, options.seed)
    held_out = HeldOut(test, options.model)
    feedback = {"pairs": [common.as_row(*one) for one in train], "thumbs": as_thumbs(train, options.seed)}
    rows = [{"Trained": "the longer wins", "ε": "", **held_out.row(held_out.by_length), "Verdict": ""}]
    kinds: dict[str, Any] = {
        "policy": (privray.align, held_out.of_policy),
        "reward": (privray.fit_reward, held_out.of_reward_model),
    }
    arms = [(kind, one) for kind in options.train for one in (options.objective if kind == "policy" else [None])]
    settings = {"model": options.model, "lora": options.lora, "learning_rate": options.learning_rate}
    for epsilon in options.epsilons:
        with tempfile.TemporaryDirectory() as name:
            folder, is_private = Path(name), epsilon < np.inf
            os.environ.update(common.environment(folder / "home"))
            for kind, objective in arms:
                form = "thumbs" if objective and OBJECTIVES[objective].takes_thumbs else "pairs"
                # Objectives on one form of feedback meet the same flips.
                if is_private and not (folder / form).exists():
                    privray.release(feedback[form], epsilon=epsilon, repeats="separate", out=folder / form)
                data, method = (folder / form, "privdpo") if is_private else (feedback[form], "dpo")
                (fit, measure), out = kinds[kind], folder / (objective or kind)
                run = fit(data, out=out, method=method, objective=objective, **settings)
                figures, label = held_out.row(measure(out)), f"{kind}, {objective}" if objective else kind
                rows.append({"Trained": label, "ε": f"{epsilon:g}", **figures, "Verdict": run["verdict"]["outcome"]})
                print(rows[-1], run["verdict"]["reason"], flush=True)
    common.report(rows, {"trained_on": len(train), "held_out": len(test), "rows": rows}, options.json)


if __name__ == "__main__":
    main()
