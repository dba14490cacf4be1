"""Templates that treat the last turn or a thought apart, and pairs that lose their difference to the length limit."""

import json

import pytest
from peft import AutoPeftModelForCausalLM

import privray
from tests.helpers import chat, sentences, spent

LAST_APART = (
    "{% for m in messages %}{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('one or other') }}"
    "{% endif %}[{{ m.role }}]{{ m.thinking or '' }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "{{ '[last]' if loop.last and m.role == 'assistant' else '[end]' }}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
OPENS_A_THOUGHT = (
    "{% for m in messages %}{{ m.role }}: "
    "{{ '<think></think>' if m.role == 'assistant' and '</think>' not in m.content }}"
    "{{ m.content }}{{ eos_token }}{% endfor %}{{ 'assistant: <think>\n' if add_generation_prompt }}"
)


def seen(row, model, template):
    shown = privray.inspect([row], model=model, chat_template=template)["as_the_model_sees_it"]
    return {name: "".join(run["text"] for run in runs) for name, runs in shown.items()}


def test_one_token_closes_a_reply_that_another_follows(tiny_model):
    row = {"chosen": chat("q", "a", "more", "b"), "rejected": chat("q", "c", "more", "d")}
    text = seen(row, tiny_model, LAST_APART)["chosen"]
    assert "a[end][user]more[end][assistant]b[last]" in text and text.count("[last]") == 1


def test_a_call_after_a_thought_is_tried_as_the_data_has_it(tiny_model):
    call = {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [{"name": "f"}]}
    row = {"prompt": chat("q"), "chosen": [call], "rejected": chat("q", "no")[1:]}
    assert '"name": "f"' in seen(row, tiny_model, LAST_APART)["chosen"]
    with pytest.raises(privray.InputError, match=r"refuses the turns.*: one or other"):
        seen(row | {"chosen": [call | {"content": "text too"}]}, tiny_model, LAST_APART)


def test_a_thought_that_was_cut_off_is_scored_inside_the_one_that_the_prompt_opened(tiny_model):
    shown = seen({"prompt": "q", "chosen": "<think>\nlet me", "rejected": "b"}, tiny_model, OPENS_A_THOUGHT)
    whole = shown["prompt"] + shown["chosen"]
    assert "<think>\nlet me" in whole and whole.count("think>") == 1


@pytest.mark.parametrize("method", ["privdpo", "dp-sgd"])
def test_pairs_that_are_equal_once_cut_are_counted_before_the_charge(method, tiny_model, tmp_path):
    start = "Thank you for writing to us about this. " * 5
    alike = [row | {side: start + row[side] for side in ("chosen", "rejected")} for row in sentences(6)]
    warnings = privray.inspect(alike + sentences(4, seed=1), model=tiny_model, max_length=32)["warnings"]
    assert any(said.startswith("6 of 10 pairs have two equal responses") for said in warnings)
    with pytest.raises(privray.InputError, match="cut to max_length=32, so there is nothing to learn"):
        privray.fit_reward(alike, model=tiny_model, max_length=32, epsilon=4, method=method, out=tmp_path / "run")
    assert not spent()


def test_an_adapter_on_the_embedding_trains(tiny_model, tmp_path):
    (file := tmp_path / "lora.json").write_text(
        json.dumps({"r": 2, "lora_alpha": 4, "target_modules": ["embed_tokens"]})
    )
    run = privray.align(sentences(8), model=tiny_model, epsilon=4, peft_config=file, out=tmp_path / "run")
    layer = AutoPeftModelForCausalLM.from_pretrained(run["model"]).get_input_embeddings()
    assert layer.lora_embedding_A["default"].abs().sum() > 0
