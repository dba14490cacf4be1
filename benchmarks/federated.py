"""Three silo processes on a planted preference, beside pooled training and each silo alone.

The text is short HH exchanges, and the reply with a question mark wins. That is the shorter one in just half of the
pairs, so length tells nothing. All runs are DP-SGD on LoRA, with the same ε, steps and sampling rate.
"""

import os
import random
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import privray
from benchmarks import common
from privray.reports.findings import figure
from privray.training.launch import train_here
from privray.workflows.align import workflow as align
from privray.workflows.align.options import AlignOptions

SILOS = ("north", "south", "east")


def planted_pairs() -> list[dict[str, str]]:
    rows = {}
    for (prompt, a, b, _), _vote in common.real_pairs("hh_*"):
        if ("?" in a) != ("?" in b):
            chosen, rejected = (a, b) if "?" in a else (b, a)
            rows[prompt[-1][1]] = {"prompt": prompt[-1][1], "chosen": chosen, "rejected": rejected}
    return list(rows.values())


def balanced_pairs(count: int) -> list[dict[str, str]]:
    """Shorter and longer winners take turns, so any even stretch of the rows is balanced, and so is each third."""
    rows, rng = sorted(planted_pairs(), key=lambda row: sum(map(len, row.values()))), random.Random(0)
    kinds = ([row for row in rows if (len(row["chosen"]) < len(row["rejected"])) == kind] for kind in (True, False))
    return [
        row for both in zip(*(rng.sample(own[: count // 2], count // 2) for own in kinds), strict=True) for row in both
    ]


def federate(folder: Path, options: Any) -> None:
    terms = ["--silos", ",".join(SILOS), "--rounds", options.rounds, "--local-steps", options.local_steps]
    terms += ["--learning-rate", options.learning_rate, "--lora-rank", options.lora_rank, "--port", options.port]
    words = common.command("federate", "coordinator", "--model", options.model, "--out", folder / "federated", *terms)
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as coordinator:
        tokens, silos = {}, []
        while "Waiting for" not in (line := coordinator.stderr.readline()):
            assert line, "the coordinator stopped"
            tokens.update(re.findall(r"^  (\w+): (\S+)", line))
        for name in SILOS:
            flags = ["--coordinator", f"http://127.0.0.1:{options.port}", "--model", options.model]
            flags += [
                "--epsilon",
                options.epsilon,
                "--batch-size",
                options.batch_size,
                "--out",
                folder / f"{name}-silo",
            ]
            own = common.environment(folder / f"{name}-home") | {
                "PRIVRAY_SILO_TOKEN": tokens[name],
                "OMP_NUM_THREADS": "1",
            }
            silos.append(
                subprocess.Popen(common.command("federate", "silo", folder / f"{name}.jsonl", *flags), env=own)
            )
        if any(silo.wait() for silo in silos):
            coordinator.terminate()


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--learning-rate", type=float, default=0.003)
    parser.add_argument("--epsilon", type=float, default=4)
    for name, value in {
        "pairs": 250,
        "held-out": 200,
        "rounds": 4,
        "local-steps": 3,
        "batch-size": 50,
        "lora-rank": 4,
        "port": 8766,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    options = parser.parse_args()
    rows, raw = balanced_pairs(len(SILOS) * options.pairs + options.held_out), {}
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(common.environment((folder := Path(name)) / "home"))
        held_out = common.write_jsonl(folder / "held-out.jsonl", rows[: options.held_out])
        files = [
            common.write_jsonl(folder / f"{silo}.jsonl", rows[options.held_out + n :: 3])
            for n, silo in enumerate(SILOS)
        ]
        federate(folder, options)
        shared = {name: getattr(options, name) for name in ("model", "epsilon", "learning_rate", "lora_rank")}
        shared |= {"method": "dp-sgd", "max_steps": options.rounds * options.local_steps}
        runs = {"federated": [], "pooled": files} | {
            f"{silo} alone": [file] for silo, file in zip(SILOS, files, strict=True)
        }
        for run, data in runs.items():
            if data:
                size = len(data) * options.batch_size
                align.run(
                    AlignOptions.parse(data=data, batch_size=size, out=folder / run, **shared), trainer=train_here
                )
            raw[run] = privray.evaluate(folder / run, data=held_out)
    table = [
        {"run": run, "accuracy": figure(one, "reward_accuracy", ".1%"), "margin": figure(one, "reward_margin", ".2f")}
        for run, one in raw.items()
    ]
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
