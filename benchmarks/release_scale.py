"""Time and memory of `privray release` on 1 KB pairs, Ray's processes included, and of the quick commands."""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import common


def kilobyte_pairs(count: int, characters: int = 328) -> Iterator[dict[str, str]]:
    """No stretch of the text comes twice, or the guards would leave rows out and the release would have less to do."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(20_000)]

    def texts() -> Iterator[str]:
        while True:
            text = " ".join(rng.choices(words, k=100_000))
            yield from (text[at : at + characters].strip() for at in range(0, len(text) - characters, characters))

    made = texts()
    return ({key: next(made) for key in ("prompt", "chosen", "rejected")} for _ in range(count))


def kilobyte_thumbs(count: int) -> Iterator[dict[str, Any]]:
    for number, row in enumerate(kilobyte_pairs(count)):
        yield {"prompt": row["prompt"], "completion": row["chosen"] + row["rejected"], "label": number % 3 > 0}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--characters", type=int, default=328, help="of a prompt, and of each response")
    parser.add_argument("--thumbs", action="store_true", help="release thumbs of the same size instead")
    parser.add_argument(
        "--against", type=Path, help="another checkout of PrivRay, which releases the same file by turns"
    )
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    checkouts = {"": Path.cwd()} | ({", the other": options.against} if options.against else {})
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "privray", "--help"], check=True, capture_output=True)
    raw = {"--help": {"seconds": time.perf_counter() - started, "peak_memory_bytes": 0, "driver_bytes": 0}}
    for count in options.pairs:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            rows = kilobyte_thumbs(count) if options.thumbs else kilobyte_pairs(count, options.characters)
            data = common.write_jsonl(folder / "pairs.jsonl", rows)
            # Or the kernel would still be writing the input out while the command is timed.
            os.sync()
            if count <= 1000:
                raw[f"inspect {count:,}"] = common.measure(folder, "inspect", data)
            for turn, (which, checkout) in itertools.product(range(options.rounds), checkouts.items()):
                with tempfile.TemporaryDirectory() as home, contextlib.chdir(checkout):
                    words = ("release", data, "--epsilon", 1, "--out", Path(home, "out"))
                    run = common.measure(Path(home, "home"), *words)
                    run["released"] = json.loads(Path(home, "out/receipt.json").read_bytes())["parameters"]["pairs"]
                    raw[f"release {count:,}, round {turn + 1}{which}"] = run
    table = [
        {
            "command": name,
            "rows released": f"{run.get('released', 0):,}",
            "seconds": f"{run['seconds']:.2f}",
            "peak GiB": f"{run['peak_memory_bytes'] / 2**30:.2f}",
            "driver's GiB": f"{run['driver_bytes'] / 2**30:.2f}",
        }
        for name, run in raw.items()
    ]
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
