"""`privray align` and a script for TRL's DPOTrainer, each timed from start to exit on all cores, on the same HH pairs.

A quarter second in which a command uses under 1.3 cores counts as serial.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from benchmarks import common


def timed(name: str, words: list[Any], folder: Path) -> dict[str, Any]:
    began, serial = time.monotonic(), 0.0
    process = psutil.Popen(list(map(str, words)), env=common.environment(folder), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            serial += 0.25 * (process.cpu_percent(0.25) < 130)
    if process.returncode:
        sys.exit(f"{name} exited with {process.returncode}")
    return {"Trainer": name, "Seconds": round(time.monotonic() - began), "Serial seconds": round(serial)}


def train_with_trl(data: Path, model: str) -> None:
    from benchmarks import trl_peer

    untimed: Any = SimpleNamespace(turn=lambda _: nullcontext(), figures={})
    trl_peer.train(data, model, trl_peer.settings_for("trl-1", 8), untimed)


def write_pairs(file: Path, model: str, count: int) -> None:
    from benchmarks.against_trl import sample
    from privray.models.source import find_model
    from privray.models.tokenizing import PairEncoder, load_tokenizer

    encoder = PairEncoder(load_tokenizer(find_model(model)), 1024)
    common.write_jsonl(file, sample(common.real_pairs("hh_*"), count, encoder))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL)
    parser.add_argument("--pairs", type=int, default=48)
    parser.add_argument("--trl-on", type=Path, help="only train on this file with TRL, in this process")
    options = parser.parse_args()
    if options.trl_on:
        train_with_trl(options.trl_on, options.model)
        return
    with tempfile.TemporaryDirectory() as name:
        write_pairs(data := Path(name, "pairs.jsonl"), options.model, options.pairs)
        # Both trainers get the very same rows, and hold none out. So few votes need a large ε not to be hopeless.
        flags = "--epsilon 4 --epochs 1 --batch-size 8 --validation-pairs 0 --no-drop-quoting-rows --repeats separate"
        ours = common.command("align", data, "--model", options.model, "--out", Path(name, "run"), *flags.split())
        theirs = [sys.executable, "-m", __spec__.name, "--model", options.model, "--trl-on", data]
        rows = [timed(who, words, Path(name, "home")) for who, words in (("align", ours), ("TRL", theirs))]
    common.report(rows, rows, options.json)


if __name__ == "__main__":
    main()
