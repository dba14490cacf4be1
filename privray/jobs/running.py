"""Run a job's steps in this process. One that is finished is not run, or charged, again."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from privray.data.files.sources import find_files, stamp
from privray.jobs.steps import Job, Step
from privray.runtime.console import say
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.home import owner_folder
from privray.runtime.locations import is_url, locate
from privray.runtime.placement import on_ray_train
from privray.runtime.storage import file_digest, write_atomically
from privray.workflows.commands import WORKFLOWS


def run_job(job: Job) -> dict[str, Any]:
    steps = [step.with_private_paths() for step in job.steps]
    if not job.is_chain:
        return _run(steps[0])
    results = []
    for number, step in enumerate(steps, start=1):
        say(f"Step {number} of {len(steps)}: {step.name}.")
        try:
            result = _run(step) if step.takes("out") or step.command in ("inspect", "verify") else _remembered(step)
        except PrivRayError as error:
            raise type(error)(f"step {step.name}: {error}") from error
        if not result.get("ok", True):
            raise PrivRayError(f"step {step.name}: {result['problems'][0]}")
        results.append({"name": step.name, **result})
    return {"command": "steps", "steps": results}


def _run(step: Step) -> dict[str, Any]:
    # An output folder is its own record of how far its step has come.
    values = ({"resume": True} if step.takes("resume") else {}) | step.values
    with on_ray_train():
        return {"command": step.command, **WORKFLOWS[step.command](values)}


def _remembered(step: Step) -> dict[str, Any]:
    """Run a step that has no output folder, unless it has run with the same options and inputs."""
    places = [place for _, place in step.places("run", "target", "models", "model", "data", "held_out", "judge")]
    if any(map(is_url, places)):
        return _run(step)
    places += [place.partition("=")[2] for _, place in step.places("benchmark")]
    key = hashlib.sha256(json.dumps([step.options.model_dump(), *map(_version, places)]).encode()).hexdigest()[:32]
    record = owner_folder("steps") / f"{key}.json"
    if record.exists():
        say("This step is finished already.")
        return json.loads(record.read_bytes())["result"]
    result = _run(step)
    write_atomically(record, json.dumps({"format_version": 1, "result": result}))
    return result


def _version(place: str) -> list[str]:
    """Changes whenever a run, a sweep or some data does. A hub model has none."""
    with suppress(InputError):
        if marks := [file for name in ("receipt.json", "sweep.json") if (file := locate(place) / name).exists()]:
            return [file_digest(marks[0])]
    with suppress(InputError):
        return list(map(stamp, find_files([place])))
    return []
