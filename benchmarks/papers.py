"""The two papers' comparisons at a laptop's size: cut the data, submit the spec, and print its table.

The pairs are the shortest, to save time. Held-out ones are a random part of the same cut, as the audits need.
"""

import os
import random
from pathlib import Path
from typing import Any

import privray
from benchmarks import common
from privray.data.pairs import Vote
from privray.reports.findings import tables

JOBS = Path(__file__).parents[1] / "jobs"


def shortest(pattern: str, count: int) -> list[dict[str, Any]]:
    """One random vote on each pair, less ties, in a random order."""
    rng, votes = random.Random(0), [vote for vote in common.real_pairs(pattern) if vote[1] != Vote.TIE]
    one_each = dict(rng.sample(votes, len(votes)))
    texts = sorted(one_each, key=lambda text: len(text.first + text.second) + sum(len(t) for _, t in text.prompt) / 3)
    return [common.as_row(text, one_each[text]) for text in rng.sample(texts[:count], count)]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("paper", choices=["privdpo", "dpprefsyn"])
    parser.add_argument("--folder", type=Path, default=Path("runs/papers"), help="a stopped run goes on from here")
    parser.add_argument("--judge", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--set", action="append", default=[], help="as for `privray submit`")
    options = parser.parse_args()
    (folder := options.folder.resolve() / options.paper).mkdir(parents=True, exist_ok=True)
    os.environ.update(common.environment(folder / "home"))
    rows, held = (shortest("ukp*", 1100), 300) if options.paper == "privdpo" else (shortest("hh_*", 900), 300)
    settings = {"out": folder / "sweep", "data": folder / "train.jsonl", "held_out": folder / "held-out.jsonl"}
    if not settings["data"].exists():
        common.write_jsonl(settings["held_out"], rows[:held])
        common.write_jsonl(settings["data"], rows[held:])
    if options.paper == "dpprefsyn":
        settings |= {"prompts": common.DATA / "prompts/alpaca_5000.json.gz", "judge": options.judge}
    overrides = [*(f"{name}={value}" for name, value in settings.items()), *options.set]
    [result] = privray.submit(JOBS / f"table-{options.paper}-laptop.yaml", set=overrides)["steps"]
    for table in tables("sweep", result):
        if table.headings and not table.is_detail:
            common.report([dict(zip(table.headings, row, strict=True)) for row in table.rows], table.title, None)
    common.report([{"report": result["owner_report"]}], result["measured"], options.json)


if __name__ == "__main__":
    main()
