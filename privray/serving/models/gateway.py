"""Finds a request's model, calls its replicas, and counts what happened."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException

from privray.artifacts.erasure import open_erasures
from privray.ledger.opening import AnyLedger
from privray.privacy.receipt import Receipt
from privray.runtime.errors import PrivRayError
from privray.serving.catalogue import BEFORE, Ask, Placed, Refusal, ServedModel
from privray.serving.web import ApiError

_RECHECK_SECONDS = 1
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Gateway:
    """`engines` has a Serve handle for each engine's key."""

    def __init__(self, models: list[ServedModel], engines: dict[str, Any], ledger: "AnyLedger | None" = None) -> None:
        self._ledger, self._erasures = ledger, dict[str, tuple[float, list[str]]]()
        self.models, self._engines = {model.name: model for model in models}, engines
        self._streams = {key: handle.options(stream=True) for key, handle in engines.items()}
        self._registry = CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "privray", "registry": self._registry}
        self._requests = Counter("requests", "Requests to a model, by how they ended", ["model", "outcome"], **shared)
        self._tokens = Counter("tokens", "Tokens read and generated", ["model", "kind"], **shared)
        self._open = Gauge("open_requests", "Requests that are running or waiting", ["model"], **shared)
        self._seconds = Histogram("request_seconds", "From arrival to the end", ["model"], buckets=_SECONDS, **shared)

    def model(self, name: str) -> ServedModel:
        if name not in self.models:
            # It keeps the model's receipt, since a reference that was fine-tuned holds the same people.
            if (own := self.models.get(name.removesuffix(BEFORE))) and own.reference:
                return replace(own, name=name, policy=own.reference)
            raise ApiError(404, "model_not_found", "no model of that name is served; see /v1/models", "model")
        return self.models[name]

    async def usable(self, name: str) -> ServedModel:
        """As `model`, but refuse one that holds a person who has been forgotten since it was deployed."""
        model = self.model(name)
        checked, erasures = self._erasures.get(name, (-math.inf, []))
        if self._ledger and model.receipt and time.monotonic() - checked > _RECHECK_SECONDS:
            # A server of models alone may have no token for the budget service. What it knew before still holds.
            with suppress(PrivRayError):
                erasures = await asyncio.to_thread(open_erasures, Receipt.model_validate(model.receipt), self._ledger)
            self._erasures[name] = time.monotonic(), erasures
        if erasures:
            raise ApiError(410, "model_withdrawn", f"this model {erasures[0]}", "model")
        return model

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    async def generate(self, model: ServedModel, ask: Ask) -> AsyncGenerator[Any, None]:
        """The prompts' token count, then lists of pieces. Closing it early cancels the work."""
        with self._counted(model.name):
            answers = self._streams[model.policy.on.key].generate.remote(ask)
            try:
                async for answer in answers:
                    if isinstance(_accepted(answer), int):
                        self._tokens.labels(model.name, "prompt").inc(answer)
                    else:
                        self._tokens.labels(model.name, "completion").inc(sum(piece.tokens for piece in answer))
                    yield answer
            except BaseException:
                answers.cancel()
                raise

    async def log_probs(self, model: ServedModel, reference: Placed, prompt: Any, responses: list[str]) -> list[Any]:
        """The responses' under the model and under its reference, and then their counts of tokens."""
        with self._counted(model.name):
            own = self._engines[model.policy.on.key]
            tokens = _accepted(await own.tokenize.remote(model.policy.weights, prompt, responses))
            both = [
                _accepted(await self._engines[placed.on.key].log_probs.remote(placed.weights, tokens))
                for placed in (model.policy, reference)
            ]
            return [*both, [len(whole) - start for whole, start in tokens]]

    @contextmanager
    def _counted(self, name: str) -> Iterator[None]:
        outcome, began = "cancelled", time.monotonic()
        try:
            with self._open.labels(name).track_inprogress():
                yield
            outcome = "done"
            self._seconds.labels(name).observe(time.monotonic() - began)
        except ApiError:
            outcome = "refused"
            raise
        except BackPressureError:
            outcome = "overloaded"
            raise ApiError(429, "rate_limit_exceeded", "too many requests are waiting for this model") from None
        except (RayError, RayServeException):
            outcome = "failed"
            raise ApiError(503, "unavailable", "the model's replica failed; try again") from None
        finally:
            self._requests.labels(name, outcome).inc()


def _accepted(answer: Any) -> Any:
    if isinstance(answer, Refusal):
        raise ApiError(400, answer.code, answer.message)
    return answer
