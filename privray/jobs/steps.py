"""Read a job spec as the steps that it runs, with its variables filled in and every option checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from privray.artifacts.specs import CONFIG, OWNER, began_in_first_formats, load_spec, private_paths, with_underscores
from privray.runtime.errors import InputError
from privray.workflows.commands import WORKFLOWS
from privray.workflows.options import SpendingOptions, as_list

_COMMANDS = {name: command for name, command in WORKFLOWS.items() if command.in_specs}


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    values: dict[str, Any]

    @property
    def options(self) -> Any:
        return _COMMANDS[self.command].options.parse(**self.values)

    def takes(self, option: str, chain: Sequence["Step"] = ()) -> bool:
        """A step that reads what another step of its `chain` wrote takes no option for private data."""
        options, data = _COMMANDS[self.command].options, self.values.get("data")
        if data and data in (step.values.get("out") for step in chain) and issubclass(options, SpendingOptions):
            return option in options.model_fields and option not in options.private_only()
        return option in options.model_fields

    def places(self, *names: str) -> list[tuple[str, str]]:
        """Each of these options that it has, with each of its values."""
        options = self.options
        return [(name, place) for name in names for place in as_list(getattr(options, name, None) or [])]

    def with_private_paths(self) -> "Step":
        """Put the data's paths in place of a reference to them. This needs the owner's folder."""
        data = self.values.get("data")
        is_reference = isinstance(data, str) and data.startswith(OWNER)
        return Step(self.name, self.command, self.values | {"data": private_paths(data)}) if is_reference else self


@dataclass(frozen=True)
class Job:
    """A chain's result lists its steps, even if it has only one. `gpus` is the least that the spec makes sense on."""

    steps: list[Step]
    is_chain: bool
    gpus: int


def read_job(path: Path, overrides: list[str]) -> Job:
    spec, given = load_spec(path), dict(map(_override, overrides))
    if is_chain := "steps" in spec:
        variables = with_underscores(spec.get("variables") or {})
        variables |= {name: given.pop(name) for name in variables if name in given}
        listed = [(_name(step), step["command"], _filled(step["options"], variables, path)) for step in spec["steps"]]
    else:
        if path.name == CONFIG and began_in_first_formats(path.parent) and not spec["options"].get("drop_quoting_rows"):
            # Such a config has the guards off only because that was the default.
            spec["options"].pop("drop_quoting_rows", None)
        listed = [(_name(spec), spec["command"], spec["options"])]
    if any(not isinstance(command, str) or command not in _COMMANDS for _, command, _ in listed):
        raise InputError(f"{path}: `command` should be one of {', '.join(_COMMANDS)}")
    steps = [Step(name, command, with_underscores(values)) for name, command, values in listed]
    for key, value in given.items():
        name, _, option = key.rpartition(".")
        meant = [step for step in steps if (step.name == name if name else step.takes(option, steps) or not is_chain)]
        if not meant:
            raise InputError(f"--set {key}: {path} has no such {'step' if name else 'variable or option'}")
        for step in meant:
            step.values[option] = value
    for step in steps:
        try:
            step.options  # noqa: B018
        except InputError as error:
            raise InputError(f"{path}, step {step.name}: {error}" if is_chain else str(error)) from None
    for what, names in (("name", [s.name for s in steps]), ("out", [s.values.get("out") for s in steps])):
        if repeated := next((name for name in names if name and names.count(name) > 1), None):
            raise InputError(f"{path}: two steps have the {what} {repeated}; give each its own")
    return Job(steps, is_chain, spec.get("gpus") or 0)


def _name(step: dict[str, Any]) -> str:
    return str(step.get("name") or step["command"]).replace("-", "_").replace(" ", "_")


def _override(text: str) -> tuple[str, str | None]:
    key, found, value = text.partition("=")
    if not found:
        raise InputError(f"--set takes KEY=VALUE, not {text!r}")
    return key.strip().replace("-", "_"), value or None


def _filled(value: Any, variables: dict[str, Any], path: Path) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, variables, path) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables, path) for item in value]
    if not isinstance(value, str):
        return value
    template = Template(value)
    for name in template.get_identifiers():
        if name not in variables:
            raise InputError(f"{path} uses ${{{name}}}, which is not under `variables`; write $$ for a plain $")
        if variables[name] is None:
            raise InputError(f"{path} needs --set {name}=VALUE")
        if value in (f"${name}", f"${{{name}}}"):
            return variables[name]
    return template.safe_substitute(variables)
