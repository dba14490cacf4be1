"""`privray federate silo`: `align`, paid for in this silo's own ledger, with its steps taken a round at a time."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from privray.artifacts.releases import summary
from privray.federated.silo import Silo, Train
from privray.models.source import find_model, is_hub_name
from privray.privacy.receipt import RECEIPT, has_receipt, read_receipt
from privray.runtime.console import say
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.home import owner_folder
from privray.runtime.locations import is_url
from privray.runtime.storage import output_path
from privray.training.launch import train_here
from privray.training.plan import TrainingPlan
from privray.workflows.align import workflow as align
from privray.workflows.align.options import AlignOptions
from privray.workflows.federate.options import SiloOptions
from privray.workflows.inputs import open_input, require_pairs


def run(options: SiloOptions, member: Silo | None = None) -> dict[str, Any]:
    """`member` is a silo that is connected already."""
    if member:
        return _join(options, member)
    token = os.environ.get("PRIVRAY_SILO_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("set PRIVRAY_SILO_TOKEN to the token that the coordinator printed for this silo")
    try:
        http = httpx.Client(base_url=options.coordinator.rstrip("/"), timeout=httpx.Timeout(300, connect=10))
    except httpx.InvalidURL:
        http = None
    if http is None or not is_url(options.coordinator) or http.base_url.userinfo:
        raise InputError("--coordinator should be a URL with no password, such as https://host:8000")
    with http:
        return _join(options, Silo(http, token, is_rejoining=has_receipt(output_path(options.out))))


def _join(options: SiloOptions, member: Silo) -> dict[str, Any]:
    terms, out = member.terms, output_path(options.out)
    training = AlignOptions.parse(
        **options.model_dump(exclude={"coordinator"}, exclude_unset=True) | {"method": options.method},
        **terms.model_dump(include={"lora_rank", "beta", "max_length", "learning_rate"}),
        revision=terms.revision if is_hub_name(terms.model) and options.model == terms.model else None,
        max_steps=terms.rounds * terms.local_steps,
        validation_pairs=0,
        resume=True,
    )
    if not has_receipt(out):
        require_pairs(open_input(training), "a federation")
    if member.is_done and not has_receipt(out):
        raise PrivRayError("this federation has finished already, so nothing was spent")
    if find_model(training.model, training.revision).identity != terms.revision:
        raise InputError(f"--model is not the coordinator's, which is {terms.model} at revision {terms.revision}")
    say(f"Joining as {member.name}, for {terms.rounds} rounds of {terms.local_steps} steps.")
    if not member.is_done:
        align.run(training, trainer=partial(_train, member, out))
    return {"silo": member.name, "rounds": terms.rounds, **summary(out, read_receipt(out))}


def _train(member: Silo, out: Path, plan: TrainingPlan) -> None:
    from privray.federated.adapters import SiloRun

    def take_part(train: Train) -> None:
        member.take_part((out / RECEIPT).read_bytes(), train, owner_folder("charges", read_receipt(out).charge_id))

    train_here(plan, partial(SiloRun, member.terms, take_part))
