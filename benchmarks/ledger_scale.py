"""Whether `release`, `verify` and `/metrics` slow down as a ledger's charges grow, or the rows that it knows.

Every charge is on the very data that is released, and has an ε of its own. The other rows are those of ten more
charges. The calls are made in this process, by turns, so that starting Python hides no difference.
"""

import contextlib
import io
import itertools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sql
from fastapi.testclient import TestClient

import privray
from benchmarks import common
from privray.ledger import tables, totals
from privray.ledger.database import Database
from privray.ledger.datasets import Contents
from privray.ledger.store import Ledger
from privray.ledger.tokens import digest
from privray.privacy.guarantee import Guarantee, Unit
from privray.serving.applications import Access, BudgetRoutes

ROWS = [{"prompt": f"question {n}", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(200)]


def fill(ledger: str, count: int) -> None:
    """With copies of its one charge, and their history."""
    with Database(ledger, create=False, pooled=False).transaction(write=True) as db:
        [first] = db.execute(sql.select(tables.charges)).mappings()
        shared = {name: value for name, value in first.items() if name != "number"}
        own = ({"id": f"copy-{n}", "idempotency_key": f"copy-{n}", "epsilon": f"0.1{n:07d}"} for n in range(1, count))
        db.execute(tables.charges.insert(), copies := [shared | one for one in own])
        event = {"time": first["created"], "event": "committed", "actor": "direct", "account": first["account"]}
        db.execute(tables.history.insert(), [event | {"charge": copy["id"]} for copy in copies])
        totals.rebuild(db)


def add_rows(location: str, count: int) -> None:
    ledger, rng = Ledger(location), np.random.default_rng(0)
    for name in map(str, range(10 if count else 0)):
        ledger.list_data(Contents(rng.integers(2**64, size=count // 10, dtype=np.uint64)), text_digest=name.encode())
        paying = {"account": "team", "text_digest": name.encode(), "idempotency_key": name}
        ledger.commit(
            ledger.reserve(Guarantee(Unit.VOTE, Decimal(1), Decimal(0)), mechanism="m", output="o", **paying).id
        )


def calls(home: Path, count: int, rows: int) -> dict[str, Callable[[], Any]]:
    os.environ["PRIVRAY_HOME"], ledger = str(home), str(home / "ledger.sqlite")
    outs: Iterator[Path] = (home / f"out-{n}" for n in itertools.count())
    privray.budget.create("team", unit="vote", epsilon=1e6)
    privray.release(ROWS, epsilon=1, account="team", out=(first := next(outs)))
    fill(ledger, count)
    add_rows(ledger, rows)
    app = BudgetRoutes(Access(ledger, digest("token"), None)).__serve_build_asgi_app__()
    app.state.models = _NoModels()
    http = TestClient(app, headers={"Authorization": "Bearer token"})
    new = ({"prompt": f"new {n}", "chosen": f"a {n}", "rejected": f"b {n}"} for n in itertools.count())
    return {
        "release, of new rows": lambda: privray.release(
            [next(new) for _ in ROWS], epsilon=1, account="team", out=next(outs)
        ),
        "release --fresh-coins": lambda: privray.release(ROWS, epsilon=1, fresh_coins=True, out=next(outs)),
        "release --extend": lambda: privray.release([*ROWS, next(new)], extend=first, out=next(outs)),
        "verify": lambda: privray.verify(first),
        "/metrics": lambda: http.get("/metrics").raise_for_status(),
    }


class _NoModels:
    async def metrics(self) -> bytes:
        return b""


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--charges", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    os.environ.pop("PRIVRAY_LEDGER", None)
    sizes = {
        "100 charges": (100, 0),
        f"{options.charges:,} charges": (options.charges, 0),
        f"{options.rows:,} rows": (100, options.rows),
    }
    seen: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        each = {size: calls(Path(folder, size), *counts) for size, counts in sizes.items()}
        for _, name, size in itertools.product(range(options.repeats + 1), each["100 charges"], each):
            os.environ["PRIVRAY_HOME"], began = str(Path(folder, size)), time.process_time()
            each[size][name]()
            seen[name][size].append(1000 * (time.process_time() - began))

    rows = []
    for name, times in seen.items():
        # The first of each pays for imports.
        medians = {size: statistics.median(own[1:]) for size, own in times.items()}
        figures = {size: f"{ms:.1f} ms, {ms / medians['100 charges']:.2f}" for size, ms in medians.items()}
        rows.append({"Call": name, **figures})
    common.report(rows, seen, options.json)


if __name__ == "__main__":
    main()
