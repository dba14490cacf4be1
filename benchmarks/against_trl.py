"""`privray.align` and TRL's DPOTrainer, by turns, on the same real pairs, model, precision, allocator and batch size.

Both are timed over the reference pass and the steps, and neither over start-up or tokenising. Each round takes other
pairs: neighbours in the order of the data's text, so that they repeat each other as much as the whole data does.

`related` has --related-batches. `unrelated` stands for the default, whose shuffled batches of a large data set seldom
hold two related pairs: its prompts are numbered, so that they share nothing. The default does share in its reference
pass, so this understates it.
"""

import os
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import privray
import privray.workflows.align.workflow
from benchmarks import common, trl_peer
from benchmarks.small_model import MODEL_HELP, find_or_save
from benchmarks.turns import Clock, by_turns
from privray.data.pairs import Comparison
from privray.models import policy
from privray.models.source import find_model
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.runtime.process import restart_with_cpu_allocator
from privray.training.loop import StageRun

DATASETS = {"hh": "hh_*", "tldr": "tldr_*", "ukp": "ukp*"}


def sample(outcomes: Iterable[Any], count: int, encoder: PairEncoder) -> list[dict[str, Any]]:
    """The first pairs that need no truncation, which the two trainers do differently, even with a number added."""

    def fits(comparison: Comparison) -> bool:
        cut_before, pair = encoder.truncated, encoder.encode(comparison)
        return encoder.truncated == cut_before and max(map(len, pair.inputs)) < encoder.max_length - 8

    return list(islice((common.as_row(comparison, vote) for comparison, vote in outcomes if fits(comparison)), count))


def _prepare(dataset: str, options: Any, folder: Path, _: Clock) -> str:
    """Writes each round's pairs, and gives the model. Like the trainers, it has a process of its own."""
    outcomes = common.in_text_order(common.real_pairs(DATASETS[dataset]))
    model = find_or_save(options.model, folder / "model", outcomes)
    starts = np.random.default_rng(options.seed).integers(len(outcomes), size=options.rounds)
    encoder = PairEncoder(load_tokenizer(find_model(model)), 1024)
    for number, start in enumerate(starts):
        rows = sample(outcomes[start:] + outcomes[:start], options.batch_size * options.batches, encoder)
        common.write_jsonl(folder / f"{number}.jsonl", rows)
        for index, row in enumerate(rows):
            first = next(message for message in row["prompt"] if message["role"] == "user")
            first["content"] = f"{index} {first['content']}"
        common.write_jsonl(folder / f"{number}-unrelated.jsonl", rows)
    return model


def align(data: Path, model: str, clock: Clock, **options: Any) -> dict[str, float]:
    """PrivDPO as a user gets it, teacher included, in a new home so that the reference is never cached."""

    def timed(name: str, what: str) -> Any:
        return patch.object(StageRun, name, clock.turn(what)(getattr(StageRun, name)))

    with tempfile.TemporaryDirectory() as home, timed("_score_reference", "reference"), timed("_step", "steps"):
        os.environ.update(common.environment(Path(home)))
        settings = {"epsilon": 1, "epochs": 1, "validation_pairs": 0, "learning_rate": 1e-6}
        # Both trainers must get the very same rows.
        settings |= {"drop_quoting_rows": False, "repeats": "separate"}
        privray.align(data, out=Path(home, "run"), model=model, **settings | options)
    return clock.figures


def main() -> None:
    restart_with_cpu_allocator()
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL, help=MODEL_HELP)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument(
        "--peers", nargs="+", default=["trl-1", "trl-2-grouped", "trl-8"], help=trl_peer.settings_for.__doc__
    )
    options = parser.parse_args()
    if options.model == "slice":
        # We skip some of the last layer. In one layer of two, that would flatter us.
        policy._OnlyWhereRead = lambda mlp: None
    table, raw = [], {}
    for dataset in options.datasets:
        raw[dataset] = rounds = []
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            model = by_turns({"model": partial(_prepare, dataset, options, folder)})["model"]
            for number in range(options.rounds):
                data = folder / f"{number}.jsonl"
                ours = partial(align, batch_size=options.batch_size)
                jobs = {
                    "related": partial(ours, data, model, related_batches=True),
                    "unrelated": partial(ours, folder / f"{number}-unrelated.jsonl", model),
                } | {
                    peer: partial(trl_peer.train, data, model, trl_peer.settings_for(peer, options.batch_size))
                    for peer in options.peers
                }
                rounds.append(by_turns(jobs))
                print(dataset, rounds[-1], file=sys.stderr, flush=True)
        table += [_row(dataset, name, rounds, options.batch_size * options.batches) for name in rounds[0]]
    common.report(table, raw, options.json)


def _row(dataset: str, name: str, rounds: list[dict[str, Any]], pairs: int) -> dict[str, str]:
    seconds = [{who: own["reference"] + own["steps"] for who, own in one.items()} for one in rounds]
    best = [min(time for who, time in one.items() if who.startswith("trl")) for one in seconds]
    return {
        "data": dataset,
        "trainer": name,
        "pairs a second": common.spread([pairs / one[name] for one in seconds]),
        "times TRL's best": common.spread([peer / one[name] for peer, one in zip(best, seconds, strict=True)]),
        "peak GiB, less imports": common.spread([one[name]["peak_memory_bytes"] / 2**30 for one in rounds]),
    }


if __name__ == "__main__":
    main()
