"""The dashboard's pages. Without a token each is a sign-in page, whose script asks for it again with one.

So there is no cookie, and nothing for another site to ride on.
"""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.concurrency import run_in_threadpool

from privray.ledger import erasures
from privray.ledger.names import Name
from privray.privacy.receipt import Receipt
from privray.reports.pages import settings_of
from privray.runtime.errors import InputError
from privray.serving import views

router = APIRouter(include_in_schema=False)
_PAGES, _FILES = ("/", "/account", "/receipt", "/compare"), ("dashboard.css", "dashboard.js")
_SHOWN_AT_MOST = 200
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_TEMPLATES = Environment(
    loader=PackageLoader("privray.serving"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(chart_of=views.spending_chart, kind_of=views.kind_of, most=_SHOWN_AT_MOST)
_TEMPLATES.filters["when"] = lambda time: time[:16].replace("T", " ") + " UTC"
_TEMPLATES.filters["amount"] = lambda number: f"{float(number):.6g}"


def is_open(path: str) -> bool:
    return path in _PAGES or path.removeprefix("/static/") in _FILES


@router.get("/static/{name}")
def static(name: str) -> Any:
    if name not in _FILES:
        return HTMLResponse(status_code=404)
    return FileResponse(Path(__file__).with_name("static") / name, headers={"Cache-Control": "no-cache"})


@router.get("/")
async def overview(request: Request) -> HTMLResponse:
    return await _page(request, "overview", lambda ledger, _: {"accounts": ledger and ledger.accounts()})


@router.get("/account")
async def account(request: Request, name: Annotated[Name, Query()]) -> HTMLResponse:
    def read(ledger: Any, _: Any) -> dict[str, Any]:
        if ledger is None:
            raise InputError("the budget service is not running here")
        made = views.lineage(ledger.receipts(account=name))
        found = ledger.account(name)
        erased = (
            erasures.erasures(ledger.receipts(), name)
            if any(c.mechanism == erasures.MECHANISM for c in found.charges)
            else []
        )
        return {"account": found, "made": made, "erased": erased, "events": ledger.history(name)}

    return await _page(request, "account", read)


@router.get("/receipt")
async def receipt(
    request: Request, model: str | None = None, number: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> HTMLResponse:
    def read(ledger: Any, models: list[Any]) -> dict[str, Any]:
        own_key = ledger and ledger.public_key()
        if served := next((one for one in models if one.name == model and one.receipt), None):
            found, place = Receipt.model_validate(served.receipt), f"served as {served.name}"
            key = found.signature and found.signature.public_key
        elif ledger and (signed := ledger.receipts(number=number)):
            (_, place, found), key = signed[0], own_key
        else:
            raise InputError("there is no such receipt")
        return {"receipt": found, "place": place, "key": key, "own_key": own_key, "settings": settings_of(found)}

    return await _page(request, "receipt", read)


@router.get("/compare")
async def compare(request: Request) -> HTMLResponse:
    return await _page(request, "compare", lambda *_: {})


async def _page(request: Request, name: str, read: Any) -> HTMLResponse:
    token, state = request.scope["token"], request.app.state
    if token is None or token.role == "spend":
        status = 401 if token is None else 403
        return _rendered("sign_in", status, {"token": None}, {"WWW-Authenticate": "Bearer"})
    models = await state.models.served()
    common = {"token": token, "models": models, "has_ledger": state.ledger is not None}

    def render() -> HTMLResponse:
        try:
            return _rendered(name, 200, common | read(state.ledger, models))
        except InputError as error:
            return _rendered("missing", 404, common | {"cause": str(error)})

    return await run_in_threadpool(render)


def _rendered(name: str, status: int, values: dict[str, Any], headers: dict[str, str] | None = None) -> HTMLResponse:
    page = _TEMPLATES.get_template(f"{name}.html").render(page=name, **values)
    return HTMLResponse(page, status, _HEADERS | (headers or {}))
