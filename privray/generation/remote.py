"""The one client for OpenAI-compatible servers, and a generator behind one."""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from privray.data.pairs import Conversation
from privray.generation.protocols import Candidate, Generated, ResponseSettings
from privray.runtime.errors import InputError, PrivRayError, first_line

Reply = TypeVar("Reply")
_REQUESTS_AT_ONCE = 8
_TRIAL: Conversation = (("user", "Hello."),)
# These are given up in this order. Without `n` there is one choice, and without `temperature` it is 1.
_OPTIONAL = ("max_tokens", "temperature", "seed", "n")
# Only OpenAI and `privray serve` have a code for it. vLLM and llama.cpp say it in words.
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|too many tokens|maximum model length", re.IGNORECASE)


class StatusError(PrivRayError):
    """The server answered with an error. `status` leaves out its own words, which may quote the request."""

    status = ""
    is_refusal = is_too_long = False
    objects_to: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Endpoint:
    """`refused` names the settings that the server answers with HTTP 400.

    Unless it is sent only public text, no error repeats what the server said.
    """

    url: str
    model: str
    key_variable: str
    key: str = field(repr=False)
    gets_public_text: bool = False
    refused: frozenset[str] = frozenset()
    retries: int = 6

    @staticmethod
    def open(
        url: str, model: str | None, key_variable: str, flag: str, *, gets_public_text: bool = False
    ) -> "Endpoint":
        """With no `model`, take the server's only one. `flag` is the option that names a model."""
        if "@" in (parts := urlsplit(url)).netloc or parts.query:
            raise InputError(
                f"a server's URL goes in receipts and reports, so it cannot hold a key; set {key_variable}"
            )
        url = parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()
        server = Endpoint(url, model or "", key_variable, os.environ.get(key_variable) or "none", gets_public_text)
        if len(models := [model] if model else server.models()) > 1:
            raise InputError(f"{url} serves {', '.join(models[:5])}{', …' if len(models) > 5 else ''}; give {flag}")
        # A server with one model and no list takes any name. Any other fault shows at the first request.
        return replace(server, model=models[0] if models else "default")

    def models(self) -> list[str]:
        with suppress(StatusError, KeyError, TypeError):
            return [one["id"] for one in replace(self, retries=1).call("models")["data"]]
        return []

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        client = _client(self.url, self.key, self.retries)
        try:
            return client.post(path, body=body, cast_to=object) if body else client.get(path, cast_to=object)
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise InputError(f"{self.url} refused the key; set {self.key_variable}") from None
        except openai.APIStatusError as error:
            raise self._failure(path, error) from None
        except openai.OpenAIError:
            raise PrivRayError(f"{self.url} does not answer") from None

    def _failure(self, path: str, error: openai.APIStatusError) -> StatusError:
        names = ", ".join(name for name in (error.code, error.param) if isinstance(name, str) and name.isidentifier())
        status = f"HTTP {error.status_code}" + (f" ({names})" if names else "")
        words = f": {first_line(error)[:300]}" if self.gets_public_text else ""
        failure = StatusError(f"{self.url}/{path} answered {status}{words}")
        failure.status, failure.is_refusal = status, error.status_code == 400
        failure.is_too_long = failure.is_refusal and bool(_TOO_LONG.search(f"{error.code} {error.message}"))
        failure.objects_to = frozenset([error.param] if error.param else re.findall(r"\w+", error.message))
        return failure

    @property
    def counts_reasoning(self) -> bool:
        """OpenAI's reasoning models take only `max_completion_tokens`, which their hidden tokens use up too."""
        return "max_tokens" in self.refused

    def chat(self, prompt: Conversation, most_tokens: int, **settings: Any) -> tuple[list[Candidate], int]:
        """Give the server's choices, and the tokens that they took."""
        body = {name: value for name, value in settings.items() if name not in self.refused}
        body["max_completion_tokens" if self.counts_reasoning else "max_tokens"] = most_tokens
        reply = self.call("chat/completions", {"model": self.model, "messages": as_messages(prompt), **body})
        with suppress(KeyError, TypeError):
            choices = [(one["message"].get("content"), one.get("finish_reason")) for one in reply["choices"]]
            if choices:
                tokens = (reply.get("usage") or {}).get("completion_tokens") or 0
                return [Candidate(text or "", reason != "length") for text, reason in choices], tokens
        raise PrivRayError(f"the answer of {self.url} is not a chat completion")

    def adapted(self, trial: Callable[["Endpoint"], Reply]) -> tuple["Endpoint", Reply]:
        """Give up each setting that the server objects to, until a trial on public text passes."""
        try:
            return self, trial(replace(self, retries=1))
        except StatusError as error:
            # A server that refuses several choices may not say so.
            suspects = [name for name in _OPTIONAL if name in {*error.objects_to, "n"} - self.refused]
            if not error.is_refusal or error.is_too_long or not suspects:
                raise
        return replace(self, refused=self.refused | {suspects[0]}).adapted(trial)


@cache
def _client(url: str, key: str, retries: int) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key=key, max_retries=retries, http_client=_connections())


@cache
def _connections() -> openai.DefaultHttpxClient:
    """All clients share one pool, since each would read the system's certificates anew."""
    return openai.DefaultHttpxClient()


def as_messages(prompt: Conversation) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in prompt]


def in_parallel(request: Callable[[Any], Reply], items: Iterable[Any]) -> list[Reply]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


@dataclass(frozen=True)
class RemoteGenerator:
    """It is sent public prompts, and nothing else."""

    server: Endpoint
    sampling: ResponseSettings
    engine: str = "url"

    @staticmethod
    def check(url: str, model: str | None, sampling: ResponseSettings) -> "RemoteGenerator":
        """Try one request like the job's own. The result has the temperature that the server will really use."""
        sampling = sampling._replace(max_new_tokens=sampling.max_new_tokens or 256)
        try:
            server = Endpoint.open(url, model, "OPENAI_API_KEY", "--generator-model", gets_public_text=True)
            server, (made, _) = server.adapted(
                lambda tried: RemoteGenerator(tried, sampling)._ask(_TRIAL, sampling.candidates, 0)
            )
            if not any(text or finished for text, finished in made):
                raise InputError("it used up --max-new-tokens before it wrote a word, as reasoning models do; raise it")
        except PrivRayError as error:
            raise InputError(f"--generator cannot be used: {error}") from None
        return RemoteGenerator(
            server, sampling._replace(temperature=1.0) if "temperature" in server.refused else sampling
        )

    @property
    def name(self) -> str:
        return self.server.url

    @property
    def revision(self) -> str:
        return self.server.model

    def start(self) -> "RemoteGenerator":
        return self

    def generate(self, prompts: list[Conversation], seed: int) -> Generated:
        count = self.sampling.candidates
        answers = in_parallel(lambda item: self._answer(item[1], seed + item[0] * count), enumerate(prompts))
        return Generated([candidates for candidates, _ in answers], sum(tokens for _, tokens in answers))

    def _ask(self, prompt: Conversation, count: int, seed: int) -> tuple[list[Candidate], int]:
        _, most_tokens, temperature = self.sampling
        return self.server.chat(prompt, most_tokens, n=count, temperature=temperature, seed=seed)

    def _answer(self, prompt: Conversation, seed: int) -> tuple[list[Candidate] | str | None, int]:
        found: list[Candidate] = []
        tokens = 0
        # Some servers ignore `n`, and give one.
        while (missing := self.sampling.candidates - len(found)) > 0:
            try:
                made, used = self._ask(prompt, missing, seed + len(found))
            except StatusError as error:
                if not error.is_refusal:
                    raise
                if error.is_too_long:
                    return None, tokens
                # If it now refuses everything, for want of credit say, the job must stop and not drop its prompts.
                self._ask(_TRIAL, 1, 0)
                return f"the generator refused the prompt with {error.status}", tokens
            found, tokens = found + made, tokens + used
        return found, tokens
