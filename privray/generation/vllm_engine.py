"""vLLM, stepped by its caller, and left with no text to handle.

Do all its work on the thread that started it. Each further one would bring OpenMP threads of its own, and slow all.
"""

import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch

from privray.generation.protocols import Sequence, Step, Token
from privray.models.loading import inner_matrices, load_config
from privray.models.sizing import ModelSize
from privray.models.source import ModelSource
from privray.runtime.errors import InputError, PrivRayError, first_line

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Adapters that one batch may mix. Others wait their turn.
_LORAS_AT_ONCE = 4

_ENVIRONMENT = {
    # The engine then dies with its actor, and takes no GPU memory with it.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # FlashInfer's sampler is compiled as the engine starts, by an nvcc that no wheel brings. vLLM's own needs none.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # On CPUs: GiB of attention cache, and no pinning, since two actors would pick the same cores.
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# The CPU build has no compiled mode and no fast bf16, and crashes on a seeded request whose prefill is split.
_ON_CPU = {"dtype": "float32", "enforce_eager": True, "enable_chunked_prefill": False}


class VllmEngine:
    def __init__(self, source: ModelSource, context: int, gpus: float = 0, max_lora_rank: int = 0) -> None:
        options: dict[str, Any] = {"gpu_memory_utilization": 0.9 * min(1, gpus)} if gpus else {}
        if 0 < gpus < 1:
            # vLLM sizes its cache by what is free as it starts, and would count a neighbour's weights as its own.
            share = 0.9 * gpus * torch.cuda.get_device_properties(0).total_memory
            options["kv_cache_memory_bytes"] = cache_bytes(source, share)
        if max_lora_rank:
            rank = next((rank for rank in _LORA_RANKS if rank >= max_lora_rank), max_lora_rank)
            options |= {"enable_lora": True, "max_loras": _LORAS_AT_ONCE, "max_lora_rank": rank}
            # With room for an adapter on its output layer, vLLM fails at the first prompt that it must score.
            options["lora_target_modules"] = sorted(inner_matrices(source))
        self._llm = start_vllm(source, context, max(1, int(gpus)), **options)
        self._sequences: dict[str, Sequence] = {}
        self._adapters: dict[str, Any] = {}

    def add(self, sequence: Sequence) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling, adapter = sequence.sampling, sequence.adapter
        parameters = SamplingParams(
            **asdict(sampling) | {"logit_bias": sampling.logit_bias or None},
            prompt_logprobs=sampling.logprobs if sequence.scores_prompt else None,
            max_tokens=sequence.max_tokens,
            ignore_eos=True,
            detokenize=False,
            stop_token_ids=list(sequence.ends),
            # A reply for each token costs as much as a small model's step does on a GPU.
            output_kind=RequestOutputKind.FINAL_ONLY if sequence.ends else RequestOutputKind.DELTA,
        )
        lora = self._lora(adapter) if adapter else None
        self._llm.llm_engine.add_request(
            sequence.id, {"prompt_token_ids": sequence.prompt}, parameters, lora_request=lora
        )
        self._sequences[sequence.id] = sequence

    def _lora(self, adapter: ModelSource) -> Any:
        from vllm.lora.request import LoRARequest

        if adapter.revision not in self._adapters:
            request = LoRARequest(adapter.revision, len(self._adapters) + 1, str(adapter.folder))
            if problem := self._llm.collective_rpc(_why_not_applied, args=(request,))[0]:
                raise PrivRayError(
                    f"vLLM cannot apply the adapter {adapter.name}: {problem}; "
                    "merge it into its base first, or use --engine transformers"
                )
            self._adapters[adapter.revision] = request
        return self._adapters[adapter.revision]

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


def cache_bytes(source: ModelSource, share: float) -> int:
    """Give what is left of an engine's `share` of a GPU for its attention cache."""
    needed = ModelSize.of(load_config(source)).to_generate(1, 2)
    if needed >= share:
        raise InputError(f"{source.name} needs over {needed / 2**30:.1f} GiB of a GPU, and has {share / 2**30:.1f}")
    return int(share - needed)


def _why_not_applied(worker: Any, request: Any) -> str | None:
    """vLLM checks only the last part of each weight's name, and then skips in silence any whose layer it cannot find.

    It has no public call that shows this. Comparing outputs with the base's would miss an adapter that is half applied.
    """
    loader = worker.model_runner.lora_manager
    try:
        adapter = loader._load_adapter(request)
        # This renames q_proj, k_proj and v_proj to the one layer that vLLM makes of them, and so on.
        loader._adapter_manager._create_merged_loras_inplace(adapter)
    # An error that reached vLLM would end its workers, and the other models on them.
    except Exception as error:
        return f"it does not load ({first_line(error)[:200]})"
    layers = loader._adapter_manager.modules
    # peft names the first of the experts' two matrices as their base layer.
    lost = sorted(name for name in adapter.loras if name.removesuffix(".base_layer") not in layers)
    return f"it would skip {len(lost)} of its {len(adapter.loras)} layers, such as {lost[0]}" if lost else None


def _tokens(ids: list[int], scores: Any, count: int) -> list[Token]:
    tokens = []
    for token, found in zip(ids, scores or [None] * len(ids), strict=True):
        ranked = sorted(((other, entry.logprob) for other, entry in (found or {}).items()), key=lambda pair: -pair[1])
        tokens.append(Token(token, found[token].logprob if found else None, tuple(ranked[:count])))
    return tokens


def start_vllm(source: ModelSource, context: int, tensor_parallel: int = 1, **options: Any) -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if not torch.cuda.is_available():
        # Some small kernels would be compiled at their first use, which stalls a request for a minute.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    from vllm import LLM

    return LLM(
        str(source.folder),
        tensor_parallel_size=tensor_parallel,
        # An actor holds all its GPUs on one node, so vLLM need not ask Ray for workers.
        distributed_executor_backend="mp" if tensor_parallel > 1 else "uni",
        max_model_len=context,
        # This is how a prompt's candidates share one prefill.
        enable_prefix_caching=True,
        generation_config="vllm",
        **({} if torch.cuda.is_available() else _ON_CPU) | options,
    )
