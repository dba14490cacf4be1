"""The coordinator's routes. None waits while it changes the state, so they take turns."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response

from privray.federated.rounds import OutOfTurnError, Rounds
from privray.runtime.errors import InputError

PREFIX = "/federation"
_JSON_BYTES = 1 << 20


def application(rounds: Rounds, check_receipt: Callable[[dict[str, Any]], None]) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def sender(request: Request) -> str:
        silo = rounds.silo_of(request.headers.get("authorization", "").removeprefix("Bearer ").strip())
        if silo is None:
            raise HTTPException(401, "this is not the token of one of this federation's silos")
        return silo

    async def body(request: Request, _: Annotated[str, Depends(sender)]) -> bytes:
        content = bytearray()
        async for piece in request.stream():
            content += piece
            if len(content) > max(_JSON_BYTES, 4 * rounds.terms.size):
                raise HTTPException(413, "this is larger than any update")
        return bytes(content)

    @app.exception_handler(InputError)
    async def refused(_: Request, error: InputError) -> Response:
        return JSONResponse({"detail": str(error)}, 409 if isinstance(error, OutOfTurnError) else 400)

    @app.get(f"{PREFIX}/terms")
    async def terms(silo: Annotated[str, Depends(sender)]) -> dict[str, Any]:
        return {"silo": silo, "terms": rounds.terms.model_dump(), "is_done": rounds.phase == "done"}

    @app.put(f"{PREFIX}/receipt")
    async def join(silo: Annotated[str, Depends(sender)], content: Annotated[bytes, Depends(body)]) -> None:
        try:
            receipt = json.loads(content)
        except (ValueError, RecursionError):
            raise InputError("this is not a receipt") from None
        if receipt != rounds.state["receipts"].get(silo, ()):
            check_receipt(receipt)
            rounds.join(silo, receipt)

    @app.get(f"{PREFIX}/turn")
    async def turn(silo: Annotated[str, Depends(sender)]) -> dict[str, Any]:
        return rounds.turn(silo)

    @app.get(PREFIX + "/rounds/{number}/adapter", dependencies=[Depends(sender)])
    async def adapter(number: int) -> Response:
        if number != rounds.round:
            raise OutOfTurnError(f"this is round {rounds.round}")
        return Response(rounds.adapter().tobytes(), media_type="application/octet-stream")

    @app.put(PREFIX + "/rounds/{number}/{phase}")
    async def answer(
        number: int, phase: str, silo: Annotated[str, Depends(sender)], content: Annotated[bytes, Depends(body)]
    ) -> None:
        rounds.answer(silo, number, phase, content)

    return app
