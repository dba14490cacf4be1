"""Job specs, in YAML. A stored format, as every output holds one.

Version 1 has one command, and version 2 may have steps. An output's has version 3 if its data was read under today's
defaults, and its held-out rows were chosen by their prompts.
"""

import hashlib
import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel

from privray.data.identity import Forgotten
from privray.data.selection import PrivatePairs
from privray.data.snapshot import joint_keys
from privray.runtime.errors import InputError, first_line
from privray.runtime.home import charge_folder, owner_folder
from privray.runtime.storage import write_atomically

FORMAT_VERSION = 3
CONFIG = "config.yaml"
OWNER = "owner:"
# Until a run finishes: what its receipt will rest on. People edit the config, as when a folder has moved.
SETTINGS = "settings.json"


def record_source(charge_id: str, locations: list[str], pairs: PrivatePairs, inputs: str | None = None) -> str:
    """Note in the owner's folder what a charge read and skipped. Gives the reference that stands for it.

    `inputs` is its `inputs_digest`, if its output can be used again.
    """
    record = {
        "format_version": 1,
        "data": locations,
        "skipped": pairs.left_out,
        "skipped_rows": pairs.snapshot.skipped_rows,
        "forgotten": pairs.snapshot.forgotten.as_json(),
        "inputs": inputs,
    }
    write_atomically(owner_folder("charges", charge_id) / "source.json", json.dumps(record, indent=2))
    return OWNER + charge_id


def record_reuse(charge_id: str, locations: list[str], pairs: PrivatePairs) -> str:
    """Note what a run that pays nothing has read. The charge's own record stays as it is."""
    return record_source(f"{charge_id}.{secrets.token_hex(4)}", locations, pairs)


def inputs_digest(pairs: PrivatePairs, *settings: object) -> str:
    """Name the kept rows, their people, and the settings that they were read and paid for under. No vote goes in."""
    keys = pairs.snapshot.keys[pairs.kept]
    rows = np.sort(joint_keys(keys["text"], keys["person"]))
    return hashlib.sha256(rows.tobytes() + repr(settings).encode()).hexdigest()


def inputs_digest_of(charge_id: str) -> str | None:
    return _source(charge_id).get("inputs")


def forgotten_by(charge_id: str) -> Forgotten:
    """Who had been forgotten when a charge read its data. A resumed run must read the same rows."""
    return Forgotten.from_json(_source(charge_id).get("forgotten", {}))


def _source(charge_id: str) -> dict[str, Any]:
    record = charge_folder(charge_id) / "source.json"
    return json.loads(record.read_bytes()) if record.exists() else {}


def private_paths(data: Any) -> Any:
    """The paths behind a reference into the owner's folder. Any other value comes back as it is."""
    if not (isinstance(data, str) and data.startswith(OWNER)):
        return data
    record = charge_folder(data.removeprefix(OWNER)) / "source.json"
    if not record.exists():
        raise InputError(f"{data} is not in this owner's folder; give the data's path with --set data=PATH")
    return json.loads(record.read_text(encoding="utf-8"))["data"]


def write_spec(folder: Path, command: str, options: BaseModel, data: str | list[str]) -> None:
    # The ledger's URL, or a sink's, may hold a password.
    values = options.model_dump(exclude={"ledger", "report_to", "resume"}, exclude_none=True) | {"data": data}
    spec = {"format_version": FORMAT_VERSION, "command": command, "options": values}
    (folder / CONFIG).write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), encoding="utf-8")
    if command in ("align", "fit-reward"):
        settings = options.model_dump(mode="json", exclude={"ledger", "report_to", "resume", "data", "out", "model"})
        (folder / SETTINGS).write_text(json.dumps({"format_version": 1, "settings": settings}))


def read_spec(path: Path) -> tuple[str, dict[str, Any]]:
    """Read the command and the options from an output's config."""
    spec = load_spec(path)
    return str(spec.get("command")), with_underscores(spec.get("options", {}))


def began_in_first_formats(folder: Path) -> bool:
    """Say whether a stored output's data was read, and its rows held out, as they were before version 3."""
    return load_spec(folder / CONFIG).get("format_version", 1) < FORMAT_VERSION


def is_made_from_a_folder(folder: Path) -> bool:
    """Say whether an output was made from another output, and not from private data."""
    with suppress(InputError):
        return not str(read_spec(folder / CONFIG)[1].get("data")).startswith(OWNER)
    return False


def with_underscores(values: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).replace("-", "_"): value for key, value in values.items()}


def load_spec(path: Path) -> dict[str, Any]:
    try:
        spec = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}" if mark else first_line(error)
        raise InputError(f"{path} is not valid YAML: {cause}") from None
    if isinstance(spec, dict) and spec.get("format_version", 1) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format version {spec['format_version']}; upgrade PrivRay to read it")
    if not isinstance(spec, dict) or "steps" not in spec:
        _require_step(spec, f"{path} is not a job spec", {"format_version"})
        return spec
    _require_keys(spec, str(path), {"format_version", "variables", "gpus", "steps"})
    for key, kind, what in (
        ("steps", list, "a list"),
        ("variables", dict, "names and values"),
        ("gpus", int, "a number"),
    ):
        if (key == "steps" or spec.get(key) is not None) and not (isinstance(spec[key], kind) and spec["steps"]):
            raise InputError(f"{path}: `{key}` should be {what}")
    for number, step in enumerate(spec["steps"], start=1):
        _require_step(step, f"{path}, step {number}", {"name"})
    return spec


def _require_step(step: Any, place: str, other_keys: set[str]) -> None:
    if not isinstance(step, dict) or "command" not in step or not isinstance(step.get("options"), dict):
        raise InputError(f"{place}: it needs `command` and `options`")
    _require_keys(step, place, {"command", "options", *other_keys})


def _require_keys(found: dict[str, Any], place: str, known: set[str]) -> None:
    if unknown := set(found) - known:
        raise InputError(f"{place}: it has an unknown key {unknown.pop()!r}; a command's flags go under `options`")
