"""Fine-tuning on real conversations, with DP-SGD and without privacy: held-out loss, and a membership attack.

The conversations are HH's preferred transcripts, the shortest first, with one for each opening question.
"""

import os
import random
import tempfile
from pathlib import Path
from typing import Any

import privray
from benchmarks import common
from privray.reports.findings import figure

ARMS = {"plain": {"method": "dpo"}, "private": {"epsilon": 4}}


def conversations(count: int, split: str) -> list[dict[str, Any]]:
    rows = (common.as_row(*one) for one in common.real_pairs("hh_*"))
    by_question = {row["prompt"][0]["content"]: row["prompt"] + row["chosen"] for row in rows}
    chats = sorted(by_question.values(), key=lambda turns: sum(len(turn["content"]) for turn in turns))[: 2 * count]
    random.Random(0).shuffle(chats)
    return [{"messages": turns} for turns in chats[split == "tuning" :: 2]]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--rows", type=int, default=2400)
    parser.add_argument("--held-out", type=int, default=400)
    parser.add_argument("--split", choices=["report", "tuning"], default="report")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options, table = parser.parse_args(), []
    chats = conversations(options.rows + options.held_out, options.split)
    train, held_out = chats[: options.rows], chats[options.rows :]
    settings = {"model": options.model, "objective": "sft", "epochs": 3, "max_length": 96}
    for name in options.arms:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(common.environment(Path(folder, "home")))
            run = privray.align(train, out=Path(folder, "run"), **settings, **ARMS[name])
            found = privray.evaluate(run["out"], data=held_out, samples=0)
            attacks = privray.audit.membership(run["out"], data=train, held_out=held_out)["attacks"]
        losses = {"Held-out loss": figure(found, "loss"), "Less the base's": figure(found, "loss_change")}
        aucs = {f"AUC by {attack}": figure(own, "auc", ".2f") for attack, own in attacks.items()}
        table.append({"Run": name, **losses, **aucs, "Verdict": run["verdict"]["outcome"]})
        print(table[-1], flush=True)
    common.report(table, table, options.json)


if __name__ == "__main__":
    main()
