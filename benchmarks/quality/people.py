"""How often models trained with the defaults side with held-out people, on prompts that they never saw.

The prompts fall in four folds; UKP's go by topic. Defaults are chosen with `--split tuning`, which tests on the first
two folds. `--split report` tests on the other two.
"""

import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import privray
from benchmarks import common
from privray.data.pairs import Comparison, Vote
from privray.data.turns import as_chat
from privray.evaluation.inference import load_scorer
from privray.models.scoring import ModelScorer, score
from privray.models.source import find_model
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.objectives import OBJECTIVES
from privray.privacy.receipt import read_receipt
from privray.training.kinds import implicit_rewards

Votes = list[tuple[Comparison, Vote]]
# Each set's files, and the most characters of a response and of a prompt. Short texts keep the runs quick.
SETS = {"ukp": ("ukp*", 160, 1000), "hh": ("hh_*", 400, 400), "cebab": ("cebab*", 1000, 1000)}
MAX_LENGTH = 512


def split(name: str, which: str, count: int, seed: int, most_held_out: int = 10**9) -> tuple[Votes, Votes]:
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
    return random.Random(seed).sample(train, min(count, len(train))), random.Random(0).sample(
        test, min(most_held_out, len(test))
    )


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

    def of_linear_reward(self, release: Path) -> NDArray[np.float64]:
        prompts = [as_chat(prompt) for prompt, _ in self.exchanges]
        return self.agreement(np.array(privray.rewards(release)(prompts, [said for _, said in self.exchanges])))

    def row(self, agreement: NDArray[np.float64], plain: NDArray[np.float64] | None) -> dict[str, str]:
        return {
            "Agreement, %": common.in_percent(agreement, self.prompts),
            "Less no privacy": "" if plain is None else common.in_percent(agreement - plain, self.prompts),
        }


def run_arm(method: str, epsilon: float, feedback: dict[str, Any], held_out: HeldOut, options: Any) -> Iterator[Any]:
    """Train on one draw of the noise. Yield each model's label, its agreement with each vote, and its verdict."""
    kinds: dict[str, Any] = {
        "policy": (privray.align, held_out.of_policy),
        "reward": (privray.fit_reward, held_out.of_reward_model),
    }
    arms = [(kind, one) for kind in options.train for one in (options.objective if kind == "policy" else [None])]
    settings = {"model": options.model, "lora": options.lora, "learning_rate": options.learning_rate}
    reward = {"encoder": options.encoder, "prior": options.prior}
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(common.environment((folder := Path(name)) / "home"))
        for kind, objective in arms:
            form = "thumbs" if objective and OBJECTIVES[objective].takes_thumbs else "pairs"
            # Objectives on one form of feedback meet the same noise.
            if method != "dpo" and not (folder / form).exists():
                own = reward if method == "central" else {}
                privray.release(
                    feedback[form], method=method, epsilon=epsilon, repeats="separate", out=folder / form, **own
                )
            if kind == "linear":
                if method == "central":
                    yield kind, held_out.of_linear_reward(folder / form), ""
                continue
            (fit, measure), out = kinds[kind], folder / (objective or kind)
            data, own = feedback[form] if method == "dpo" else folder / form, reward if method == "privdpo" else {}
            run = fit(data, out=out, method=method, objective=objective, **settings, **own)
            yield f"{kind}, {objective}" if objective else kind, measure(out), run["verdict"]["outcome"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", choices=SETS, default="cebab")
    parser.add_argument("--split", choices=["report", "tuning"], default="report")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--votes", type=int, default=2000)
    parser.add_argument("--held-out", type=int, default=1500, help="the most votes to measure on")
    parser.add_argument(
        "--arms", nargs="+", default=["dpo", "privdpo=1", "privdpo=0.5", "central=1", "central=0.5"], help="METHOD=ε"
    )
    parser.add_argument("--draws", type=int, default=3, help="of the noise; a run without privacy has one")
    parser.add_argument("--train", nargs="+", choices=["policy", "reward", "linear"], default=["policy", "linear"])
    parser.add_argument("--objective", nargs="+", choices=OBJECTIVES, default=["dpo"], help="a policy for each")
    parser.add_argument("--encoder")
    parser.add_argument("--prior")
    parser.add_argument("--oppose", action="store_true", help="turn every vote round, as against the prior")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--seed", type=int, default=0, help="which votes are trained on; the coins are always new")
    options = parser.parse_args()
    train, test = split(options.data, options.split, options.votes, options.seed, options.held_out)
    if options.oppose:
        train, test = ([(text, Vote(1 - vote)) for text, vote in own] for own in (train, test))
    held_out = HeldOut(test, options.model)
    feedback = {"pairs": [common.as_row(*one) for one in train], "thumbs": as_thumbs(train, options.seed)}
    rows, plain = [{"Trained": "the longer wins", **held_out.row(held_out.by_length, None), "Verdicts": ""}], {}
    for arm in options.arms:
        method, _, epsilon = arm.partition("=")
        found = defaultdict(list)
        for _ in range(options.draws if epsilon else 1):
            for label, *outcome in run_arm(method, float(epsilon or "inf"), feedback, held_out, options):
                found[label].append(outcome)
        for label, draws in found.items():
            agreement = np.mean([own for own, _ in draws], axis=0)
            figures = held_out.row(agreement, plain.get(label))
            verdicts = ", ".join(f"{100 * own.mean():.1f} {verdict}".strip() for own, verdict in draws)
            rows.append({"Trained": f"{label}, {arm}", **figures, "Verdicts": verdicts})
            plain |= {} if epsilon else {label: agreement}
            print(rows[-1], flush=True)
    common.report(rows, {"trained_on": len(train), "held_out": len(test), "rows": rows}, options.json)


if __name__ == "__main__":
    main()
