"""What the benchmarks share: the real command, the real data, and how figures are printed."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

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
    return {name: value for name, value in os.environ.items() if name != "PRIVRAY_LEDGER"} | {"PRIVRAY_HOME": str(home)}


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


def matmul_rate(device: str = "cpu", dtype: Any = None) -> float:
    """FLOPs a second of a large square product: the median of ten, as a long run would see it."""
    import torch

    size = 8192 if device == "cuda" else 2048
    a, b = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(2))
    out, seconds = torch.empty_like(a), []
    for _ in range(11):
        started = time.perf_counter()
        float(torch.mm(a, b, out=out)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / statistics.median(seconds[1:])


def forward_flops(config: Any, layer_weights: int, pairs: list[Any]) -> float:
    """Model FLOPs of one forward pass with each prompt run once, and logits for response tokens only."""
    total = 0.0
    for pair in pairs:
        prompt, responses = len(pair.prompt), [len(response) for response in pair.responses]
        seen = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in responses)
        total += 2 * pair.size * layer_weights + 2 * sum(responses) * config.vocab_size * config.hidden_size
        total += 4 * seen * config.hidden_size * config.num_hidden_layers
    return total


def spread(values: list[float], digits: int = 2) -> str:
    middle = f"{statistics.median(values):.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def report(rows: list[dict[str, Any]], raw: Any, path: Path | None) -> None:
    """A Markdown table, and the raw figures as JSON."""
    print("| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |")
    print(json.dumps(raw), flush=True)
    if path:
        path.write_text(json.dumps(raw, indent=2))
