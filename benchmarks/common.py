"""What the benchmarks share: the real command, the real data, and how figures are printed."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from privray.data.files.sources import find_files
from privray.data.pairs import Comparison, Skip, Vote
from privray.data.reader import Reader

DATA = Path(os.environ.get("PRIVRAY_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--json", type=Path, help="also write the figures to this file")
    return made


def preference_files(pattern: str) -> list[str]:
    files = sorted(map(str, (DATA / "preferences").glob(pattern)))
    if not files:
        sys.exit(f"skipped: {DATA}/preferences has no {pattern}; set PRIVRAY_TEST_DATA")
    return files


def command(*words: Any) -> list[str]:
    return [sys.executable, "-m", "privray", *map(str, words), "--json"]


def environment(home: Path) -> dict[str, str]:
    return dict(os.environ, PRIVRAY_HOME=str(home), PRIVRAY_LEDGER="")


def run_json(words: list[str], env: dict[str, str] | None = None) -> dict[str, Any]:
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def privray(home: Path, *words: Any) -> dict[str, Any]:
    return run_json(command(*words), environment(home))


def write_jsonl(path: Path, rows: Any) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def real_pairs(pattern: str) -> list[tuple[Comparison, Vote]]:
    files = find_files(preference_files(pattern))
    reader = Reader.detect(files)
    return [entry.outcome for file in files for entry in reader.read(file) if not isinstance(entry.outcome, Skip)]


def in_text_order(outcomes: list[tuple[Comparison, Vote]]) -> list[tuple[Comparison, Vote]]:
    return sorted(outcomes, key=lambda own: (own[0].prompt, own[0].first, own[0].second))


def as_row(comparison: Comparison, vote: Vote) -> dict[str, Any]:
    """In TRL's conversational shape, trimmed as PrivRay trims, so that both trainers get the same tokens."""
    sides = (comparison.first, comparison.second)[:: -1 if vote == Vote.SECOND else 1]
    chosen, rejected = ([{"role": "assistant", "content": side.strip()}] for side in sides)
    prompt = [{"role": role, "content": content.strip()} for role, content in comparison.prompt]
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def measure(home: Path, *words: Any) -> dict[str, float]:
    """A command's seconds, and the peak of all its processes' memory, with shared pages counted once."""
    started, peak, driver = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command(*words), env=environment(home), stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
                # The kernel's own mark misses no moment between two looks.
                status = Path(f"/proc/{process.pid}/status").read_text()
                driver = max([driver, *(1024 * int(size) for size in re.findall(r"VmHWM:\s+(\d+)", status))])
            with suppress(psutil.TimeoutExpired):
                process.wait(min(1, 0.05 + (time.perf_counter() - started) / 20))
        if process.returncode:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return {"seconds": time.perf_counter() - started, "peak_memory_bytes": peak, "driver_bytes": driver}


def trainer_figures(run: Path, batch_size: int) -> dict[str, float]:
    """The seconds of a run's reference pass and steps, and its worker's peak memory."""
    steps = read_jsonl(run / "metrics.jsonl")
    seconds = steps[0]["reference_seconds"] + sum(batch_size / step["pairs_per_second"] for step in steps)
    return {"seconds": seconds, "peak_memory_bytes": steps[-1]["peak_memory_bytes"]}


def spread(values: list[float], digits: int = 2) -> str:
    middle = f"{statistics.median(values):.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def in_percent(values: NDArray[np.float64], groups: NDArray[np.int64]) -> str:
    """The mean, and its 95% interval by a bootstrap that draws whole groups."""
    sums, sizes = np.bincount(groups, values), np.bincount(groups)
    drawn = np.random.default_rng(0).integers(len(sums), size=(2000, len(sums)))
    low, high = 100 * np.quantile(sums[drawn].sum(axis=1) / sizes[drawn].sum(axis=1), [0.025, 0.975])
    return f"{100 * values.mean():.1f} ({low:.1f} to {high:.1f})"


def report(rows: list[dict[str, Any]], raw: Any, path: Path | None) -> None:
    """A Markdown table, and the raw figures as JSON."""
    print("| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |")
    print(json.dumps(raw), flush=True)
    if path:
        path.write_text(json.dumps(raw, indent=2))
