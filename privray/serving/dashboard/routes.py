"""The dashboard's pages. Without a token each is a sign-in page, whose script asks for it again with one.

So there is no cookie, and nothing for another site to ride on.
"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, HTMLResponse
from starlette.concurrency import run_in_threadpool

from privray.artifacts.erasure import open_erasures
from privray.ledger import erasures
from privray.ledger.names import Name
from privray.ledger.opening import AnyLedger
from privray.methods.checks import known_flaws
from privray.privacy.receipt import Receipt
from privray.reports import sign_off
from privray.reports.words import settings_of
from privray.runtime.errors import InputError, PrivRayError
from privray.serving import rendering
from privray.serving.catalogue import ServedModel
from privray.serving.rendering import error_page, rendered

router = APIRouter(include_in_schema=False)
_PAGES, _STATIC = ("/", "/account", "/receipt", "/sign-off", "/compare"), Path(__file__).with_name("static")
_FILES = {path.name: path for path in (_STATIC / "dashboard.css", _STATIC / "dashboard.js", sign_off.STYLE)}
Number = Annotated[int, Query(ge=0, lt=2**31)]


def is_open(path: str) -> bool:
    return path in _PAGES or path.removeprefix("/static/") in _FILES


@router.get("/static/{name}")
def static(name: str) -> Any:
    if name not in _FILES:
        return HTMLResponse(status_code=404)
    return FileResponse(_FILES[name], headers={"Cache-Control": "no-cache"})


@router.get("/")
async def overview(request: Request) -> HTMLResponse:
    return await _page(request, "overview", lambda ledger, _: {"accounts": ledger and ledger.accounts()})


@router.get("/account")
async def account(request: Request, name: Annotated[Name, Query()]) -> HTMLResponse:
    def read(ledger: Any, _: Any) -> dict[str, Any]:
        if ledger is None:
            raise InputError("the budget service is not running here")
        made = rendering.lineage(ledger.receipts(account=name))
        found = ledger.account(name)
        erased = (
            erasures.erasures(ledger.receipts(), name)
            if any(c.mechanism == erasures.MECHANISM for c in found.charges)
            else []
        )
        return {"account": found, "made": made, "erased": erased, "events": ledger.history(name)}

    return await _page(request, "account", read)


@router.get("/receipt")
async def receipt(request: Request, model: str | None = None, number: Number = 0) -> HTMLResponse:
    def read(ledger: Any, models: list[ServedModel]) -> dict[str, Any]:
        found, place, checks = _find_receipt(ledger, models, model, number)
        return {
            "receipt": found,
            "place": f"served as {model}" if model else place,
            "checks": checks,
            "erasures": _open_erasures(found, request.app.state.gate.ledger),
            "settings": settings_of(found),
            "query": {"model": model} if model else {"number": number},
        }

    return await _page(request, "receipt", read)


@router.get("/sign-off")
async def sign_off_page(request: Request, model: str | None = None, number: Number = 0) -> HTMLResponse:
    def read(ledger: Any, models: list[ServedModel]) -> dict[str, Any]:
        return {"sheet": sign_off.sheet(*_find_receipt(ledger, models, model, number), request.app.state.gate.ledger)}

    return await _page(request, "sign_off", read)


@router.get("/compare")
async def compare(request: Request) -> HTMLResponse:
    return await _page(request, "compare", lambda *_: {})


def _find_receipt(
    ledger: Any, models: list[ServedModel], model: str | None, number: int
) -> tuple[Receipt, str, sign_off.Checks]:
    """A served model's, or one that the ledger signed; where it was written; and who signed it."""
    own_key = ledger and ledger.public_key()
    if served := next((one for one in models if one.name == model and one.receipt), None):
        found = Receipt.model_validate(served.receipt)
        key = found.signature.public_key if found.signature else None
        signed = ledger.receipts(charge=found.charge_id) if ledger else []
        place = next((out for _, out, one in signed if one == found.as_parent()), f"served as {model}")
    elif ledger and not model and (signed := ledger.receipts(number=number)):
        (_, place, found), key = signed[0], own_key
    else:
        raise InputError("there is no such receipt")
    return found, place, sign_off.Checks(key, key == own_key, problems=known_flaws(found))


def _open_erasures(receipt: Receipt, ledger: AnyLedger) -> list[str]:
    """Asked at each visit, since a person may be forgotten after a model was deployed."""
    # A server of models alone may have no token for the budget service.
    with suppress(PrivRayError):
        return open_erasures(receipt, ledger)
    return []


async def _page(request: Request, name: str, read: Any) -> HTMLResponse:
    token, state = request.scope["token"], request.app.state
    if token is None or token.role == "spend":
        status = 401 if token is None else 403
        return rendered("sign_in", status, {"token": None}, {"WWW-Authenticate": "Bearer"})
    models = await state.models.served()

    def render() -> HTMLResponse:
        receipts = {model.name: Receipt.model_validate(model.receipt) for model in models if model.receipt}
        holding = {own: _open_erasures(found, state.gate.ledger) for own, found in receipts.items()}
        common = {"token": token, "models": models, "holding": holding, "has_ledger": state.ledger is not None}
        try:
            return rendered(name, 200, common | read(state.ledger, models))
        except InputError as error:
            return error_page(404, str(error), token)

    return await run_in_threadpool(render)
