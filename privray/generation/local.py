"""A generator whose weights PrivRay loads itself, on either local engine."""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

from privray.data.pairs import Conversation
from privray.generation.protocols import (
    Candidate,
    Engine,
    Generated,
    ResponseSettings,
    Sampling,
    Sequence,
    choose_engine,
    require_divisible,
)
from privray.models.loading import (
    has_fused_experts,
    inner_matrices,
    load_config,
    load_model,
    own_end_tokens,
    position_limit,
)
from privray.models.source import ADAPTER_CONFIG, ModelSource
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.runtime.errors import InputError

# An engine sets memory aside for its longest sequence, so a model's whole context is not asked for.
_MAX_PROMPT_TOKENS = 4096
# The start of the user's next turn is never longer than this.
_MARKER_TOKENS = 16


@dataclass(frozen=True)
class LocalGenerator:
    """`context` is the most tokens of a prompt and a response."""

    source: ModelSource
    engine: str
    sampling: ResponseSettings
    tensor_parallel: int
    context: int

    @staticmethod
    def of(source: ModelSource, engine: str, sampling: ResponseSettings, tensor_parallel: int = 1) -> "LocalGenerator":
        """Fit the settings to the model. A `max_new_tokens` of zero asks for the default."""
        config = load_config(source).get_text_config()
        limit = position_limit(config)
        sampling = sampling._replace(max_new_tokens=sampling.max_new_tokens or min(256, limit // 2))
        require_divisible(config, tensor_parallel)
        context = min(limit, _MAX_PROMPT_TOKENS + sampling.max_new_tokens)
        return LocalGenerator(source, engine, sampling, tensor_parallel, context)

    def require_usable(self, prompts: Collection[Conversation]) -> None:
        """Find out, before anything is spent, that the model loads and that it can answer some of these prompts."""
        encoder = PairEncoder(load_tokenizer(self.source), self.context)
        encoder.require_roles({tuple(role for role, _ in prompt) for prompt in prompts})
        if not any(len(encoder.prompt_tokens(prompt)) <= self.room for prompt in prompts):
            raise InputError(
                f"no prompt leaves room for --max-new-tokens {self.sampling.max_new_tokens} in the generator's "
                f"{self.context} positions"
            )
        # This is quick, as the weights are only mapped. Experts would be copied, so only their shapes are read.
        load_model(self.source, only_shapes=has_fused_experts(load_config(self.source)))

    @property
    def room(self) -> int:
        """The most tokens that a prompt may have."""
        return self.context - self.sampling.max_new_tokens

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def revision(self) -> str:
        return self.source.revision

    def start(self) -> "LocalWriter":
        return LocalWriter(self)


class LocalWriter:
    """Several threads may ask at once. They share one engine, so that its batch never drains between their shards.

    Prompts go in as training would tokenize them. With `stops_at_next_turn`, a base model's response ends where it
    starts to play the user.
    """

    def __init__(self, generator: LocalGenerator, *, stops_at_next_turn: bool = True) -> None:
        self.generator, source = generator, generator.source
        self.encoder = PairEncoder(load_tokenizer(source), generator.context)
        self._ends = tuple(sorted({*self.encoder.end_tokens, *own_end_tokens(source)}))
        self._next_turn = self.encoder.next_turn if stops_at_next_turn else None
        self._thread, self._ids = ThreadPoolExecutor(1), map(str, count())
        # vLLM holds the weights, and is given an adapter with each request.
        self._adapter = source if source.base and generator.engine == "vllm" else None
        rank = json.loads((source.folder / ADAPTER_CONFIG).read_bytes())["r"] if self._adapter else 0
        weights = source.weights if self._adapter else source
        starting = self._thread.submit(
            start_engine, generator.engine, weights, generator.context, generator.tensor_parallel, rank
        )
        self.engine = starting.result()
        self._running: dict[str, list[int]] = {}

    def generate(self, prompts: list[Conversation], seed: int) -> Generated:
        encoded = self._thread.submit(self.encode, prompts).result()
        made = dict(zip(encoded, self.complete(list(encoded.values()), seed), strict=True))
        texts = self._thread.submit(lambda: {n: list(map(self.decode, own)) for n, own in made.items()}).result()
        return Generated(
            list(map(texts.get, range(len(prompts)))), sum(len(one) for own in made.values() for one in own)
        )

    def encode(self, prompts: list[Conversation]) -> dict[int, list[int]]:
        """Tokenize the prompts that leave room for a response, by their places in `prompts`."""
        every = enumerate(map(self.encoder.prompt_tokens, prompts))
        return {number: tokens for number, tokens in every if len(tokens) <= self.generator.room}

    def decode(self, tokens: list[int]) -> Candidate:
        end = next((number for number, token in enumerate(tokens) if token in self._ends), None)
        text = self.encoder.tokenizer.decode(tokens[:end], skip_special_tokens=True)
        reply = text.partition(self._next_turn)[0] if self._next_turn else text
        return Candidate(reply, end is not None or reply != text)

    def complete(self, prompts: list[list[int]], seed: int) -> list[list[list[int]]]:
        """Give each prompt's candidates as tokens, up to and including any end token."""
        made = self._thread.submit(self._add, prompts, seed).result()
        while not self._running.keys().isdisjoint(name for own in made for name in own):
            self._thread.submit(self._step).result()
        return [list(own.values()) for own in made]

    def _add(self, prompts: list[list[int]], seed: int) -> list[dict[str, list[int]]]:
        candidates, most, temperature = self.generator.sampling
        made: list[dict[str, list[int]]] = [{next(self._ids): [] for _ in range(candidates)} for _ in prompts]
        # The longest go first, so that prompts of like lengths run together.
        for number in sorted(range(len(prompts)), key=lambda number: -len(prompts[number])):
            for own_seed, name in enumerate(made[number], seed + number * candidates):
                sampling, ends = Sampling(temperature, seed=own_seed), () if self._next_turn else self._ends
                self.engine.add(Sequence(name, prompts[number], self._adapter, most, sampling, False, ends))
            self._running |= made[number]
        return made

    def _step(self) -> None:
        over = []
        for step in self.engine.step() if self._running else []:
            if (tokens := self._running.get(step.sequence)) is None:
                continue
            tokens.append(step.token.id)
            has_next_turn = self._next_turn and self.decode(tokens[-_MARKER_TOKENS:]).finished
            if has_next_turn or step.token.id in self._ends or len(tokens) == self.generator.sampling.max_new_tokens:
                del self._running[step.sequence]
                over.append(step.sequence)
        if over:
            self.engine.remove(over)


def engine_for(source: ModelSource, asked: str | None, tensor_parallel: int = 1) -> str:
    """Choose as `choose_engine` does, but never vLLM for an adapter that it would not apply in full."""
    engine = choose_engine(asked, tensor_parallel)
    if engine == "vllm" and (reason := why_not_on_vllm(source)):
        if asked or tensor_parallel > 1:
            raise InputError(f"{reason}; merge it with `privray export`, or use --engine transformers")
        return "transformers"
    return engine


def why_not_on_vllm(source: ModelSource) -> str | None:
    if not source.base:
        return None
    adapter, name = json.loads((source.folder / ADAPTER_CONFIG).read_bytes()), f"an adapter on {source.base.name}"
    if adapter.get("peft_type") != "LORA" or adapter.get("use_dora"):
        return f"{name} is not plain LoRA"
    targets = {target.rpartition(".")[2] for target in adapter["target_modules"]}
    if not targets <= inner_matrices(source.base) or adapter.get("modules_to_save"):
        return f"{name} changes more than its inner layers"
    if adapter.get("rank_pattern") or adapter.get("alpha_pattern"):
        return f"{name} scales its layers differently, which vLLM ignores"
    return None


def start_engine(name: str, source: ModelSource, context: int, gpus: float = 0, max_lora_rank: int = 0) -> Engine:
    """Import and start the engine that `choose_engine` named. `gpus` may be a share of one."""
    if name == "vllm":
        from privray.generation.vllm_engine import VllmEngine

        return VllmEngine(source, context, gpus, max_lora_rank)
    from privray.generation.transformers_engine import TransformersEngine

    return TransformersEngine(source)
