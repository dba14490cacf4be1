"""The real vLLM engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from privray.generation.local import LocalGenerator
from privray.generation.protocols import ResponseSettings
from privray.models.source import find_model

pytestmark = pytest.mark.vllm
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [(("user", text),) for text in ("Name a fruit.", "word " * 9000, "Say what a ledger is for. " * 40, "2+2=")]


def test_vllm_gives_transformers_greedy_text_from_one_prefill_and_repeats_its_samples():
    def generator(engine, temperature):
        return LocalGenerator.of(find_model(MODEL), engine, ResponseSettings(3, 12, temperature))

    engine = generator("vllm", 0).start()
    scheduler = engine.engine._llm.llm_engine.engine_core.engine_core.scheduler
    computed, schedule = [], scheduler.schedule

    def counting(*given, **named):
        computed.append((step := schedule(*given, **named)).total_num_scheduled_tokens)
        return step

    scheduler.schedule = counting
    greedy = generator("transformers", 1e-5).start().generate(PROMPTS, 0)

    engine.generator = generator("vllm", 0.9)
    sampled = engine.generate(PROMPTS, 1)
    prompt_tokens = sum(map(len, engine.encode(PROMPTS).values()))
    assert sum(computed) - sampled.tokens < 2 * prompt_tokens
    assert sampled.candidates[1] is None and len(set(sampled.candidates[2])) == 3
    with ThreadPoolExecutor() as threads:
        same, other = threads.map(engine.generate, [PROMPTS] * 2, (1, 99))
    assert same == sampled != other

    engine.generator = generator("vllm", 0.01)
    assert engine.generate(PROMPTS, 0) == greedy

    # More tokens than one step takes, so that vLLM would split a prefill if it could.
    long = [(("user", f"{word} " * (scheduler.max_num_scheduled_tokens * 3 // 5)),) for word in ("yes", "no")]
    assert all(engine.generate(long, 0).candidates)
