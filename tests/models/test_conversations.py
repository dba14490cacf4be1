"""Templates that move, cut or add text, and responses of several turns."""

import re

import numpy as np
import pytest
import torch

import privray
from privray.data.pairs import NO_RESPONSE, Comparison
from privray.data.turns import as_json, pack_chat, tool_call
from privray.models.packing import TokenPair
from privray.models.policy import Policy
from privray.models.token_store import TokenStore, write_tokens
from privray.models.tokenizing import PairEncoder, with_template
from tests import tiny
from tests.data.layouts import TOOL, reply
from tests.helpers import chat

MOVES_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[{{ messages[0].content ~ '|' if loop.last and not loop.first }}"
    "{{ m.content }}]{% elif m.role == 'assistant' %}{{ m.content ~ eos_token }}{% endif %}{% endfor %}"
)
CUTS_REASONING = (
    "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}{{ eos_token if m.role != 'user' }}"
    "{% endfor %}{{ 'assistant:<think>\n' if add_generation_prompt }}"
)
ASKED = (("user", "Hi"),)
END = "<|im_end|>"


def seen(prompt, response, template=tiny.CHATML, max_length=1024):
    """The prompt, and the response with what is not scored in braces."""
    tokenizer = with_template(tiny.tokenizer(template))
    encoder, thumb = PairEncoder(tokenizer, max_length), Comparison(prompt, response, NO_RESPONSE, False)
    encoder.require_roles(thumb.layouts())
    pair = encoder.encode(thumb)
    [tokens], [mask] = pair.responses, pair.masks
    runs = map(tokenizer.decode, np.split(tokens, np.flatnonzero(np.diff(mask)) + 1))
    return tokenizer.decode(pair.prompt), "".join(f"{{{run}}}" if n % 2 else run for n, run in enumerate(runs))


def test_system_text_stays_where_inference_has_it():
    assert seen((("system", "Be brief"), *ASKED), "Yo", MOVES_SYSTEM) == ("[Be brief|Hi]", f"Yo{END}")


@pytest.mark.parametrize("response", ["<think>\nHm\n</think>\n\nYo", pack_chat([reply("Yo", reasoning_content="Hm")])])
def test_reasoning_is_scored_whether_the_template_cuts_it_or_ignores_it(response):
    assert seen(ASKED, response, CUTS_REASONING) == ("user:Hiassistant:<think>\n", f"Hm\n</think>\n\nYo{END}")
    assert seen(ASKED, response)[1] == f"<think>\nHm\n</think>\n\nYo{END}\n"


def test_every_assistant_turn_is_scored_and_no_other():
    turns = pack_chat(chat("Hi", "Yo", "Sure?", "Yes")[1:])
    assert seen(ASKED, turns)[1] == f"Yo{END}\n{{<|im_start|>user\nSure?{END}\n<|im_start|>assistant\n}}Yes{END}\n"
    assert seen(ASKED, turns, None)[1] == f" Yo{END}{{\n\nHuman: Sure?\n\nAssistant:}} Yes{END}"
    assert seen(ASKED, turns, CUTS_REASONING)[1].endswith(f"{{user:Sure?assistant:<think>\n}}\n</think>\n\nYes{END}")


def test_tools_and_calls_reach_the_template_or_are_refused():
    prompt, call = (("tools", as_json([TOOL])), *ASKED), pack_chat([reply("", tool_calls=[tool_call("add", {"a": 1})])])
    assert seen(prompt, call, None) == (
        f"Tools: {as_json([TOOL])}\n\nHuman: Hi\n\nAssistant:",
        f' <tool_call>{{"name": "add", "arguments": {{"a": 1}}}}</tool_call>{END}',
    )
    for example, lost in (((prompt, "Yo"), "the tools"), ((ASKED, call), "tool calls")):
        with pytest.raises(privray.InputError, match=f"leaves out {lost}"):
            seen(*example)


def test_text_that_has_been_through_the_template_is_not_put_through_again():
    formatted, response = seen(ASKED, "Yo")
    assert seen((("user", formatted.removeprefix("<s>")),), response) == (formatted, response)


def test_training_has_one_date():
    assert seen(ASKED, "Yo", "{{ strftime_now('%Y-%m-%d') if strftime_now is defined }}" + tiny.CHATML)[0].startswith(
        "2025-01-01<s>"
    )


def test_a_long_prompt_keeps_its_system_text_and_markers():
    prompt = (("system", "Be brief"), ("user", "Old"), ("assistant", "Older"), ("user", "Start" + " more" * 200 + "?"))
    expected = (
        r"<s><\|im_start\|>system\nBe brief<\|im_end\|>\n<\|im_start\|>user\n[ more]+\?<\|im_end\|>\n.*assistant\n"
    )
    assert re.fullmatch(expected, seen(prompt, "Yo", max_length=64)[0])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("sides", [1, 2])
def test_masked_scores_equal_a_naive_sum_after_a_trip_to_disk(packed, sides, tmp_path):
    rng, pairs = np.random.default_rng(0), []
    for pair in tiny.random_pairs(8):
        masks = tuple((rng.random(len(r)) < 0.5) | np.isin(np.arange(len(r)), (0, len(r) - 1)) for r in pair.responses)
        pairs.append(TokenPair(pair.prompt, pair.responses[:sides], masks[:sides] if len(pairs) % 4 else None))
    write_tokens(tmp_path / "a", ((pair, False) for pair in pairs))
    lm, naive = tiny.model("llama"), []
    for pair in pairs:
        for response, mask in zip(pair.responses, pair.masks, strict=True):
            log_probs = lm(torch.tensor([[*pair.prompt, *response]])).logits[0].log_softmax(-1)[len(pair.prompt) - 1 :]
            naive.append(sum(log_probs[n, token] for n, token in enumerate(response) if mask[n]))
    ours = Policy(lm, packed=packed)(TokenStore([tmp_path / "a"]).pairs(range(8)))
    torch.testing.assert_close(ours, torch.stack(naive).view(8, sides), atol=1e-3, rtol=1e-4)


def test_inspect_shows_an_example_as_the_model_sees_it(tiny_model):
    found = privray.inspect([{"prompt": "Hi", "chosen": "Yo", "rejected": "No"}], model=tiny_model)
    assert [runs[0]["text"] for runs in found["as_the_model_sees_it"].values()] == [*seen(ASKED, "Yo"), f"No{END}\n"]


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_the_readmes_recipes_give_trl_the_tokens_of_align(template, tmp_path, monkeypatch):
    from privray.data.pair_files import part_files, read_part

    rows = [{"prompt": f" Is it {n}?\n", "chosen": " Yes. ", "rejected": "No.\n"} for n in range(3)]
    privray.release(rows, epsilon=1, out=tmp_path / "a")
    monkeypatch.chdir(tmp_path / "a")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    plain, exact = re.findall(r"```python\n(.*?)```", (tmp_path / "a/README.md").read_text(), re.S)
    names = {"model": tiny.save(tmp_path / "model", "llama"), "tokenizer": tiny.tokenizer(template)}
    names["model"] = str(names["model"])
    exec(plain.replace("DPOConfig(", f"DPOConfig({str(tmp_path)!r}, use_cpu=True, bf16=False, max_steps=1, "), names)
    assert not re.search(r"privray\.\w+\.|\b_[a-z]", exact)
    if template:
        from trl import DPOTrainer

        given = {"args": names["config"], "train_dataset": names["pairs"], "processing_class": names["tokenizer"]}
        made = DPOTrainer(names["model"], **given)
    else:
        exec(exact, names)
        made = names["trainer"]
        assert made.train().global_step == 1
    encoder = PairEncoder(with_template(tiny.tokenizer(template)), 1024)
    for theirs, (text, won) in zip(made.train_dataset, read_part(part_files(tmp_path / "a/pairs")[0]), strict=True):
        pair = encoder.encode(text)
        ours = [tokens.tolist() for tokens in (pair.prompt, pair.responses[won], pair.responses[not won])]
        assert [theirs[name] for name in ("prompt_ids", "chosen_ids", "rejected_ids")] == ours
