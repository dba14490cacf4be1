"""What the guards on text cost each public set, and what an attacker reads from its release at ε = 0.01.

Each set is released with the guards off and on, with every vote of every person, which gives the attacker the most.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

from benchmarks import common
from tests import attackers
from tests.public_sets import SETS, release_of


def read_by_attackers(name: str, *, guarded: bool) -> tuple[int, list[tuple[int, int]]]:
    """Give the rows released, and each attack's right guesses and guesses."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        os.environ.update(common.environment(Path(folder, "home")))
        rows, winners = release_of(name, Path(folder), drop_quoting_rows=guarded)
    return len(rows), [attackers.score(attack, rows, winners) for attack in attackers.ATTACKS]


def in_words(scores: list[tuple[int, int]]) -> str:
    found = [
        f"{right:,} of {guesses:,} {attack.__name__.replace('_', ' ')}"
        for attack, (right, guesses) in zip(attackers.ATTACKS, scores, strict=True)
        if attackers.beats_chance(right, guesses)
    ]
    return "; ".join(found) or "chance"


def main() -> None:
    options = common.parser(__doc__).parse_args()
    raw, table = {}, []
    for name in SETS:
        (every, before), (kept, after) = raw[name] = [read_by_attackers(name, guarded=on) for on in (False, True)]
        table.append(
            {
                "Set": name,
                "Rows": f"{every:,}",
                "Left out": f"{every - kept:,} ({1 - kept / every:.1%})",
                "Read without the guards": in_words(before),
                "With them": in_words(after),
            }
        )
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
