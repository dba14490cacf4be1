"""A generator behind an OpenAI-compatible URL."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import openai

from privray.data.pairs import Conversation
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.synthesis.generators import Candidate, Generated, Sampling

_REQUESTS_AT_ONCE = 8
_RETRIES = 6


@dataclass(frozen=True)
class RemoteGenerator:
    """`name` is the URL and `revision` the model there. One request asks for up to `per_request` candidates."""

    name: str
    revision: str
    sampling: Sampling
    per_request: int
    key: str = field(repr=False)
    engine: str = "url"

    @staticmethod
    def check(url: str, model: str | None, sampling: Sampling) -> "RemoteGenerator":
        """Ask for one token. A `max_new_tokens` of zero asks for the default."""
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query:
            raise InputError("--generator goes on the receipt, so it cannot hold a key; set OPENAI_API_KEY")
        url, key = base_url(url), os.environ.get("OPENAI_API_KEY") or "none"
        sampling = sampling._replace(max_new_tokens=sampling.max_new_tokens or 256)
        client = openai.OpenAI(base_url=url, api_key=key, max_retries=1, timeout=60)
        try:
            generator = RemoteGenerator(url, model or _only_model(client), sampling, sampling.candidates, key)
            try:
                generator.ask(client, (("user", "Hello."),), generator.per_request, 1, 0)
            except openai.BadRequestError:
                # Some servers refuse `n` above 1.
                generator = replace(generator, per_request=1)
                generator.ask(client, (("user", "Hello."),), 1, 1, 0)
        except (openai.OpenAIError, PrivRayError) as error:
            raise InputError(f"--generator {url} cannot be used: {_cause(error)}") from None
        return generator

    def ask(self, client: openai.OpenAI, prompt: Conversation, count: int, max_tokens: int, seed: int) -> Generated:
        messages: Any = [{"role": role, "content": content} for role, content in prompt]
        reply = client.chat.completions.create(
            model=self.revision,
            messages=messages,
            n=count,
            max_tokens=max_tokens,
            temperature=self.sampling.temperature,
            seed=seed,
        )
        if not getattr(reply, "choices", None):
            raise PrivRayError("its answer is not a chat completion")
        candidates = [Candidate(c.message.content or "", c.finish_reason != "length") for c in reply.choices]
        return Generated([candidates], (reply.usage and reply.usage.completion_tokens) or 0)

    def start(self) -> "RemoteEngine":
        return RemoteEngine(self)


def base_url(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()


def _only_model(client: openai.OpenAI) -> str:
    try:
        models = [model.id for model in getattr(client.models.list(), "data", None) or []]
    except openai.APIStatusError:
        # A server with one model and no list takes any name. Any other fault shows at the first request.
        models = []
    if len(models) > 1:
        raise InputError(f"it serves {', '.join(models[:5])}{', …' * (len(models) > 5)}; give --generator-model")
    return models[0] if models else "default"


def _cause(error: Exception) -> str:
    # A server may quote the key that it refused.
    is_refused = isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError)
    return "it refused the key; set OPENAI_API_KEY" if is_refused else first_line(error)[:300]


class RemoteEngine:
    def __init__(self, generator: RemoteGenerator) -> None:
        self._generator, self._threads = generator, ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        self._client = openai.OpenAI(base_url=generator.name, api_key=generator.key, max_retries=_RETRIES)

    def generate(self, prompts: Sequence[Conversation], seed: int) -> Generated:
        count = self._generator.sampling.candidates
        try:
            each = list(self._threads.map(self._answer, prompts, range(seed, seed + count * len(prompts), count)))
        except openai.OpenAIError as error:
            raise PrivRayError(f"{self._generator.name} failed: {_cause(error)}") from None
        return Generated([one.candidates[0] for one in each], sum(one.tokens for one in each))

    def _answer(self, prompt: Conversation, seed: int) -> Generated:
        generator, tokens = self._generator, 0
        found: list[Candidate] = []
        # Some servers ignore `n`, and give one.
        while (missing := generator.sampling.candidates - len(found)) > 0:
            count, longest = min(missing, generator.per_request), generator.sampling.max_new_tokens
            try:
                reply = generator.ask(self._client, prompt, count, longest, seed + len(found))
            except openai.BadRequestError:
                return Generated([None], tokens)
            found, tokens = found + (reply.candidates[0] or []), tokens + reply.tokens
        return Generated([found], tokens)
