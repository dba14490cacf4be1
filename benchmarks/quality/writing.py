"""What models write after training, under a judge that shares no features with any private reward.

On `--data sentiment` or `by-prompt`, the judge votes on the base model's own answers, so the votes are model-labelled.
On `cebab` they are people's, and the base is the model after fine-tuning on both responses. The judge then sets each
trained model's answers against the base's, on new prompts. Defaults are chosen with `--split tuning`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import privray
from benchmarks import common
from benchmarks.quality import judges, people
from privray.evaluation.inference import score_answers_given
from privray.generation.protocols import Candidate
from privray.models.source import find_model


def judged_votes(model: str, judge: str, count: int) -> list[dict[str, str]]:
    asked = judges.prompts("votes", count)
    pairs = [[text for text, _ in own] for own in judges.answers(model, asked, 2, seed=100)]
    positivity = judges.positivity([one for pair in pairs for one in pair]).reshape(-1, 2)
    winners = (positivity * judges.taste(judge, asked)[:, None]).argmax(axis=1)
    return [
        {"prompt": prompt, "chosen": pair[won], "rejected": pair[1 - won]}
        for prompt, pair, won in zip(asked, pairs, winners, strict=True)
    ]


class Panel:
    """The judge, and the base model's answers."""

    def __init__(self, model: str, judge: str, asked: list[str]) -> None:
        self.model, self.asked, self.taste = model, asked, judges.taste(judge, asked)
        self.base = judges.positivity([text for text, _ in self._answers(model, seed=101)])

    def _answers(self, model: str, seed: int) -> list[Candidate]:
        return [one for [one] in judges.answers(model, self.asked, 1, seed)]

    def measure(self, model: str) -> dict[str, Any]:
        answers, base = self._answers(model, seed=7), find_model(self.model)
        texts, given = (
            [text for text, _ in answers],
            [((("user", q),), a) for q, a in zip(self.asked, answers, strict=True)],
        )
        own, other = (score_answers_given(source, base, given, 256)[0] for source in (find_model(model), base))
        # Each answer meets all of the base's, which the judge scores without their prompts.
        beats = (judges.positivity(texts)[:, None] - self.base) * self.taste[:, None] > 0
        return {
            "wins": beats.mean(axis=1).tolist(),
            "kl": float(np.mean(own - other)),
            "loss": float(judges.losses_a_token(texts).mean()),
            "variety": judges.variety(texts),
            "characters": float(np.mean(list(map(len, texts)))),
        }


def train(arm: dict[str, Any], votes: list[Any], public: Path, folder: Path, settings: dict[str, Any]) -> Any:
    """An arm has `align`'s options. With `secret_text`, a synthetic set is made first, and is trained on."""
    arm, data = dict(arm), votes
    making = {"max_new_tokens": judges.NEW_TOKENS, "engine": "transformers"}
    if arm.pop("secret_text", False):
        given = {
            "epsilon": arm.pop("epsilon"),
            "prompts": public,
            "generator": settings["model"],
            "repeats": "separate",
        }
        given |= {"max_prompts": 16} if "rounds" in arm else {}
        data = privray.synth(votes, out=folder / "pairs", **given, **making)["out"]
        if arm.pop("random_reward", False):
            given = {"prompts": public, "generator": settings["model"], "random_reward": True}
            data = privray.synth(data, out=folder / "control", **given, **making)["out"]
        arm |= {"prompts": public} if "rounds" in arm else {}
    elif arm.get("method") != "dpo":
        arm["repeats"] = "separate"
    return privray.align(data, out=folder / "run", **settings, **arm, **(making if "rounds" in arm else {}))


def row(name: str, runs: list[dict[str, Any]]) -> dict[str, str]:
    wins = np.mean([run["wins"] for run in runs], axis=0)
    means = {key: np.mean([run[key] for run in runs]) for key in ("kl", "loss", "variety", "characters")}
    return {
        "Arm": name,
        "Wins, %": common.in_percent(wins, np.arange(len(wins))),
        "By seed": ", ".join(f"{100 * np.mean(run['wins']):.1f} at {run['kl']:.1f}" for run in runs),
        "KL": f"{means['kl']:.1f}",
        "Loss a token": f"{means['loss']:.2f}",
        "Distinct words, %": f"{100 * means['variety']:.0f}",
        "Characters": f"{means['characters']:.0f}",
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", choices=[*judges.JUDGES, "cebab"], default="sentiment")
    parser.add_argument("arms", nargs="+", type=json.loads, help='as in {"epsilon": 1, "rounds": 4}')
    parser.add_argument("--split", choices=["report", "tuning"], default="report")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--prompts", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(common.environment((folder := Path(name)) / "home"))
        if options.data == "cebab":
            train_votes, test = people.split("cebab", options.split, 2000, 0)
            votes, unseen = [common.as_row(*one) for one in train_votes], sorted({t.prompt[0][1] for t, _ in test})
            public, asked = unseen[options.prompts :], unseen[: options.prompts]
            # Fine-tuning on both responses reads no vote, so this ε buys nothing that matters here.
            tuned = privray.align(
                votes,
                model=options.model,
                epsilon=0.01,
                repeats="separate",
                sft=True,
                denoise=False,
                out=folder / "sft",
            )
            options.model = str(folder / "base")
            shutil.copytree(
                Path(tuned["out"], "reference"), options.model, ignore=shutil.ignore_patterns("receipt.json")
            )
        else:
            votes, public = judged_votes(options.model, options.data, 1000), judges.prompts("public", 320)
            asked = judges.prompts("held-out" if options.split == "report" else "public", options.prompts)
        file = common.write_jsonl(folder / "prompts.jsonl", ({"prompt": one} for one in public))
        panel = Panel(options.model, options.data, asked)
        found["the base"] = [panel.measure(options.model)]
        for number, arm in enumerate(options.arms):
            runs = found[" ".join(f"{key}={value}" for key, value in arm.items())] = []
            for seed in range(options.seeds):
                own = folder / f"{number}-{seed}"
                os.environ.update(common.environment(own / "home"))
                runs.append(panel.measure(train(arm, votes, file, own, {"model": options.model, "seed": seed})["out"]))
                print(row(list(found)[-1], runs), flush=True)
    common.report([row(name, runs) for name, runs in found.items()], None, None)
    if options.json:
        options.json.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
