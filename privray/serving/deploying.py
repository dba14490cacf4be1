"""Bring a cluster's Serve applications to a wanted state, in an order that drops no request."""

import logging
import signal
import threading
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from privray.generation.protocols import Sampling
from privray.runtime.console import say
from privray.runtime.errors import PrivRayError
from privray.serving.applications import LOGGING, Access, budget_application, engine_application, models_application
from privray.serving.catalogue import BUDGET_APP, ENGINE_APPS, MODELS_APP, Ask, ServedModel


def start(host: str, port: int) -> str:
    """Give the URL. On a cluster where Serve runs already, the address that it has stands."""
    logging.getLogger("ray.serve").disabled = True
    serve.start(http_options={"host": host, "port": port}, logging_config=LOGGING)
    # Serve has no public call that gives its address.
    options = serve.context._get_global_client().http_config
    return f"http://{f'[{options.host}]' if ':' in options.host else options.host}:{options.port}"


def running() -> set[str]:
    return set(serve.status().applications)


def served_now() -> list[ServedModel]:
    if MODELS_APP not in running():
        return []
    return serve.get_app_handle(MODELS_APP).served.remote().result(timeout_s=120)


def deploy(access: Access, models: list[ServedModel], budget_replicas: int | None) -> None:
    """Each engine is an application with no route, because Serve restarts all of one that is deployed again.

    New engines start and answer first. Then the routes move over, and only then do unused engines go.
    With no `budget_replicas`, the budget service is left as it is, or absent.
    """
    before = running()
    specs = {spec.key: spec for model in models for spec in model.engines}
    new = [serve.RunTarget(engine_application(spec), key, None) for key, spec in specs.items() if key not in before]
    try:
        if models:
            say(f"Starting {', '.join(model.name for model in models)}.")
        _run(new)
        engines = {key: serve.get_app_handle(key) for key in specs}
        for model in models:
            _try(model, engines[model.policy.on.key])
    except BaseException:
        for target in new:
            serve.delete(target.name)
        raise
    if models:
        prefix = "/v1" if budget_replicas or BUDGET_APP in before else "/"
        _run([serve.RunTarget(models_application(access, models, engines), MODELS_APP, prefix)])
    elif MODELS_APP in before:
        serve.delete(MODELS_APP)
    # Last, so that `/healthz` never answers before the models do.
    if budget_replicas:
        _run([serve.RunTarget(budget_application(access, budget_replicas), BUDGET_APP, "/")])
    for name in before - set(specs):
        if name.startswith(ENGINE_APPS):
            serve.delete(name)


def _run(targets: list[Any]) -> None:
    try:
        if targets:
            serve.run_many(targets)
    except (RuntimeError, RayServeException, RayError) as error:
        applications = serve.status().applications
        failed = [applications[target.name] for target in targets if target.name in applications]
        messages = [part.message for status in failed for part in status.deployments.values() if part.message]
        raise PrivRayError(f"Serve could not start: {_last_line(messages[0] if messages else error)}") from None


def _try(model: ServedModel, engine: Any) -> None:
    """Ask for one token, which also loads an adapter."""
    if model.policy.on.min_replicas:
        try:
            list(engine.options(stream=True).generate.remote(Ask(model.policy.weights, [""], 1, Sampling())))
        except RayError as error:
            raise PrivRayError(f"model {model.name!r} does not run: {_last_line(error)}") from None
        except RayServeException:
            # A full queue: the engine is at work for other clients.
            return


def _last_line(traceback: object) -> str:
    return str(traceback).strip().splitlines()[-1]


def wait_until_stopped() -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    stop.wait()
    # A second signal does not wait for the requests in hand.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    say("Finishing the requests in hand.")
    try:
        for name in sorted(running() & {MODELS_APP, BUDGET_APP}, reverse=True):
            serve.delete(name)
    except (KeyboardInterrupt, RayError):
        return
