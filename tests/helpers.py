import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from privray.data.files.sources import find_files
from privray.data.pairs import Skip, Vote
from privray.data.reader import Reader
from privray.privacy.coins import Coins
from privray.workflows.align import workflow as align
from privray.workflows.align.options import AlignOptions
from privray.workflows.release import workflow as release
from privray.workflows.release.options import ReleaseOptions
from privray.workflows.synth import workflow as synth
from privray.workflows.synth.options import SynthOptions

ROOT = Path(__file__).parents[1]
SAMPLE, HELD_OUT = ROOT / "examples/help_desk.jsonl", ROOT / "examples/help_desk_held_out.jsonl"
_DATA = Path(os.environ.get("PRIVRAY_TEST_DATA") or ROOT.parent / "shared" / "data")


def real_data(pattern):
    files = sorted(_DATA.glob(pattern))
    if not files:
        pytest.skip(f"the public test data is not at {_DATA}; set PRIVRAY_TEST_DATA")
    return files


def slow(*values):
    """A case that `make test-slow` runs, of a test whose other cases `make test` does."""
    return pytest.param(*values, marks=pytest.mark.slow)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def numbered(count):
    """Pairs whose true winner starts with "good"."""
    return [{"prompt": f"question {n}", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(count)]


def as_thumbs(rows, down_every=5):
    """One response of each pair: mostly the winner, with its thumb up."""
    labels = [n % down_every > 0 for n in range(len(rows))]
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if up else "rejected"], "label": up}
        for row, up in zip(rows, labels, strict=True)
    ]


def swapped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


def chat(*turns):
    """Messages that alternate from the user."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def outcomes(path, **options):
    """Each row as (prompt, winner, loser), as (prompt, "tie", {both}), or as the reason it was skipped."""
    files = find_files([str(path)])
    reader, found = Reader.detect(files, **options), []
    for entry in (entry for file in files for entry in reader.read(file)):
        if isinstance(entry.outcome, Skip):
            found.append(entry.outcome.reason)
            continue
        (prompt, first, second, _), vote = entry.outcome
        sides = {
            Vote.FIRST: (first, second),
            Vote.SECOND: (second, first),
            Vote.TIE: ("tie", {first, second}),
        }
        found.append((prompt, *sides[vote]))
    return found


def released(folder):
    return [row for part in sorted(Path(folder).glob("pairs/*.parquet")) for row in pq.read_table(part).to_pylist()]


def release_with(key, data, out, **options):
    return release.run(ReleaseOptions.parse(data=data, out=out, **options), Coins(key))


def align_with(key, data, out, **options):
    return align.run(AlignOptions.parse(data=data, out=out, **options), Coins(key))


def synth_with(key, data, out, **options):
    return synth.run(SynthOptions.parse(data=data, out=out, **options), Coins(key))


def write_prompts(path, count):
    path.write_text("".join(f"public question {n}\n" for n in range(count)))
    return path


def command(*words):
    return [sys.executable, "-m", "privray", *map(str, words)]


def run_command(*words):
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=900)


def files_holding(folder, *texts):
    """Looks inside Parquet's compression too."""

    def content(path):
        return str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()

    return [path for path in folder.rglob("*") if path.is_file() and any(t.encode() in content(path) for t in texts)]


def actors(name, under=None):
    """The live processes of one of synthesis's pools, among this process's descendants or those of `under`."""
    import psutil

    found = []
    for process in psutil.Process(under).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (f"({name})" in "".join(process.cmdline()))
    return found


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.1)
    return result


def people(count, each=1):
    """`numbered` pairs with ids, from people who gave `each`."""
    return [row | {"id": n, "who": f"p{n // each}"} for n, row in enumerate(numbered(count))]


def winners(folder):
    return {" ".join(row["prompt"].split()): row["chosen"].strip() for row in released(folder)}


def spent():
    import privray

    return sum(account["spent_epsilon"] for account in privray.budget.list()["accounts"])


class Crash(BaseException):
    """Stands for a kill: nothing in PrivRay catches it."""


@contextmanager
def crashing(owner, name, *, after=True, on_call=1):
    """The block must reach this call, and crashes just after it, or in its place."""
    real, calls = getattr(owner, name), []

    def crash(*given, **more):
        calls.append(None)
        result = real(*given, **more) if after or len(calls) < on_call else None
        if len(calls) == on_call:
            raise Crash
        return result

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, name, crash)
        yield


def sentence(rng, words=8):
    """Made-up words, so that no two sentences share any."""
    return " ".join("".join(rng.choices("bcdfghklmnprstaeiou", k=7)) for _ in range(words)).capitalize() + "."


def sentences(count, seed=0):
    """Pairs of made-up sentences."""
    rng = random.Random(seed)
    return [{"prompt": sentence(rng), "chosen": sentence(rng), "rejected": sentence(rng)} for _ in range(count)]


@contextmanager
def unrecorded():
    """The ledger and the owner's folder forget what the block did, so that another world's run can follow it."""
    import privray

    home = Path(os.environ["PRIVRAY_HOME"])
    if not privray.budget.list()["accounts"]:
        privray.budget.create("team", unit="vote", epsilon=100, delta=0.01)
    with tempfile.TemporaryDirectory() as folder:
        backup = shutil.copytree(home, Path(folder, "home"))
        yield
        shutil.rmtree(home)
        shutil.copytree(backup, home)
