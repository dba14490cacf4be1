"""How torch's threads wait for each other on a CPU. OpenMP reads this once, as torch is imported."""

import os

# By default a thread spins for milliseconds. If another program has a core, it then holds up the very thread that
# it waits for, and a step takes up to twenty times as long. A short spin is as quick on an idle machine.
_SPIN, _SHORT = "GOMP_SPINCOUNT", "1000"


def spin_briefly() -> None:
    os.environ.setdefault(_SPIN, _SHORT)


def thread_variables(count: float) -> dict[str, str]:
    """For a worker that has this many cores. Ray would give it one thread."""
    return {"OMP_NUM_THREADS": str(max(1, int(count))), _SPIN: os.environ.get(_SPIN, _SHORT)}
