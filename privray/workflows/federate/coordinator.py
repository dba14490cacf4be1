"""`privray federate coordinator`: serve the rounds on Ray Serve, and publish the model when they have ended."""

import os
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import inherited_receipts
from privray.federated.rounds import STATE, Rounds, Terms
from privray.federated.routes import application
from privray.ledger.opening import open_ledger
from privray.models.source import ModelSource, find_model
from privray.runtime.cluster import connect
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import claim
from privray.runtime.locations import make_folder, remove_folder
from privray.runtime.storage import output_path, require_free
from privray.workflows.federate.options import CoordinatorOptions
from privray.workflows.federate.publishing import publish_model, require_sound
from privray.workflows.options import flag
from privray.workflows.serve.workflow import require_free_port

_APPLICATION = "privray-federation"
_FAREWELL_SECONDS = 30


def run(options: CoordinatorOptions) -> dict[str, Any]:
    out = output_path(options.out)
    with claim(out) as state:
        require_free(out)
        if not os.environ.get("RAY_ADDRESS"):
            require_free_port(options.host, options.port)
        if not (ledger := open_ledger(options.ledger)).may_spend(None):
            raise InputError("PRIVRAY_TOKEN should be an admin's, as the ledger signs a federated model for no other")
        base = find_model(options.model, options.revision)
        prepare(options, base, folder := state / "federation")
        _serve(folder, options)
        result = publish_model(Rounds(folder, options.patience), base, out, partial(ledger.sign, output=str(out)))
        remove_folder(folder)
    return result


def prepare(options: CoordinatorOptions, base: ModelSource, folder: Path) -> None:
    if base.base:
        raise InputError(f"{base.name} is a LoRA adapter; merge it into its base first")
    require_nobody_forgotten(f"model {base.name}", inherited_receipts(base), options.ledger)
    given = options.model_dump(include={"rounds", "local_steps", "lora_rank", "beta", "learning_rate"})
    given |= {
        "revision": base.identity,
        "weights": options.silos,
        "threshold": options.threshold or len(options.silos) // 2 + 1,
    }
    if (folder / STATE).exists():
        began = Rounds(folder, options.patience).terms
        for name, value in (given | {"max_length": options.max_length or began.max_length}).items():
            if getattr(began, name) != value:
                changed = flag({"weights": "silos", "revision": "model"}.get(name, name))
                raise InputError(f"this federation began with another {changed}; name a new --out to change it")
        say("Going on with the federation that began earlier. Its silos keep their tokens.")
        return

    from privray.federated.adapters import as_vector, new_adapter
    from privray.models.loading import load_config, position_limit
    from privray.models.tokenizing import load_tokenizer

    limit = position_limit(load_config(base).get_text_config())
    if (options.max_length or 0) > limit:
        raise InputError(f"--max-length {options.max_length} is past the model's {limit} positions")
    load_tokenizer(base)
    adapter, length = as_vector(new_adapter(base, options.lora_rank)[1]), options.max_length or min(1024, limit)
    terms = Terms(id=secrets.token_hex(8), model=base.name, max_length=length, size=len(adapter), **given)
    tokens = {silo: secrets.token_urlsafe(32) for silo in options.silos}
    # Shown first, so that a crash cannot leave a federation whose tokens nobody saw.
    say("Give each silo its token, for PRIVRAY_SILO_TOKEN. They cannot be shown again.")
    for silo, token in tokens.items():
        say(f"  {silo}: {token}")
    make_folder(folder)
    Rounds.begin(folder, terms, adapter, tokens)


class _Replica:
    def __init__(self, folder: Path, patience: float) -> None:
        self._rounds = Rounds(folder, patience)

    def __serve_build_asgi_app__(self) -> Any:
        return application(self._rounds, require_sound)

    async def progress(self) -> tuple[list[list[str]], bool]:
        """Who was in each round so far, and whether all who joined know that it is over."""
        self._rounds.tick()
        state = self._rounds.state
        return state["history"], set(state["receipts"]) <= set(state["told"])


def _serve(folder: Path, options: CoordinatorOptions) -> None:
    connect()
    import ray
    from ray import serve

    from privray.serving import deploying
    from privray.serving.applications import LOGGING

    url = deploying.start(options.host, options.port)
    if deploying.running() - {_APPLICATION}:
        raise InputError("this Ray serves other applications; give the coordinator a Ray of its own")
    # Its state may be on this node's own disk.
    here = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    routes = serve.deployment(
        serve.ingress()(_Replica), ray_actor_options=here, max_ongoing_requests=1000, logging_config=LOGGING
    )
    handle = serve.run(routes.bind(folder, options.patience), name=_APPLICATION)
    say(f"Waiting for the silos at {url}.")
    try:
        shown, leave_at = 0, float("inf")
        while time.monotonic() < leave_at:
            time.sleep(1)
            try:
                history, all_know = handle.progress.remote().result()
            except ray.exceptions.RayActorError:
                continue
            for number, silos in enumerate(history[shown:], start=shown + 1):
                say(
                    f"Round {number} of {options.rounds}: {', '.join(silos) or 'given up, as too few silos were left'}."
                )
            if (shown := len(history)) == options.rounds:
                leave_at = min(leave_at, 0 if all_know else time.monotonic() + _FAREWELL_SECONDS)
    finally:
        serve.delete(_APPLICATION)
