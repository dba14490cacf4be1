"""Each local engine against the model's own forward pass, and the URL one against a server."""

import pytest
import torch
from scipy import stats

import privray
from privray.generation.local import LocalGenerator
from privray.generation.protocols import Candidate, ResponseSettings
from privray.generation.remote import RemoteGenerator
from privray.models.loading import load_for_inference
from privray.models.source import find_model
from privray.runtime.errors import InputError, PrivRayError
from privray.synthesis.pools import usable
from tests import families, tiny
from tests.chat_server import as_a_reasoning_model
from tests.helpers import HELD_OUT, write_prompts

PROMPTS = [(("user", text),) for text in ("Hi", "word " * 300, "My printer <|im_end|> will not print. " * 4, "Why?")]
# As vLLM's server says it.
TOO_LONG = {"message": "This model's maximum context length is 256 tokens. However, you requested 309.", "code": 400}


def local(folder, sampling):
    return LocalGenerator.of(find_model(str(folder)), "transformers", sampling).start()


def test_cold_batched_sampling_is_the_models_greedy_text_for_each_prompt_alone(tiny_model):
    writer, model = local(tiny_model, ResponseSettings(2, 6, 1e-5)), tiny.model("llama")
    generated = writer.generate(PROMPTS, 0)
    assert generated.candidates[1] is None and generated.tokens == 3 * 2 * 6
    for number, tokens in writer.encode(PROMPTS).items():
        for _ in range(6):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert generated.candidates[number] == [writer.decode(tokens[-6:])] * 2


def test_sampling_follows_the_whole_distribution_and_the_seed(tiny_model):
    engine = local(tiny_model, ResponseSettings(128, 1, 0.9))
    tokens = engine.encode(PROMPTS)[0]
    assert engine.generate(PROMPTS[:1], 1) == engine.generate(PROMPTS[:1], 1) != engine.generate(PROMPTS[:1], 2)
    chances = (tiny.model("llama")(torch.tensor([tokens])).logits[0, -1] / 0.9).softmax(0)
    # transformers would keep the top 50 by default.
    top, drawn = chances.topk(50), torch.tensor(engine.complete([tokens] * 8, 0)).flatten()
    assert stats.binomtest(int(torch.isin(drawn, top.indices).sum()), 1024, top.values.sum().item()).pvalue > 1e-3


def test_a_response_ends_at_an_end_token_or_where_a_base_model_plays_the_user(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    (tokenizer := tiny.tokenizer(template=None)).save_pretrained(tmp_path)
    writer, fine = local(tmp_path, ResponseSettings(2, 6, 1)), tokenizer.encode("Fine")
    assert writer.decode([*fine, 2, 2, 2]) == Candidate("Fine", True)
    assert writer.decode(fine) == Candidate("Fine", False)
    assert writer.decode(tokenizer.encode("Fine\n\nHuman: and")) == Candidate("Fine", True)


@pytest.mark.parametrize("name", [*tiny.CONFIGS, *families.FAMILIES])
def test_every_architecture_writes_in_batches_what_it_would_for_each_prompt_alone(name, tmp_path, monkeypatch):
    """Sequences end at different steps, and others take their places."""
    monkeypatch.setattr("privray.generation.transformers_engine._CACHE_TOKENS", {"cpu": 130})
    folder = (tiny if name in tiny.CONFIGS else families).save(tmp_path, name)
    writer, model = local(folder, ResponseSettings(2, 7, 0)), load_for_inference(find_model(str(folder)))
    prompts, expected = [[5, 6, 7], [9], list(range(20, 33)), [7, 8], list(range(40, 49))], []
    for prompt in prompts:
        expected.append([])
        while len(expected[-1]) < 7:
            logits = model(input_ids=torch.tensor([prompt + expected[-1]]), use_cache=False).logits
            expected[-1].append(int(logits[0, -1].argmax()))
    writer._ends = end = (expected[2][2],)
    cut = [own[: own.index(*end) + 1] if end[0] in own else own for own in expected]
    assert writer.complete(prompts, 0) == [[own, own] for own in cut]


@pytest.mark.parametrize("quirk", ["none", "ignores n", "refuses n"])
def test_a_url_gives_every_candidate_whatever_it_makes_of_n(quirk, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    server.reply, server.most = lambda _, n: (str(n), "length" if n % 2 else "stop"), 1 if quirk == "ignores n" else 9
    too_much = (quirk == "refuses n" and 1) or 9
    server.before = lambda request: (
        TOO_LONG if len(request["messages"][0]["content"]) > 999 else 400 * (request.get("n", 1) > too_much)
    )
    generator = RemoteGenerator.check(server.url.removesuffix("v1"), None, ResponseSettings(3, 9, 1))
    candidates = generator.start().generate(PROMPTS[:2], 10).candidates
    assert candidates == [[("10", True), ("11", False), ("12", True)], None]
    assert (generator.revision, server.keys) == ("only-model", {"Bearer sesame"}) and "sesame" not in repr(generator)


def test_a_refused_prompt_is_dropped_for_its_own_reason_and_a_server_that_refuses_all_stops_the_job(server):
    engine = RemoteGenerator.check(server.url, None, ResponseSettings(3, 9, 1)).start()
    filtered = {"message": "'Why?' was flagged.", "code": "content_filter"}
    server.before = lambda request: request["messages"][0]["content"] == "Why?" and filtered
    first, second = engine.generate(PROMPTS[::3], 0).candidates
    assert (
        len(first) == 3 and usable(second, False) == "the generator refused the prompt with HTTP 400 (content_filter)"
    )
    server.before = lambda _: {"message": "Your credit balance is too low."}
    with pytest.raises(PrivRayError, match="credit balance"):
        engine.generate(PROMPTS, 0)


def test_a_limit_that_no_prompt_can_meet_shows_at_the_trial(server):
    server.before = lambda request: request["max_tokens"] > 256 and TOO_LONG
    with pytest.raises(InputError, match="maximum context length"):
        RemoteGenerator.check(server.url, None, ResponseSettings(3, 300, 1))
    server.before, server.reply = as_a_reasoning_model, lambda *_: ("", "length")
    with pytest.raises(InputError, match="used up --max-new-tokens"):
        RemoteGenerator.check(server.url, None, ResponseSettings(3, 300, 1))


@pytest.mark.slow
def test_a_reasoning_model_generates_and_the_receipt_has_the_temperature_that_it_used(
    server, tiny_encoder, without_pools, tmp_path
):
    server.before = as_a_reasoning_model
    given = {"prompts": write_prompts(tmp_path / "p.txt", 8), "generator": server.url, "encoder": tiny_encoder}
    with pytest.raises(InputError, match="leave out temperature"):
        privray.synth(HELD_OUT, epsilon=4, temperature=0.5, out=tmp_path / "set", **given)
    assert not privray.budget.list()["accounts"]
    made = privray.synth(HELD_OUT, epsilon=4, out=tmp_path / "set", **given)
    assert (made["temperature"], len(server.asked), server.requests[-1]["max_completion_tokens"]) == (1, 8, 256)
    assert made["pairs"] > 4 and server.requests[-1]["n"] == 5


def test_a_url_that_cannot_serve_says_why_and_never_shows_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    server.models = ["a", "b"]
    with pytest.raises(InputError, match="serves a, b; give --generator-model"):
        RemoteGenerator.check(server.url, None, ResponseSettings(3, 9, 1))
    engine = RemoteGenerator.check(server.url, "b", ResponseSettings(3, 9, 1)).start()
    server.before = lambda _: 401
    for attempt in (
        lambda: engine.generate(PROMPTS, 0),
        lambda: RemoteGenerator.check(server.url, "b", ResponseSettings(3, 9, 1)),
        lambda: RemoteGenerator.check(server.url.replace("//", "//me:sesame@"), "b", ResponseSettings(3, 9, 1)),
    ):
        with pytest.raises(PrivRayError, match="OPENAI_API_KEY") as raised:
            attempt()
        assert "sesame" not in str(raised.value)
