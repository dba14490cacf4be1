"""Seconds from starting the process to the start of the first step, beside a bare Ray Train script."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import common
from privray.models.source import find_model


def seconds_until_phases(words: list[str], home: Path) -> dict[str, float]:
    """When each phase's progress bar first shows."""
    started, seen, said = time.perf_counter(), {}, b""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(words, env=common.environment(home), **pipes) as process:
        while chunk := process.stderr.read(4096):
            said += chunk
            for phase in ("reference", "dpo"):
                if f"{phase}:".encode() in said:
                    seen.setdefault(phase, time.perf_counter() - started)
    if process.returncode:
        sys.exit(said.decode()[-3000:])
    return seen


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    bare = [sys.executable, "-m", "benchmarks.bare_ray_train", str(find_model(options.model).folder)]
    flags = ["--model", options.model, "--epsilon", 1, "--max-steps", 1, "--batch-size", 1, "--validation-pairs", 0]
    raw: dict[str, list[float]] = {"bare Ray Train": [], "privray, reference pass": [], "privray, first step": []}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            raw["bare Ray Train"].append(seconds_until_phases(bare, Path(folder))["dpo"])
            words = common.command("align", *common.preference_files("hh_*base*"), "--out", f"{folder}/run", *flags)
            seen = seconds_until_phases(words, Path(folder))
            raw["privray, reference pass"].append(seen["reference"])
            raw["privray, first step"].append(seen["dpo"])
    common.report([{"start of": name, "seconds": common.spread(raw[name], 1)} for name in raw], raw, options.json)


if __name__ == "__main__":
    main()
