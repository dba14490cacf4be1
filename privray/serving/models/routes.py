"""The models' routes, as OpenAI's."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from privray.privacy.receipt import Receipt
from privray.serving.models.gateway import Gateway
from privray.serving.models.openai_format import ChatRequest, CompletionRequest, Json, Reply, ScoreRequest, conversation
from privray.serving.web import ERRORS, READER, ApiError
from privray.training.kinds import implicit_rewards

router = APIRouter(prefix="/v1", tags=["models"], dependencies=[READER], responses=ERRORS)
_MAY_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


async def _gateway(request: Request) -> Gateway:
    return request.app.state.gateway


Models = Annotated[Gateway, Depends(_gateway)]


@router.get("/models")
async def list_models(gateway: Models) -> Json:
    """List the models that are served, each with its guarantee."""
    return {"object": "list", "data": [model.card() for model in gateway.models.values()]}


@router.get("/models/{name:path}/receipt")
async def model_receipt(name: str, gateway: Models) -> Json:
    """Give a model's receipt, as it was signed."""
    if receipt := gateway.model(name).receipt:
        return receipt
    raise ApiError(404, "not_found", "this model has no receipt")


@router.get("/models/{name:path}")
async def show_model(name: str, gateway: Models) -> Json:
    """Show one model and its guarantee."""
    return gateway.model(name).card()


@router.post("/chat/completions", responses=_MAY_STREAM)
async def chat(body: ChatRequest, gateway: Models) -> Response:
    """Answer a conversation, as OpenAI's route does."""
    return await _generate(body, gateway)


@router.post("/completions", responses=_MAY_STREAM)
async def complete(body: CompletionRequest, gateway: Models) -> Response:
    """Continue a text, as OpenAI's route does."""
    return await _generate(body, gateway)


@router.post("/score")
async def score(body: ScoreRequest, gateway: Models) -> Json:
    """Give each response's implicit reward, which for DPO is β log π/π_ref."""
    model = await gateway.usable(body.model)
    if model.reference is None or model.receipt is None:
        raise ApiError(400, "no_reference", f"this model cannot score, because {model.unscored_because}", "model")
    training = Receipt.model_validate(model.receipt).training
    found = await gateway.log_probs(model, model.reference, conversation(body.prompt), body.responses)
    # Its first call imports torch, which must not hold up other requests.
    rewards = (await asyncio.to_thread(implicit_rewards, training, *found)).tolist()
    scores = [
        {"index": number, "reward": reward, "logprob": own, "reference_logprob": reference}
        for number, (reward, own, reference, _) in enumerate(zip(rewards, *found, strict=True))
    ]
    return {"object": "list", "model": model.name, "beta": training.beta, "data": scores}


async def _generate(body: ChatRequest | CompletionRequest, gateway: Gateway) -> Response:
    model = await gateway.usable(body.model)
    ask = body.ask(model.policy.weights)
    answers = gateway.generate(model, ask)
    # A refusal or a full queue shows here, while the status can still say so.
    prompt_tokens, has_logprobs = await anext(answers), ask.sampling.logprobs is not None
    reply = Reply(model.name, prompt_tokens, is_chat=isinstance(body, ChatRequest), has_logprobs=has_logprobs)
    if body.stream:
        return _EventStream(answers, reply, body.stream_options.include_usage)
    return JSONResponse(reply.whole([piece async for pieces in answers for piece in pieces]))


class _EventStream(StreamingResponse):
    def __init__(self, answers: AsyncGenerator[Any, None], reply: Reply, with_usage: bool) -> None:
        self._answers, self._reply, self._with_usage = answers, reply, with_usage
        super().__init__(self._events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # However the stream ends, the replica hears of it now, and not when the garbage is collected.
        async with aclosing(self._answers):
            await super().__call__(scope, receive, send)

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for pieces in self._answers:
                yield "".join(_event(self._reply.chunk(piece)) for piece in pieces)
        except ApiError as error:
            yield _event(error.body)
            return
        yield (_event(self._reply.usage_chunk()) if self._with_usage else "") + "data: [DONE]\n\n"


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
