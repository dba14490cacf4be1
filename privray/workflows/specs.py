"""Job specs: a command and its options, in YAML. A stored format, as every output holds one."""

import json
from pathlib import Path
from typing import Any

import yaml

from privray.data.selection import PrivatePairs
from privray.runtime.errors import InputError, first_line
from privray.runtime.home import home, owner_folder
from privray.runtime.storage import write_atomically
from privray.workflows.inputs import PrivateData
from privray.workflows.options import Options

FORMAT_VERSION = 1
CONFIG = "config.yaml"
_OWNER = "owner:"


def record_source(charge_id: str, data: PrivateData, pairs: PrivatePairs) -> str:
    """Note in the owner's folder what a charge read and skipped. Gives the reference that stands for it."""
    record = {
        "format_version": 1,
        "data": data.locations,
        "skipped": pairs.left_out,
        "skipped_rows": pairs.snapshot.skipped_rows,
    }
    write_atomically(owner_folder("charges", charge_id) / "source.json", json.dumps(record, indent=2))
    return _OWNER + charge_id


def private_paths(data: Any) -> Any:
    """The paths behind a reference into the owner's folder. Any other value comes back as it is."""
    if not (isinstance(data, str) and data.startswith(_OWNER)):
        return data
    record = home() / "owner" / "charges" / Path(data.removeprefix(_OWNER)).name / "source.json"
    if not record.exists():
        raise InputError(f"{data} is not in this owner's folder; give the data's path with --set data=PATH")
    return json.loads(record.read_text(encoding="utf-8"))["data"]


def write_spec(folder: Path, command: str, options: Options, data: str) -> None:
    # The ledger's URL may hold a password.
    values = options.model_dump(exclude={"ledger", "resume"}, exclude_none=True) | {"data": data}
    spec = {"format_version": FORMAT_VERSION, "command": command, "options": values}
    (folder / CONFIG).write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), encoding="utf-8")


def read_spec(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        spec = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}" if mark else first_line(error)
        raise InputError(f"{path} is not valid YAML: {cause}") from None
    if not isinstance(spec, dict) or "command" not in spec or not isinstance(spec.get("options"), dict):
        raise InputError(f"{path} is not a job spec: it needs `command` and `options`")
    if spec.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path} has format version {spec['format_version']}; upgrade PrivRay to read it")
    if unknown := set(spec) - {"format_version", "command", "options"}:
        raise InputError(f"{path} has an unknown key {unknown.pop()!r}; a command's flags go under `options`")
    return str(spec["command"]), {str(key).replace("-", "_"): value for key, value in spec["options"].items()}
