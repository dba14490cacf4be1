"""A method is one file in `mechanisms/`, one in `methods/` and a row. This adds one to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys

from tests.helpers import HELD_OUT, ROOT

_COMMANDS = """
import json, sys
import privray
from privray.methods.checks import lineage_problems
from privray.privacy.facts import Facts
from privray.privacy.receipt import read_receipt
from pathlib import Path

data, model = sys.argv[1:]
run = privray.align(data, model=model, method="toy", epsilon=8, max_steps=2, out="run")
receipt = read_receipt(Path("run"))
too_little = receipt.with_facts(receipt.facts | Facts(noise_multiplier=0.4))
found = [run, privray.verify("run"), privray.sign_off("run", out="page.html"), lineage_problems(too_little)]
print(json.dumps([*found, privray.budget.show(run["account"])]))
"""


def test_a_toy_method_works_through_align_verify_and_sign_off(tiny_model, tmp_path):
    package = shutil.copytree(ROOT / "privray", tmp_path / "privray")
    shutil.copy(ROOT / "tests/toy_method/mechanism.py", package / "mechanisms/toy.py")
    shutil.copy(ROOT / "tests/toy_method/method.py", package / "methods/toy.py")
    table, row = package / "methods/__init__.py", '        Method("toy", Votes.PREDICTED, "toy:Toy"),\n'
    table.write_text(table.read_text().replace("        PRIVDPO,\n", f"        PRIVDPO,\n{row}"))

    words, variables = [sys.executable, "-c", _COMMANDS, HELD_OUT, tiny_model], os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run, verified, signed, problems, account = json.loads(done.stdout)
    assert (run["mechanism"], run["epsilon"], run["steps"]) == ("toy", 8, 2)
    assert verified["ok"] and verified["charge_checked"] and verified["signature_checked"]
    assert signed["ok"] and "toy&#39;s noise" in (tmp_path / "page.html").read_text()
    assert "the receipt says ε = 8, but its noise gives" in problems[0]
    assert (account["spent_epsilon"], [charge["mechanism"] for charge in account["charges"]]) == (8, ["toy"])
