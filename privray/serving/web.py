"""What both applications do for every request: tokens, the limit on bodies, and errors in OpenAI's shape."""

import hmac
import logging
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from privray.ledger.accounts import ConflictError, MissingError
from privray.ledger.opening import AnyLedger
from privray.ledger.tokens import Role, Token, digest
from privray.runtime.errors import BudgetError, InputError, PrivRayError
from privray.serving.rendering import error_page

MAX_BODY_BYTES = 2 << 20
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Problem


class ApiError(HTTPException):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        message, param = _whole(message), param and _whole(param)
        problem = Problem(message=message, type=_TYPES.get(status, "invalid_request_error"), param=param, code=code)
        self.body = ErrorBody(error=problem).model_dump()

    def response(self, scope: Scope) -> Response:
        """A page, for a browser that was opening one."""
        if scope["method"] == "GET" and Headers(scope=scope).get("accept", "").startswith("text/html"):
            # Every page opens without a token, so an address that asks for one is no page.
            if self.status_code in (401, 404):
                return error_page(404, "there is no such page", scope.get("token"))
            cause = self.body["error"]["message"]
            return error_page(self.status_code, cause, scope.get("token"), dict(self.headers or {}))
        return JSONResponse(self.body, self.status_code, self.headers)


def _whole(text: str) -> str:
    """A message may name a field as the client spelt it, with half a character."""
    return text.encode(errors="replace").decode()


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        # Never the value, which may be private.
        problem = error.errors()[0]
        place = ".".join(str(part) for part in problem["loc"][1:2] if problem["type"] != "json_invalid") or None
        cause = problem["msg"].removeprefix("Value error, ")
        cause = "is not supported" if problem["type"] == "extra_forbidden" else cause
        return ApiError(400, "invalid_request", f"{place or 'the JSON body'}: {cause}", place)
    if isinstance(error, HTTPException):
        refused = ApiError(
            error.status_code, "unknown_route" if error.status_code == 404 else "invalid_request", error.detail
        )
        refused.headers = error.headers
        return refused
    for kind, status, code in (
        (BudgetError, 409, "budget_exceeded"),
        (MissingError, 404, "not_found"),
        (ConflictError, 409, "conflict"),
        (InputError, 400, "invalid_request"),
    ):
        if isinstance(error, kind):
            return ApiError(status, code, str(error))
    # It names the database, which is for the operator.
    logging.getLogger("ray.serve").error(str(error))
    return ApiError(503, "unavailable", "the ledger cannot be reached; try again")


class Gate:
    """`root` is the digest of the server's PRIVRAY_TOKEN, an admin's unless the ledger knows it as something else."""

    def __init__(self, ledger: AnyLedger, root: str | None) -> None:
        self.ledger, self._root = ledger, root

    def identify(self, authorization: str) -> Token | None:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            return None
        token = self.ledger.identify(secret)
        if token is None and self._root and hmac.compare_digest(digest(secret), self._root):
            return Token("PRIVRAY_TOKEN", "admin", [])
        return None if token is None or token.revoked else token


class _Guard:
    """Refuses by default, and before a body is read. `is_open` names the paths that a stranger may ask for."""

    def __init__(self, app: ASGIApp, gate: Gate, is_open: Callable[[str], bool]) -> None:
        self._app, self._gate, self._is_open = app, gate, is_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Routes keep their whole paths, under whichever prefix Serve has given the application.
        scope["root_path"], headers, size = "", Headers(scope=scope), 0
        too_large = ApiError(413, "body_too_large", f"a request's body may have at most {MAX_BODY_BYTES:,} bytes")

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise too_large
            return message

        try:
            scope["token"] = await run_in_threadpool(self._gate.identify, headers.get("authorization", ""))
            if scope["token"] is None and not self._is_open(scope["path"]):
                raise unauthorized()
            if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise too_large
        except (ApiError, PrivRayError) as error:
            return await as_api_error(error).response(scope)(scope, receive, send)
        return await self._app(scope, counted, send)


def unauthorized() -> ApiError:
    return ApiError(401, "invalid_api_key", "the bearer token is missing, wrong or revoked")


class _Bearer(HTTPBearer):
    """As a dependency, it also tells OpenAPI that its route needs a token."""

    def __init__(self, *roles: Role) -> None:
        super().__init__(scheme_name="bearer")
        self._roles = roles

    async def __call__(self, request: HTTPConnection) -> Any:
        token = request.scope["token"]
        if token is None:
            raise unauthorized()
        if token.role not in self._roles:
            raise ApiError(403, "forbidden", f"this needs a token with the role {' or '.join(self._roles)}")
        return token


ANYONE, READER = Depends(_Bearer("read", "spend", "admin")), Depends(_Bearer("read", "admin"))
Anyone = Annotated[Token, ANYONE]
Spender = Annotated[Token, Depends(_Bearer("spend", "admin"))]
Admin = Annotated[Token, Depends(_Bearer("admin"))]
ERRORS: dict[int | str, Any] = {"4XX": {"model": ErrorBody}, "503": {"model": ErrorBody}}


def guarded_app(gate: Gate, is_open: Callable[[str], bool]) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(_Guard, gate=gate, is_open=is_open)

    async def answer(request: Request, error: Exception) -> Response:
        return as_api_error(error).response(request.scope)

    for kind in (HTTPException, RequestValidationError, PrivRayError):
        app.add_exception_handler(kind, answer)
    return app
