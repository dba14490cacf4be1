"""The routes at the root, which whichever application holds `/` answers: health, metrics and the schema."""

from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.concurrency import run_in_threadpool

import privray
from privray.ledger.accounts import State
from privray.ledger.balances import Balance
from privray.serving.web import ERRORS, MAX_BODY_BYTES, READER

router = APIRouter(tags=["operations"], responses=ERRORS)
OPEN_PATHS = ("/healthz", "/openapi.json")


@router.get("/healthz")
def health(request: Request) -> dict[str, str]:
    """Answer 200, or 503 if the ledger, which holds the tokens too, cannot be reached."""
    request.app.state.gate.identify("Bearer health-check")
    return {"status": "ok"}


@router.get("/metrics", dependencies=[READER], responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> PlainTextResponse:
    """Give spending and request metrics, for Prometheus."""
    ledger = request.app.state.ledger
    accounts = await run_in_threadpool(ledger.balances) if ledger else []
    return PlainTextResponse(generate_latest(_Spending(accounts)) + await request.app.state.models.metrics())


@router.get("/openapi.json", include_in_schema=False)
def schema(request: Request) -> dict[str, Any]:
    """Describe both applications' routes, since they share a port."""
    from privray.serving import budget
    from privray.serving.models import routes

    description = f"A request's body may have {MAX_BODY_BYTES:,} bytes. Errors have OpenAI's shape."
    whole = FastAPI(title="PrivRay", version=privray.__version__, description=description)
    for own in (routes.router, router, *([budget.router] if request.app.state.ledger else [])):
        whole.include_router(own)
    return whole.openapi()


class _Spending:
    """Read from the ledger at each scrape, so every replica gives the same figures."""

    def __init__(self, accounts: list[Balance]) -> None:
        self._accounts = accounts

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for amount in ("epsilon", "delta"):
            spent = GaugeMetricFamily(f"privray_spent_{amount}", "With reservations", labels=["account", "unit"])
            cap = GaugeMetricFamily(f"privray_cap_{amount}", "Absent if there is none", labels=["account", "unit"])
            for account in self._accounts:
                for family, guarantee in ((spent, account.spent()), (cap, account.cap)):
                    if guarantee:
                        family.add_metric([account.name, guarantee.unit], float(getattr(guarantee, amount)))
            yield from (spent, cap)
        charges = GaugeMetricFamily("privray_charges", "Charges that stand", labels=["account", "state"])
        for account in self._accounts:
            charges.add_metric([account.name, State.RESERVED], account.tally.reserved)
            charges.add_metric([account.name, State.COMMITTED], account.tally.committed)
        used = GaugeMetricFamily("privray_budget_used", "From 0 to 1; absent with no cap", labels=["account"])
        for account in self._accounts:
            if (share := account.share_used()) is not None:
                used.add_metric([account.name], share)
        yield from (charges, used)
