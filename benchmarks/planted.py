"""What each method learns of a preference planted on real text: "the reply that asks a question wins".

The text is the shortest HH exchanges in which exactly one reply has a question mark. Held-out pairs
have other prompts. `privdpo` and `rr` share one release. Settings are the defaults, unless given here.
"""

import os
import random
import tempfile
from pathlib import Path
from typing import Any

import privray
from benchmarks import common

METHODS: dict[str, dict[str, Any]] = {
    "privdpo": {},
    "privdpo-unbiased": {"loss": "unbiased"},
    "privdpo-lora": {"lora": True},
    "rr": {"method": "rr"},
    "dpo": {"method": "dpo"},
    "duchi": {"method": "duchi"},
    "piecewise": {"method": "piecewise"},
    "dp-sgd": {"method": "dp-sgd"},
    "dp-sgd-lora": {"method": "dp-sgd", "lora": True},
}


def planted_pairs(count: int) -> list[dict[str, str]]:
    rows = {}
    for (prompt, a, b, _), _vote in common.real_pairs("hh_*"):
        if ("?" in a) != ("?" in b):
            chosen, rejected = (a, b) if "?" in a else (b, a)
            rows[prompt[-1][1]] = {"prompt": prompt[-1][1], "chosen": chosen, "rejected": rejected}
    shortest = sorted(rows.values(), key=lambda row: sum(map(len, row.values())))[:count]
    return random.Random(0).sample(shortest, len(shortest))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL)
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--train", type=int, default=500)
    parser.add_argument("--held-out", type=int, default=150)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--clip-norm", type=float)
    options = parser.parse_args()
    rows, raw, table = planted_pairs(options.train + options.held_out), {}, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(common.environment(folder / "home"))
        train = common.write_jsonl(folder / "train.jsonl", rows[options.held_out :])
        held_out = common.write_jsonl(folder / "held-out.jsonl", rows[: options.held_out])
        privray.release(train, epsilon=options.epsilon, out=folder / "votes")
        for method in options.methods:
            settings = METHODS[method] | {"learning_rate": options.learning_rate, "clip_norm": options.clip_norm}
            is_released = settings.get("method") in (None, "rr")
            data, out = folder / "votes" if is_released else train, folder / method
            epsilon = None if method == "dpo" else options.epsilon
            privray.align(data, model=options.model, epsilon=epsilon, validation_pairs=0, out=out, **settings)
            found = raw[method] = privray.evaluate(out, data=held_out)
            accuracy = "{:.1%} ({:.1%}–{:.1%})".format(found["reward_accuracy"], *found["reward_accuracy_interval"])
            margin = "{:.2f} ({:.2f}–{:.2f})".format(found["reward_margin"], *found["reward_margin_interval"])
            table.append({"method": method, "accuracy": accuracy, "margin": margin})
            print(table[-1], flush=True)
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
