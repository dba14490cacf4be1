"""`privray submit`: run a job spec."""

from pathlib import Path
from typing import Any

import privray
from privray.runtime.errors import InputError
from privray.workflows.options import SubmitOptions
from privray.workflows.specs import private_paths, read_spec

_COMMANDS = {"inspect": "data", "release": "data", "align": "data", "synth": "data", "evaluate": "run"}


def submit(spec: Any, **options: Any) -> dict[str, Any]:
    """Run the spec's command in this process. `set` lists overrides such as "epsilon=2"."""
    parsed = SubmitOptions.parse(spec=spec, **options)
    command, values = read_spec(Path(parsed.spec).expanduser())
    if command not in _COMMANDS:
        raise InputError(f"{parsed.spec}: `command` should be one of {', '.join(_COMMANDS)}")
    for override in parsed.set:
        key, found, value = override.partition("=")
        if not found:
            raise InputError(f"--set takes KEY=VALUE, not {override!r}")
        values[key.strip().replace("-", "_")] = value or None
    values["data"] = private_paths(values.get("data"))
    return {"command": command, **getattr(privray, command)(values.pop(_COMMANDS[command], None), **values)}
