"""The Ray Serve deployments, and the applications that they make up."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from privray.ledger.opening import open_ledger
from privray.runtime.process import thread_variables
from privray.serving import budget, site
from privray.serving.catalogue import MODELS_APP, EngineSpec, ServedModel
from privray.serving.dashboard import routes as dashboard
from privray.serving.models import routes as model_routes
from privray.serving.models.gateway import Gateway
from privray.serving.models.replica import Replica
from privray.serving.web import Gate, guarded_app

# Serve's access log would cost a write for each request.
LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_HEAD = "node:__internal_head__"
# How long a replica that is being replaced may go on with the requests that it has.
_DRAIN = {"graceful_shutdown_timeout_s": 600, "graceful_shutdown_wait_loop_s": 0.5}


@dataclass(frozen=True)
class Access:
    """Where the tokens are, and the digest of PRIVRAY_TOKEN. `node` pins the routes to a SQLite file's machine."""

    ledger: str = field(repr=False)
    root: str | None
    node: str | None


def _app(access: Access, models: Any, *, with_budget: bool) -> FastAPI:
    ledger = open_ledger(access.ledger, create=False, lasting=True)
    gate = Gate(ledger, access.root)
    app = guarded_app(gate, lambda path: path in site.OPEN_PATHS or dashboard.is_open(path))
    app.state.gate, app.state.models, app.state.ledger = gate, models, ledger if with_budget else None
    for router in (site.router, dashboard.router):
        app.include_router(router)
    return app


class ModelRoutes:
    def __init__(self, access: Access, models: list[ServedModel], engines: dict[str, Any]) -> None:
        self._access = access
        self._gateway = Gateway(models, engines, open_ledger(access.ledger, create=False, lasting=True))

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = _app(self._access, self, with_budget=False)
        app.state.gateway = self._gateway
        app.include_router(model_routes.router)
        return app

    async def served(self) -> list[ServedModel]:
        return list(self._gateway.models.values())

    async def metrics(self) -> bytes:
        return self._gateway.metrics()


class BudgetRoutes:
    def __init__(self, access: Access) -> None:
        self._access = access

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = _app(self._access, _OtherApplication(), with_budget=True)
        app.state.gateway = Gateway([], {})
        # Serve sends /v1 here only while no model is served. Clients then get an empty list.
        for router in (budget.router, model_routes.router):
            app.include_router(router)
        return app


class _OtherApplication:
    """The models' application as the budget service sees it: there or not, at any moment."""

    async def served(self) -> list[ServedModel]:
        return await self._call("served") or []

    async def metrics(self) -> bytes:
        return await self._call("metrics") or b""

    async def _call(self, method: str) -> Any:
        try:
            handle = await asyncio.to_thread(serve.get_app_handle, MODELS_APP)
            return await asyncio.wait_for(getattr(handle, method).remote(), 10)
        except (RayServeException, RayError, TimeoutError):
            return None


def _routes(cls: type, access: Access, replicas: int) -> Any:
    # Other nodes come and go.
    pinned = {"label_selector": {"ray.io/node-id": access.node}} if access.node else {"resources": {_HEAD: 0.001}}
    return serve.deployment(
        serve.ingress()(cls),
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, **pinned},
        # Waiting is bounded where the work is: in each engine's queue.
        max_ongoing_requests=10_000,
        # A new replica is up before an old one goes.
        max_surge_percent=100,
        logging_config=LOGGING,
        **_DRAIN,
    )


def budget_application(access: Access, replicas: int) -> Any:
    return _routes(BudgetRoutes, access, replicas).bind(access)


def models_application(access: Access, models: list[ServedModel], engines: dict[str, Any]) -> Any:
    """`engines` holds handles to applications of their own, or else applications to deploy inside this one."""
    return _routes(ModelRoutes, access, 1).bind(access, models, engines)


def engine_application(spec: EngineSpec) -> Any:
    scaling = {
        "min_replicas": spec.min_replicas,
        "max_replicas": spec.max_replicas,
        # vLLM admits far more requests than it answers quickly.
        "target_ongoing_requests": min(128, max(1, spec.max_concurrent // 2)),
        "look_back_period_s": 15,
        "upscale_delay_s": 5,
        "downscale_delay_s": 300,
    }
    is_fixed = spec.min_replicas == spec.max_replicas
    environment = {"env_vars": thread_variables(spec.threads)}
    return serve.deployment(
        Replica,
        name=spec.key,
        ray_actor_options={"num_cpus": spec.cpus, "num_gpus": spec.gpus, "runtime_env": environment},
        max_ongoing_requests=spec.max_concurrent,
        max_queued_requests=spec.max_queued,
        max_constructor_retry_count=2,
        logging_config=LOGGING,
        **({"num_replicas": spec.max_replicas} if is_fixed else {"autoscaling_config": scaling}),
        **_DRAIN,
    ).bind(spec)
