import inspect
import os
import pickle
import pydoc
import re
import runpy
import subprocess
import sys
from functools import reduce
from pkgutil import resolve_name

import pytest

import privray
from privray.api import functions
from privray.api.commands import COMMANDS
from tests.helpers import ROOT, numbered

# mypy must refuse the marked lines, each for the reason given, and no other.
PROGRAM = """
from pathlib import Path

import privray
import privray.jobs

rows = [{"prompt": "p", "chosen": "a", "rejected": "b"}]
run = privray.align(Path("d"), model="m", out=Path("o"), epsilon=1, method="dp-sgd", seed=None)
steps: int = run["steps"]
privray.release(rows, epsilon=1, out="o", columns={"prompt": "q"})
privray.sweep(["a", Path("b")], model="m", out="o", epsilons="1,2", methods=["rr", "privdpo"], held_out=rows)
spent: float = privray.budget.create("a", unit="vote", epsilon=3)["spent_epsilon"]
state: str = privray.jobs.list()["jobs"][0]["status"]
scores: list[float] = privray.rewards(Path("r"))(["p"], ["c"])
privray.align("d", model="m", out="o", epsilom=1)  # call-arg
privray.align("d", out="o")  # call-arg
privray.align("d", model="m", out="o", epsilon="much")  # arg-type
privray.audit.votes("d", method="magic")  # arg-type
privray.token.create("t", role="root")  # arg-type
privray.federate.silo(3, coordinator="u", model="m", out="o")  # arg-type
run["stepz"]  # typeddict-item
privray.aling  # attr-defined
"""


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_function_shows_every_option_with_its_description_and_default(command):
    function = reduce(getattr, command.name.replace("-", "_").split(), privray)
    parameters, shown = inspect.signature(function).parameters, " ".join(inspect.getdoc(function).split())
    assert set(parameters) == {*command.fields(), *[*functions.KEYWORDS] * command.trains}
    for name, field in command.fields().items():
        assert parameters[name].default == (inspect.Parameter.empty if field.is_required() else field.default)
        assert len(field.description.split()) > 2 and f"{name}: {field.description}" in shown
    assert shown.count("(default: ") == sum(p.default is not p.empty for p in parameters.values())
    assert pickle.loads(pickle.dumps(function)) is function
    taken = next(iter(inspect.signature(resolve_name(command.function)).parameters.values())).annotation
    assert issubclass(command.options, taken)


def test_dir_and_help_list_the_functions():
    assert {name.split()[0].replace("-", "_") for name in COMMANDS} <= set(dir(privray))
    assert "fixes shuffling" in pydoc.render_doc(privray.align)
    for group, member in ((privray.budget, "create"), (privray.jobs, "status")):
        assert member in dir(group) and f"{member}(" in pydoc.render_doc(group, renderer=pydoc.plaintext)


def test_arguments_go_by_position_or_by_name_and_none_is_the_default():
    assert privray.plan(rows=100, epsilon=1) == privray.plan(rows=100, epsilon=1, method=None, sft=None)
    assert privray.inspect(data=numbered(3), ties=None)["pairs"] == 3
    for call, cause in (
        (lambda: privray.plan(epsilon=1), "rows is required"),
        (lambda: privray.align("d", out="o"), "model is required"),
        (lambda: privray.plan(rows=100, epsilon=1, epsilom=1), "^epsilom is not an option"),
    ):
        with pytest.raises(privray.InputError, match=cause):
            call()
    with pytest.raises(TypeError, match="positional"):
        privray.plan("votes.jsonl", 1)


@pytest.mark.parametrize("first", ["import privray.jobs.steps", "from privray.jobs import stop", "import privray"])
def test_no_module_hides_a_public_function(first):
    check = """
import inspect, pkgutil, privray, privray.jobs.submit
assert all(inspect.isfunction(getattr(privray.jobs, name)) for name in ("list", "status", "logs", "stop"))
for package in (privray, privray.jobs):
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & {*package.__all__} - {"jobs"}
"""
    subprocess.run([sys.executable, "-c", first + check], check=True)


def test_the_stub_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_stub.py"))
    is_current = script["STUB"].read_text(encoding="utf-8") == script["stub"]()
    assert is_current, "run `python scripts/write_stub.py`"


def test_mypy_checks_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    mypy = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    said = subprocess.run(mypy, cwd=tmp_path, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True)
    marked = [(str(n), line.split("# ")[1]) for n, line in enumerate(PROGRAM.split("\n"), start=1) if "# " in line]
    assert re.findall(r":(\d+): error: .*\[([\w-]+)\]$", said.stdout, re.MULTILINE) == marked, said.stdout
