"""Write the manual's pages on commands, the Python API, job specs and HTTP routes, from the code.

`make docs` runs it. Run it after changing an option, a command or a route: `python scripts/write_reference.py`.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, is_typeddict

from fastapi import FastAPI
from fastapi.security import HTTPBearer

import privray
from privray.api.commands import COMMANDS
from privray.artifacts.specs import FORMAT_VERSION
from privray.cli.main import flag_help, spelling, usage
from privray.serving import budget, site
from privray.serving.models import routes
from privray.serving.web import MAX_BODY_BYTES
from privray.workflows.commands import Command
from privray.workflows.options import ReadingOptions, sentence

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference"
_NOTICE = "<!-- Written by scripts/write_reference.py from the code. Do not edit. -->"


def _table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _prose(text: str) -> str:
    """Help is plain text, in which Markdown must find no link or tag."""
    return re.sub(r"`[^`]*`|([\[\]<*])", lambda found: f"\\{found[1]}" if found[1] else found[0], text)


def _link(command: Command, page: str = "") -> str:
    return f"[`{command.name}`]({page}#{command.name.replace(' ', '-')})"


def _flags(fields: dict[str, Any], first: str | None = None) -> str:
    def row(key: str, field: Any) -> list[str]:
        # Some renderers keep the backslash of an escaped bar in code.
        spelt = "`, `".join(spelling(key, field, key == first).replace(", ", "|").split("|"))
        return [f"`{spelt}`", _prose(flag_help(field, key == first))]

    return _table(["Option", "What it does"], (row(*item) for item in fields.items()))


def commands() -> Iterator[str]:
    shared = ReadingOptions.model_fields
    yield "# Commands"
    yield (
        "`privray COMMAND --help` prints the same text. Every command also takes `--json`, which prints the result as "
        "one JSON object on stdout. Progress goes to stderr."
    )
    yield _table(["Command", "What it does"], ([_link(one), one.purpose] for one in COMMANDS.values()))
    for command in COMMANDS.values():
        fields = command.fields()
        own = {
            key: field
            for key, field in fields.items()
            if key not in shared or field.description != shared[key].description
        }
        yield from (f"## {command.name}", sentence(command.purpose), f"```text\n{usage(command)}\n```")
        yield _flags(own, command.first)
        if own != fields:
            yield "It also takes the options for [reading data](#reading-data)."
    yield from ("## Reading data", "Commands that read preference data share these.", _flags(shared))
    yield "## Exit codes"
    errors = sorted((privray.PrivRayError, privray.InputError, privray.BudgetError), key=lambda error: error.exit_code)
    rows = ([str(error.exit_code), f"`privray.{error.__name__}`", inspect.getdoc(error)] for error in errors)
    yield _table(["Code", "In Python", "Meaning"], [["0", "", "The command succeeded."], *rows])


def _python_command(command: Command) -> Iterator[str]:
    name, fields = "privray." + command.name.replace("-", "_").replace(" ", "."), command.fields()
    keywords = [f"{key}=..." for key, field in fields.items() if field.is_required() and key != command.first]
    optional = any(not field.is_required() for key, field in fields.items() if key != command.first)
    words = [*filter(None, [command.first]), *keywords, *["**options"] * optional]
    yield from (f"### {name}", f"```python\n{name}({', '.join(words)})\n```")
    yield f"{sentence(command.purpose)} {command.notes}".strip()
    yield f"It takes the options of {_link(command, 'commands.md')}: " + ", ".join(f"`{key}`" for key in fields) + "."
    if is_typeddict(command.result):
        sometimes = command.result.__optional_keys__
        always = ", ".join(f"`{key}`" for key in command.result.__annotations__ if key not in sometimes)
        more = ", ".join(f"`{key}`" for key in sorted(sometimes))
        if always:
            yield f"The result has the keys {always}." + (f" Where they apply, it also has {more}." if more else "")
        else:
            yield f"Where they apply, the result has the keys {more}."


def _definitions(path: str) -> Iterator[str]:
    """Read from the source, since importing `rewards` would load torch."""

    def walk(nodes: list[ast.stmt], prefix: str) -> Iterator[str]:
        for node in sorted(nodes, key=lambda node: isinstance(node, ast.ClassDef)):
            if isinstance(node, ast.ClassDef):
                yield from (f"### {node.name}", ast.get_docstring(node) or "")
                yield from walk(node.body, f"{node.name}.")
            elif isinstance(node, ast.FunctionDef) and node.name != "__init__":
                signature = f"{prefix}{node.name}({ast.unparse(node.args).removeprefix('self, ')})"
                yield from [f"### {prefix}{node.name}"] * (prefix == "privray.")
                yield f"```python\n{signature} -> {ast.unparse(node.returns)}\n```"
                yield ast.get_docstring(node) or ""

    return walk(ast.parse((ROOT / path).read_text(encoding="utf-8")).body, "privray.")


def python() -> Iterator[str]:
    yield "# Python API"
    yield (
        "Each command is a function. It takes the command's options as keywords, so `--max-steps 5` is `max_steps=5`, "
        "and returns what `--json` prints, as a dictionary. `None` stands for an option's default. A path may be a "
        "`pathlib.Path`, and data may also be a list of rows, a Hugging Face data set or a Ray data set."
    )
    yield (
        "`help(privray.align)` describes every argument, and type checkers know the keywords and the results' keys. "
        "Failures raise [one of three exceptions](commands.md#exit-codes), or `OSError`. Anything that is not on this "
        "page is internal, and may change."
    )
    yield "## Commands as functions"
    for command in COMMANDS.values():
        yield from _python_command(command)
    yield "## Functions without a command"
    yield from _definitions("privray/mechanisms/votes/collection.py")
    yield from _definitions("privray/api/rewards.py")
    yield from _definitions("privray/models/trl_tokens.py")


def _required(command: Command) -> str:
    return ", ".join(f"`{key}`" for key, field in command.fields().items() if field.is_required())


def job_spec() -> Iterator[str]:
    yield "# Job specs"
    yield "A job spec is a YAML file that `privray submit` runs. It names one command, or lists several as steps."
    yield f"```yaml\n{(ROOT / 'jobs/reward-model.yaml').read_text(encoding='utf-8')}```"
    yield "## Keys"
    yield _table(
        ["Key", "Where", "What it holds"],
        [
            [
                "`format_version`",
                "the top",
                f"1 for one command, 2 for steps, and {FORMAT_VERSION} in an output's config",
            ],
            ["`command`", "the top, or a step", "one of the commands below"],
            ["`options`", "beside `command`", "the command's options, by their Python names"],
            ["`steps`", "the top", "commands to run in order; a finished step is not run or charged again"],
            ["`name`", "a step", "its name, for `--set NAME.OPTION=VALUE` (default: its command)"],
            [
                "`variables`",
                "beside `steps`",
                "values for `$name` in options; one that is `null` must be given with `--set`",
            ],
            ["`gpus`", "beside `steps`", "the fewest GPUs that the job may run on (default: 0)"],
        ],
    )
    yield (
        "`--set OPTION=VALUE` goes to every step that takes it. So if a step stops to ask, answer as in "
        "`--set protect=row`, which reaches only the steps that read private data."
    )
    yield "## Commands"
    runnable = (command for command in COMMANDS.values() if command.in_specs)
    yield _table(["Command", "Required options"], ([_link(one, "commands.md"), _required(one)] for one in runnable))
    yield "## The specs in `jobs/`"
    specs = sorted((ROOT / "jobs").glob("*.yaml"))
    firsts = (path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for path in specs)
    yield _table(
        ["Spec", "What it runs"], ([f"`{path.name}`", first] for path, first in zip(specs, firsts, strict=True))
    )


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(map(_type, schema["anyOf"])))
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " or ".join(f"`{json.dumps(choice)}`" for choice in choices)
    return f"list of ({_type(schema['items'])})" if "items" in schema else schema.get("type", "any")


def _roles(dependant: Any) -> Iterator[str]:
    for inner in dependant.dependencies:
        yield from inner.call._roles if isinstance(inner.call, HTTPBearer) else _roles(inner)


def http() -> Iterator[str]:
    routers = {"Models": routes.router, "The budget service": budget.router, "Operations": site.router}
    app = FastAPI()
    for router in routers.values():
        app.include_router(router)
    schema = app.openapi()
    yield "# HTTP routes"
    yield (
        "[`privray serve`](../serving.md) answers these on one port, and has its dashboard at `/`. Send a token as "
        f"`Authorization: Bearer TOKEN`. A request's body may have {MAX_BODY_BYTES:,} bytes, and errors have OpenAI's "
        "shape. A running server describes itself at `/openapi.json`."
    )
    for title, router in routers.items():
        rows = []
        for route in (route for route in router.routes if route.include_in_schema):
            [method] = route.methods
            operation = schema["paths"][route.path_format][method.lower()]
            takes = [f"`?{one['name']}=`" for one in operation.get("parameters", []) if one["in"] == "query"]
            takes += [_type(body["schema"]) for body in operation.get("requestBody", {}).get("content", {}).values()]
            roles = ", ".join(_roles(route.dependant)) or "no token"
            rows.append(
                [f"`{method} {route.path_format}`", " ".join(route.description.split()), ", ".join(takes), roles]
            )
        yield from (f"## {title}", _table(["Route", "What it does", "Takes", "Roles"], rows))
    yield "## Bodies"
    for name, body in schema["components"]["schemas"].items():
        yield from (f"### {name}", body.get("description", ""))
        rows = [
            [
                f"`{key}`",
                _type(field),
                "required" if key in body.get("required", []) else f"`{json.dumps(field.get('default'))}`",
                _prose(field.get("description", "")),
            ]
            for key, field in body.get("properties", {}).items()
        ]
        yield _table(["Field", "Type", "Default", "Notes"], rows) if rows else _type(body)


def pages() -> dict[Path, str]:
    writers = {"commands": commands, "python": python, "job-spec": job_spec, "http": http}
    return {
        REFERENCE / f"{name}.md": "\n\n".join(filter(None, [*write(), _NOTICE])) + "\n"
        for name, write in writers.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
