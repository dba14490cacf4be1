"""The real vLLM engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import privray
from privray.generation.local import LocalGenerator
from privray.generation.protocols import ResponseSettings
from privray.models.source import find_model
from tests.helpers import sentences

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


@pytest.mark.parametrize("lora", [False, True])
def test_rounds_give_vllm_each_rounds_weights_or_adapter(lora, tiny_encoder, tmp_path):
    sizes = {"rounds": 1, "round_prompts": 16, "candidates": 2, "max_new_tokens": 10, "batch_size": 4, "kl": 1000}
    given = {"epsilon": 8, "encoder": tiny_encoder, "lora": lora, "learning_rate": 5e-4 if lora else 2e-5}
    rows = [row | {"prompt": f"Name a fruit, number {n}."} for n, row in enumerate(sentences(40))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("privray.synthesis.steering.Change.gaming", lambda *_: None)
        found = privray.align(rows, model=MODEL, engine="vllm", out=tmp_path / "run", **sizes, **given)
    # Answers that the base wrote would be likelier under the base, which would make this negative.
    assert found["rounds"][0]["kl"] > 0 and privray.verify(tmp_path / "run")["ok"]
