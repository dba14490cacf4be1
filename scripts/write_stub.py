"""Write privray/__init__.pyi, from which type checkers and editors learn the functions that are built at run time.

Run it after changing an option, a command or a result's keys: `python scripts/write_stub.py`.
"""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, Union, get_args, get_origin, is_typeddict

import privray
from privray.api.commands import COMMANDS, GROUPS
from privray.api.functions import Dataset, LoadedModel, public
from privray.workflows.align.peft_settings import PeftConfig

PACKAGE = Path(privray.__file__).parent
STUB = PACKAGE / "__init__.pyi"
_HEAD = f"""\
# Written by scripts/write_stub.py from the table of commands. Do not edit.
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, type_check_only

from privray.mechanisms.votes.collection import randomize_vote
from privray.runtime.errors import BudgetError, InputError, PrivRayError
{{results}}

__version__: str
__all__ = {privray.__all__}
"""


def _spelt(kind: Any) -> str:
    # Before Python 3.14, a union with a Literal prints as Optional[…].
    parts = get_args(kind) if get_origin(kind) is Union else [kind]
    text = " | ".join("None" if part is type(None) else _unqualified(part) for part in parts)
    return text.replace(_unqualified(Dataset), "Dataset")


def _unqualified(kind: Any) -> str:
    return re.sub(r"\b(?:\w+\.)+(?=[A-Z])", "", inspect.formatannotation(kind))


def _function(function: Callable[..., Any]) -> str:
    signature, words = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        words.append(f"{parameter.name}: {_spelt(parameter.annotation)}{default}")
    docstring = textwrap.indent(f'"""{function.__doc__}\n"""', " " * 4)
    return f"def {function.__name__}({', '.join(words)}) -> {_spelt(signature.return_annotation)}:\n{docstring}\n"


def _group(name: str) -> str:
    members = [f"@staticmethod\n{_function(getattr(public(name), member))}" for member in public(name).__all__]
    return f"class {name}:\n" + textwrap.indent("\n".join([f'"""{public(name).__doc__}"""', *members]), " " * 4)


def _copied(file: str) -> str:
    """Copy a module's functions and classes with no bodies. An import would lead a type checker through torch."""

    def bare(node: Any) -> Any:
        members = node.body if isinstance(node, ast.ClassDef) else []
        inner = [bare(part) for part in members if isinstance(part, ast.FunctionDef) and part.name != "__init__"]
        node.body = node.body[: bool(ast.get_docstring(node))] + inner or [ast.Expr(ast.Constant(...))]
        return node

    nodes = ast.parse((PACKAGE / file).read_text(encoding="utf-8")).body
    texts = [ast.unparse(bare(node)) for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    return "\n".join(f"@type_check_only\n{text}" if text.startswith("class") else text for text in texts)


def _protocols() -> list[str]:
    """Copy the types of users' own objects, whose modules would lead a type checker on through the whole package."""
    tables = get_args(Dataset)
    classes = [f"@type_check_only\n{inspect.getsource(kind)}" for kind in (*tables, LoadedModel, PeftConfig)]
    return [*classes, f"Dataset: TypeAlias = {' | '.join(kind.__name__ for kind in tables)}\n"]


def stub() -> str:
    results = {command.result for command in COMMANDS.values() if is_typeddict(command.result)}
    imports = "\n".join(f"from {result.__module__} import {result.__name__}" for result in results)
    functions = [_function(public(name)) for name in COMMANDS if " " not in name]
    copies = map(_copied, ["api/rewards.py", "models/trl_tokens.py"])
    text = "\n".join([_HEAD.replace("{results}", imports), *_protocols(), *functions, *map(_group, GROUPS), *copies])
    for action in (["check", "--select", "I", "--fix-only"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *action, "--quiet", "--stdin-filename", str(STUB)]
        text = subprocess.check_output(ruff, input=text, encoding="utf-8", cwd=PACKAGE.parent)
    return text


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
