"""One replica of a set of weights: it checks and tokenises requests, for the model itself or an adapter on it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from privray.data.pairs import Comparison, Conversation
from privray.generation.protocols import Engine, Sampling, Sequence
from privray.models.source import ModelSource, find_model
from privray.runtime.errors import InputError, PrivRayError
from privray.serving.catalogue import Ask, EngineSpec, Piece, Prompt, Refusal, Weights

# A response as tokens, after its prompt's; and where it starts.
Scored = tuple[list[int], int]


class _TooLongError(InputError):
    pass


@dataclass(frozen=True)
class _Model:
    source: ModelSource
    encoder: Any
    ends: frozenset[int]


class Replica:
    """torch and transformers are imported in its methods, as the routes' process imports this module too."""

    def __init__(self, spec: EngineSpec) -> None:
        from privray.models.loading import load_config
        from privray.serving.models.runner import Runner

        self._spec, self._ids = spec, map(str, count())
        base = find_model(*spec.weights)
        self._vocabulary = load_config(base).get_text_config().vocab_size
        self._models = {spec.weights: _open(base)}
        self._runner = Runner(partial(_start, base, spec))

    def check_health(self) -> None:
        if self._runner.failure:
            raise PrivRayError(f"the engine failed with {type(self._runner.failure).__name__}")

    async def generate(self, ask: Ask) -> AsyncIterator[int | Refusal | list[Piece]]:
        """First a refusal or the prompts' token count, then pieces. Closing it frees the sequences."""
        from privray.serving.models.runner import Job

        model, loop = await self._model(ask.weights), asyncio.get_running_loop()
        try:
            prompts = [self._tokens(model, prompt, ask.max_tokens) for prompt in ask.prompts]
            self._require_known(list(ask.sampling.logit_bias), "logit_bias")
        except InputError as error:
            yield Refusal(str(error), "context_length_exceeded" if type(error) is _TooLongError else "invalid_request")
            return
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        job = Job(
            self._choices(model, ask, prompts),
            ask.stream,
            lambda item: loop.call_soon_threadsafe(inbox.put_nowait, item),
        )
        self._runner.submit(job)
        try:
            yield sum(map(len, prompts))
            while (pieces := await inbox.get()) is not None:
                if isinstance(pieces, PrivRayError):
                    raise pieces
                if isinstance(pieces, Exception):
                    # Its message might quote a prompt.
                    raise PrivRayError(f"the engine failed with {type(pieces).__name__}")
                yield pieces
        finally:
            self._runner.cancel(job)

    async def tokenize(self, weights: Weights, prompt: Conversation, responses: list[str]) -> list[Scored] | Refusal:
        """As training does."""
        encoder = (await self._model(weights)).encoder
        try:
            pairs = [encoder.encode(Comparison(prompt, response, response, False)) for response in responses]
        except InputError as error:
            return Refusal(str(error))
        return [([*pair.prompt.tolist(), *pair.responses[0].tolist()], len(pair.prompt)) for pair in pairs]

    async def log_probs(self, weights: Weights, responses: list[Scored]) -> list[float] | Refusal:
        ask = Ask(weights, [tokens for tokens, _ in responses], 0, Sampling(temperature=0, logprobs=0), echo=True)
        async with aclosing(self.generate(ask)) as answers:  # type: ignore[type-var]
            first, *rest = [answer async for answer in answers]
        if isinstance(first, Refusal):
            return first
        pieces: Any = rest[0]
        return [sum(word.logprob for word in piece.words[responses[piece.choice][1] :]) for piece in pieces]

    async def _model(self, weights: Weights) -> _Model:
        if weights not in self._models:
            self._models[weights] = await asyncio.to_thread(lambda: _open(find_model(*weights)))
        return self._models[weights]

    def _tokens(self, model: _Model, prompt: Prompt, max_tokens: int | None) -> list[int]:
        tokenizer, context = model.encoder.tokenizer, self._spec.context
        if isinstance(prompt, tuple):
            tokens = model.encoder.prompt_tokens(prompt)
        elif isinstance(prompt, str):
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            tokens = tokenizer.encode(prompt, verbose=False) or [start]
        else:
            tokens = prompt
        self._require_known(tokens, "prompt")
        if len(tokens) + (max_tokens or 1) > context:
            raise _TooLongError(
                f"this model takes {context} tokens in all, but the prompt has {len(tokens)} "
                f"and the response needs {max_tokens or 1}"
            )
        return tokens

    def _require_known(self, tokens: list[int], place: str) -> None:
        if not all(0 <= token < self._vocabulary for token in tokens):
            raise InputError(f"{place} has a token id outside the model's {self._vocabulary}")

    def _choices(self, model: _Model, ask: Ask, prompts: list[list[int]]) -> list[Any]:
        from privray.serving.models.runner import Choice

        next_turn = model.encoder.next_turn if isinstance(ask.prompts[0], tuple) else None
        stops, adapter = (*ask.stops, *filter(None, [next_turn])), model.source if model.source.base else None
        choices, seed = [], ask.sampling.seed
        for number in range(len(prompts) * ask.n):
            prompt = prompts[number // ask.n]
            sequence = Sequence(
                id=next(self._ids),
                prompt=prompt,
                adapter=adapter,
                max_tokens=self._spec.context - len(prompt) if ask.max_tokens is None else max(1, ask.max_tokens),
                sampling=replace(ask.sampling, seed=None if seed is None else (seed + number) % (1 << 63)),
                scores_prompt=ask.echo and ask.sampling.logprobs is not None,
            )
            choices.append(Choice(number, sequence, ask, model.encoder.tokenizer, model.ends, stops))
        return choices


def _open(source: ModelSource) -> _Model:
    from privray.models.loading import own_end_tokens
    from privray.models.tokenizing import PairEncoder, load_tokenizer

    # Nothing is cut short here: what is too long is refused.
    encoder = PairEncoder(load_tokenizer(source), 1 << 30)
    return _Model(source, encoder, frozenset({*encoder.end_tokens, *own_end_tokens(source)}))


def _start(base: ModelSource, spec: EngineSpec) -> Engine:
    import torch

    from privray.generation.local import start_engine

    torch.set_num_threads(spec.threads)
    return start_engine(spec.engine, base, spec.context, spec.gpus, spec.max_lora_rank)
