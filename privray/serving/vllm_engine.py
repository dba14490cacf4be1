"""vLLM, stepped by its caller, and left with no text to handle."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from privray.models.loading import inner_matrices
from privray.models.source import ModelSource
from privray.models.vllm import start_vllm
from privray.serving.catalogue import EngineSpec
from privray.serving.engine import Sequence, Step, Token

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Adapters that one batch may mix. Others wait their turn.
_LORAS_AT_ONCE = 4


class VllmEngine:
    def __init__(self, source: ModelSource, spec: EngineSpec) -> None:
        options: dict[str, Any] = {"gpu_memory_utilization": 0.9 * min(1, spec.gpus)} if spec.gpus else {}
        if spec.max_lora_rank:
            rank = next((rank for rank in _LORA_RANKS if rank >= spec.max_lora_rank), spec.max_lora_rank)
            options |= {"enable_lora": True, "max_loras": _LORAS_AT_ONCE, "max_lora_rank": rank}
            # With room for an adapter on its output layer, vLLM fails at the first prompt that it must score.
            options["lora_target_modules"] = sorted(inner_matrices(source))
        self._llm = start_vllm(source, spec.context, max(1, int(spec.gpus)), **options)
        self._sequences: dict[str, Sequence] = {}
        self._adapters: dict[str, Any] = {}

    def add(self, sequence: Sequence) -> None:
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling, adapter = sequence.sampling, sequence.adapter
        parameters = SamplingParams(
            **asdict(sampling) | {"logit_bias": sampling.logit_bias or None},
            prompt_logprobs=sampling.logprobs if sequence.scores_prompt else None,
            max_tokens=sequence.max_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        if adapter and adapter.revision not in self._adapters:
            number = len(self._adapters) + 1
            self._adapters[adapter.revision] = LoRARequest(adapter.revision, number, str(adapter.folder))
        lora = self._adapters[adapter.revision] if adapter else None
        self._llm.llm_engine.add_request(
            sequence.id, {"prompt_token_ids": sequence.prompt}, parameters, lora_request=lora
        )
        self._sequences[sequence.id] = sequence

    def remove(self, ids: Iterable[str]) -> None:
        self._llm.llm_engine.abort_request([name for name in ids if self._sequences.pop(name, None)])

    def step(self) -> list[Step]:
        steps = []
        for output in self._llm.llm_engine.step():
            sequence, new = self._sequences[output.request_id], output.outputs[0]
            count, prompt = sequence.sampling.logprobs or 0, None
            if output.prompt_logprobs:
                prompt = _tokens(sequence.prompt, output.prompt_logprobs, count)
            for token in _tokens(new.token_ids, new.logprobs, count):
                steps.append(Step(sequence.id, token, prompt))
                prompt = None
        return steps


def _tokens(ids: list[int], scores: Any, count: int) -> list[Token]:
    tokens = []
    for token, found in zip(ids, scores or [None] * len(ids), strict=True):
        ranked = sorted(((other, entry.logprob) for other, entry in (found or {}).items()), key=lambda pair: -pair[1])
        tokens.append(Token(token, found[token].logprob if found else None, tuple(ranked[:count])))
    return tokens
