"""The transformers engine, its sampler and the text of a choice, without a server."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from privray.generation.protocols import Sampling, Sequence, Step, Token
from privray.generation.sampling import Sampler, draw
from privray.generation.transformers_engine import TransformersEngine
from privray.models.source import find_model
from privray.serving.catalogue import Ask, Weights
from privray.serving.models.runner import Choice
from tests import tiny


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_sequences_that_come_and_go_score_as_each_would_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr("privray.generation.transformers_engine._CACHE_TOKENS", {"cpu": 80})
    engine, lm = TransformersEngine(find_model(str(tiny.save(tmp_path, name)))), tiny.model(name)
    prompts = [[5] * 3, [9], list(range(20, 31)), list(range(20, 31)), [7, 8], [3] * 12]
    waiting = [
        Sequence(str(n), p, None, 3 + 2 * n % 5, Sampling(seed=n, logprobs=2), True) for n, p in enumerate(prompts)
    ]
    sequences, tokens, most = list(waiting), {}, 0
    for turn in range(40):
        for _ in range(min(len(waiting), 1 + turn % 3)):
            engine.add(waiting.pop(0))
        steps = engine.step()
        most = max(most, len(steps))
        for step in steps:
            tokens.setdefault(step.sequence, step.prompt).append(step.token)
        engine.remove(s.id for s in sequences if len(tokens.get(s.id, [])) == len(s.prompt) + s.max_tokens)
    assert most >= 4
    for sequence in sequences:
        own = tokens[sequence.id]
        ids = torch.tensor([token.id for token in own])
        with torch.no_grad():
            expected = lm(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        assert len(own) == len(sequence.prompt) + sequence.max_tokens
        assert [t.logprob for t in own[1:]] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=2e-4)
        assert [t.likeliest[0][0] for t in own[1:]] == expected.argmax(-1).tolist()


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1, 1, 0), (0.5, 1, 0), (1.5, 0.7, 0), (1, 0.9, 4)])
def test_tokens_are_drawn_as_transformers_would_weigh_them(temperature, top_p, top_k):
    logits = torch.tensor([0.0, 1.5, -1, 1, 0.4, -0.3])
    sampler = Sampler(Sampling(temperature, top_p, top_k, seed=1))
    drawn = Counter(token.id for token in draw([sampler] * 4000, logits.expand(4000, -1)))
    warp = LogitsProcessorList(
        [TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 6), TopPLogitsWarper(top_p)]
    )
    chances = warp(None, logits[None].double())[0].softmax(-1)
    assert sorted(drawn) == chances.nonzero().flatten().tolist()
    assert chisquare([drawn[n] for n in sorted(drawn)], 4000 * chances[chances > 0]).pvalue > 0.001


def test_penalties_and_bias_follow_openais_formula():
    sampler = Sampler(Sampling(0, presence_penalty=0.5, frequency_penalty=0.3, logit_bias={2: 1.0}))
    # Token 0 falls from 2 to 1.2, 0.9 and 0.6; token 1 from 1.1 to 0.3; token 2 stands at 0.8.
    assert [draw([sampler], torch.tensor([[2, 1.1, -0.2]]))[0].id for _ in range(5)] == [0, 0, 1, 0, 2]


TOKENIZER = tiny.tokenizer()


@given(st.text("ab é😀", min_size=1, max_size=20), st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=2))
def test_a_stream_adds_up_to_the_text_before_the_first_stop(text, stops):
    tokens = TOKENIZER.encode(text, add_special_tokens=False)
    ask = Ask(Weights("", ""), ["Say:"], len(tokens), Sampling())
    sequence = Sequence("", TOKENIZER.encode("Say:"), None, len(tokens), ask.sampling, False)
    choice, said, taken = Choice(0, sequence, ask, TOKENIZER, frozenset(), tuple(stops)), "", 0
    while not choice.finish_reason:
        choice.take(Step("", Token(tokens[taken])))
        said, taken = said + getattr(choice.piece(), "text", ""), taken + 1
    so_far = TOKENIZER.decode(tokens[:taken])
    places = [so_far.index(stop) for stop in stops if stop in so_far]
    assert (said, choice.finish_reason) == ((text[: min(places)], "stop") if places else (text, "length"))
    assert not any(stop in said for stop in stops)
