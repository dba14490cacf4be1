import os
import subprocess
import sys

import pytest

from tests.helpers import SAMPLE


@pytest.mark.slow
def test_openmp_spins_briefly_by_the_time_that_a_command_loads_it(tiny_model, tmp_path):
    words = ["align", SAMPLE, "--model", tiny_model, "--epsilon", "1", "--max-steps", "1", "--out", tmp_path / "run"]
    variables = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    done = subprocess.run(
        [sys.executable, "-m", "privray", *words],
        env=variables | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert {line.split()[-1] for line in done.stderr.splitlines() if "GOMP_SPINCOUNT" in line} == {"'1000'"}
