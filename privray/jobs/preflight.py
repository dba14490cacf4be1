"""Before a job spends anything: can this cluster ever run it, and does every node see what it must?"""

import secrets
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from privray.artifacts.releases import find_release
from privray.artifacts.rewards import RewardRun
from privray.data.files.sources import Shard, absolute, find_files, stamp
from privray.data.prompts import prompt_files
from privray.jobs.memory_check import require_room
from privray.jobs.steps import Job, Step
from privray.ledger.opening import open_ledger
from privray.ledger.store import ledger_location
from privray.methods import Votes, names
from privray.runtime.capacity import find_capacity, live_capacity, on_each_node
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.runtime.home import owner_folder
from privray.runtime.locations import is_remote, is_s3, is_url, locate
from privray.runtime.storage import OWN_FILES, output_path

_SHARE = "put it on S3 (s3://…), or on a file system that every node mounts at the same path"
_INPUTS, _MODELS = (
    ("data", "held_out", "extend", "prompts", "run", "folder"),
    ("model", "models", "generator", "encoder", "prior", "judge"),
)


def check_job(job: Job, *, on_cluster: bool) -> dict[str, Any]:
    steps = [step.with_private_paths() for step in job.steps]
    made = {str(output_path(step.options.out)): step for step in steps if step.takes("out")}
    # What each node must be able to read, and what to call it.
    places: dict[str, str] = {}
    leasing = set()
    for step in steps:
        places |= _inputs(step, made)
        if on_cluster and _spends(step, made):
            location = _shared_ledger(step)
            leasing |= (
                {location} if any(m in names(Votes.PRIVATE) for _, m in step.places("method", "methods")) else set()
            )
    capacity = find_capacity()
    if not capacity.can_grow:
        if job.gpus > capacity.total("GPU"):
            raise InputError(f"this spec is for {job.gpus} or more GPUs, but Ray can have {capacity.total('GPU'):g}")
        if not capacity.total("CPU"):
            raise InputError("Ray has no CPUs, and no autoscaler that could add any; start a worker node")
    if on_cluster:
        _require_shared(places, [locate(out) for out in made], leasing)
    needs = [{"name": step.name, **require_room(step, partial(_maker, made))} for step in steps]
    return {"command": "check", "steps": needs}


def check_on_paper(job: Job) -> dict[str, Any]:
    """Check a spec against the GPUs that it names, with no cluster. Its data and its ledger are not reached."""
    made = {step.options.out.rstrip("/"): step for step in job.steps if step.takes("out")}

    def maker(location: str) -> Step | None:
        return next((step for out, step in made.items() if f"{location}/".startswith(f"{out}/")), None)

    needs = [{"name": step.name, **require_room(step, maker, job.gpus)} for step in job.steps]
    return {"command": "check", "steps": needs, "assumed_gpus": job.gpus}


def _maker(made: dict[str, Step], location: str) -> Step | None:
    """The step that will write it."""
    return next((step for out, step in made.items() if f"{absolute(location)}/".startswith(f"{out}/")), None)


def _inputs(step: Step, made: dict[str, Step]) -> dict[str, str]:
    found = {}
    for name, location in step.places(*_INPUTS, *_MODELS):
        if (
            (name in _MODELS and not _is_stored(location))
            or (name == "run" and is_url(location))
            or _maker(made, location)
        ):
            continue
        try:
            is_data = name in ("data", "held_out")
            files = prompt_files(location) if name == "prompts" else find_files([location]) if is_data else []
            if not files and not locate(location).exists():
                raise InputError(f"{location} does not exist")
        except InputError as error:
            raise InputError(f"step {step.name}: {error}. A job is sent no data: {_SHARE}") from None
        found[files[0].uri if files else absolute(location)] = f"{name} {location}"
    return found


def _is_stored(model: str) -> bool:
    return is_s3(model) or model.startswith(("/", ".", "~")) or Path(model).is_dir()


def _spends(step: Step, made: dict[str, Step]) -> bool:
    if not step.takes("account"):
        return False
    data = step.options.data
    return not (_maker(made, data[0]) or RewardRun.find(data[0]) or find_release(data[:1], needed=""))


def _shared_ledger(step: Step) -> str:
    location = ledger_location(step.options.ledger)
    if not location.lower().startswith(("http", "postgres")) or "://" not in location:
        raise InputError(
            f"the ledger would be the SQLite file {location}, which other nodes and jobs do not share; set "
            "PRIVRAY_LEDGER to the budget service's URL or to PostgreSQL's"
        )
    ledger = open_ledger(location)
    if step.options.account:
        ledger.balance(step.options.account)
    return location


def _require_shared(places: dict[str, str], outs: list[Path], ledgers: set[str]) -> None:
    import ray

    if not live_capacity().total("CPU"):
        # With no worker node there would be nothing to check, and the job is about to need one.
        ray.get(ray.remote(num_cpus=0.01)(lambda: None).remote())
    folders = {owner_folder(): "the owner's folder (PRIVRAY_HOME)"}
    for out in outs:
        folders[out if is_remote(out) else next(path for path in out.parents if path.exists())] = f"--out {out}"
    with ExitStack() as written:
        for folder, label in folders.items():
            probe = folder / f"{OWN_FILES}probe-{secrets.token_hex(8)}"
            try:
                probe.write_bytes(b"")
            except OSError as error:
                raise InputError(f"{label} cannot be written: {first_line(error)}") from None
            written.callback(probe.unlink, missing_ok=True)
            places = places | {str(probe): label}
        tokens = {location: open_ledger(location).token for location in ledgers}
        for node, problem in on_each_node(partial(_first_problem, places, tokens)).items():
            if problem:
                raise InputError(f"node {node} cannot reach {problem}")


def _first_problem(places: dict[str, str], tokens: dict[str, str | None]) -> str | None:
    for place, label in places.items():
        try:
            is_there = locate(place).exists() if is_s3(place) or "://" not in place else stamp(Shard(place, 0))
        except (PrivRayError, OSError) as error:
            return f"{label}: {first_line(error)}"
        if not is_there:
            return f"{label}: {_SHARE}"
    for location, token in tokens.items():
        try:
            open_ledger(location, create=False, token=token).public_key()
        except PrivRayError as error:
            return f"the ledger, which training leases its steps from: {error}"
    return None
