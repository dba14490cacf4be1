"""The models' routes on a real server, against transformers, peft and lm-evaluation-harness."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import privray
from tests.helpers import HELD_OUT, chat, files_holding, wait_until, write_jsonl

NAMES = ("full", "lora", "tuned")
NEVER_ENDS = {"logit_bias": {"2": -100}, "max_tokens": 200}


def load(folder):
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder)
    return PeftModel.from_pretrained(load(folder.parents[1] / "base"), folder)


def test_models_that_share_a_batch_each_give_their_own_greedy_text(site, runs):
    tokenizer, asks = (
        AutoTokenizer.from_pretrained(runs / "base"),
        [(name, "Hi " * n + "there") for name in NAMES for n in (1, 9)],
    )

    def ask(given):
        return site.openai.chat.completions.create(
            model=given[0], messages=chat(given[1]), temperature=0, max_tokens=24, logprobs=True, top_logprobs=2
        )

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(ask, asks))
    for (name, text), reply in zip(asks, replies, strict=True):
        prompt = tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, return_tensors="pt")
        made = load(runs / name / "model").generate(
            **prompt, max_new_tokens=24, return_dict_in_generate=True, output_logits=True
        )
        new = made.sequences[0, reply.usage.prompt_tokens :]
        assert reply.usage.completion_tokens == len(new)
        assert reply.choices[0].message.content.rstrip("\ufffd") == tokenizer.decode(
            new, skip_special_tokens=True
        ).rstrip("\ufffd")
        best = torch.cat(made.logits).log_softmax(-1).max(-1).values.tolist()
        words = reply.choices[0].logprobs.content
        assert [word.logprob for word in words] == pytest.approx(best[: len(words)], abs=2e-3)
        assert all(word.top_logprobs[0].token == word.token and len(word.top_logprobs) == 2 for word in words)
    assert len({reply.choices[0].logprobs.content[0].logprob for reply in replies}) == 6
    assert len(site.replicas("privray-engine")) == 2


def test_a_seeded_stream_adds_up_to_the_whole_reply(site):
    request = {
        "model": "lora",
        "messages": chat("Hello"),
        "n": 3,
        "seed": 7,
        "max_tokens": 30,
        "logit_bias": {"2": -100},
    }
    whole = site.openai.chat.completions.create(**request)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and whole.usage.completion_tokens == 90
    chunks = list(site.openai.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    deltas = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(d.delta.content for d in deltas if d.index == n) for n in range(3)] == texts
    assert len(deltas) > 3 and chunks[-1].usage == whole.usage
    stop = next(texts[0][n : n + 2] for n in range(8, 99) if texts[0][n : n + 2].isascii())
    [stopped] = site.openai.chat.completions.create(**request | {"n": 1}, stop=[stop]).choices
    assert (stopped.message.content, stopped.finish_reason) == (texts[0].partition(stop)[0], "stop")


def test_completions_take_several_prompts_and_echo_them(site):
    reply = site.openai.completions.create(
        model="full", prompt=["One", "Two é"], n=2, echo=True, max_tokens=0, logprobs=1
    )
    assert [choice.text for choice in reply.choices] == ["One", "One", "Two é", "Two é"]
    first = reply.choices[0].logprobs
    assert ("".join(first.tokens), first.token_logprobs[0], reply.usage.completion_tokens) == ("One", None, 0)
    streamed = site.openai.completions.create(model="full", prompt=[5, 6], max_tokens=5, temperature=0, stream=True)
    plain = site.openai.completions.create(model="full", prompt=[[5, 6]], max_tokens=5, temperature=0)
    assert "".join(chunk.choices[0].text for chunk in streamed) == plain.choices[0].text


@pytest.mark.slow
def test_lm_evaluation_harness_finds_what_it_finds_in_the_folder(site, runs, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("OPENAI_API_KEY", site.token)
    rows = [
        {"question": f"Ticket {n}: what now?", "choices": ["Restart it", "Wait", "No idea at all"], "label": n % 3}
        for n in range(5)
    ]
    source = {"data_files": {"test": str(write_jsonl(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "question"}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    write = {
        "task": "write",
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
    }
    for task in (choose, write):
        (tmp_path / f"{task['task']}.yaml").write_text(json.dumps(common | task))
    manager, folder = TaskManager(include_path=str(tmp_path), include_defaults=False), runs / "full/model"

    def answers(model, arguments, tasks=("choose", "write"), **more):
        found = lm_eval.simple_evaluate(
            model, arguments, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **more
        )
        return {task: [answer for row in found["samples"][task] for answer in row["filtered_resps"]] for task in tasks}

    served = answers(
        "local-completions",
        {"model": "full", "base_url": f"{site.url}/v1/completions", "tokenizer": str(folder), "max_length": 256},
        batch_size=4,
    )
    local = answers("hf", {"pretrained": str(folder)}, device="cpu")
    assert [score for score, _ in served["choose"]] == pytest.approx([score for score, _ in local["choose"]], abs=0.01)
    assert [text.rstrip("\ufffd") for text in served["write"]] == [text.rstrip("\ufffd") for text in local["write"]]
    route = {"model": "full", "base_url": f"{site.url}/v1/chat/completions"}
    assert any(answers("local-chat-completions", route, ["write"], apply_chat_template=True)["write"])


@pytest.mark.parametrize("name", NAMES)
def test_the_score_is_dpos_implicit_reward(name, site, runs):
    tokenizer, responses = AutoTokenizer.from_pretrained(runs / "base"), ["Restart it.", "No."]
    start = len(tokenizer.apply_chat_template(chat("Help"), add_generation_prompt=True)["input_ids"])

    @torch.no_grad()
    def log_prob(folder, response):
        ids = tokenizer.apply_chat_template(chat("Help", response), return_tensors="pt")["input_ids"]
        return float(
            load(folder)(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[start - 1 :].sum()
        )

    reference = runs / ("tuned/reference" if name == "tuned" else "base")
    expected = [0.1 * (log_prob(runs / name / "model", text) - log_prob(reference, text)) for text in responses]
    scored = site.http.post("/v1/score", json={"model": name, "prompt": "Help", "responses": responses}).json()
    assert [one["reward"] for one in scored["data"]] == pytest.approx(expected, abs=1e-3)
    # The release has new coins each time, so either reward alone may land near zero.
    assert max(map(abs, expected)) > 0.005


def test_each_model_carries_its_receipt(site, runs):
    assert [model.id for model in site.openai.models.list()] == list(NAMES)
    assert site.openai.models.retrieve("full").guarantee == "ε = 1 (vote)"
    assert site.http.get("/v1/models/lora/receipt").json() == json.loads((runs / "lora/receipt.json").read_text())


def test_refusals_name_their_cause_and_no_log_holds_a_prompt(site):
    secret = "a-private-prompt"
    request = {"model": "full", "messages": chat(secret)}
    for change, status, cause in (
        ({"model": "other"}, 404, "model_not_found"),
        ({"max_tokens": 256}, 400, "256 tokens in all"),
        ({"max_tokens": 256, "stream": True}, 400, "context_length_exceeded"),
        ({"tools": [{"type": "function"}]}, 400, "tools: is not supported"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"logit_bias": {"600": 1}}, 400, "logit_bias"),
        ({"n": 129}, 400, "128"),
        ({"messages": [{"role": "tool", "content": secret}]}, 400, "messages"),
        ({"user": "x" * (2 << 20)}, 413, "2,097,152 bytes"),
    ):
        with pytest.raises(openai.APIStatusError) as raised:
            site.openai.chat.completions.create(**request | change)
        answer = raised.value.response
        assert answer.status_code == status and cause in answer.text and secret not in answer.text
    assert site.http.post("/v1/completions", content=iter([b" " * (1 << 20)] * 3)).status_code == 413
    half = json.dumps({"model": "full", "prompt": "\ud800"})
    assert (
        site.http.post("/v1/completions", content=half, headers={"Content-Type": "application/json"}).status_code == 400
    )
    site.openai.chat.completions.create(**request, max_tokens=2, tools=[], tool_choice="auto")
    [logs] = {
        Path(file.path).parent
        for file in site.replicas("privray-engine")[0].open_files()
        if "python-core-worker" in file.path
    }
    assert not files_holding(logs, secret, site.token)


def test_a_full_queue_answers_429_and_recovers(site):
    def ask(_):
        return site.http.post("/v1/completions", json={"model": "full", "prompt": "a", **NEVER_ENDS})

    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(ask, range(40)))
    refused = [answer for answer in answers if answer.status_code != 200]
    assert len(answers) - len(refused) >= 8 and {answer.status_code for answer in refused} == {429}
    assert refused[0].json()["error"]["type"] == "rate_limit_error" and refused[0].headers["Retry-After"]
    assert site.metric("requests_total", outcome="overloaded") >= len(refused)
    assert ask(0).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_work(stream, site):
    def work():
        return sum(process.cpu_times().user for process in site.replicas("privray-engine"))

    def is_idle():
        before = work()
        time.sleep(0.3)
        return work() - before < 0.1

    request = {"model": "lora", "prompt": "a", "n": 128, "stream": stream, **NEVER_ENDS}
    cancelled, began = site.metric("requests_total", outcome="cancelled"), work()
    site.http.post("/v1/completions", json=request)
    whole, began = work() - began, work()
    try:
        with site.http.stream("POST", "/v1/completions", json=request, timeout=30 if stream else 0.3) as answer:
            next(answer.iter_lines())
    except httpx.ReadTimeout:
        assert not stream
    wait_until(lambda: site.metric("requests_total", outcome="cancelled") == cancelled + 1 and is_idle(), 60)
    assert work() - began < whole / 2 and site.metric("open_requests") == 0


def test_evaluate_finds_the_same_at_a_url_as_in_the_folder(site, runs, server, monkeypatch):
    monkeypatch.setenv("PRIVRAY_TOKEN", site.token)
    server.reply = lambda *_: ("tie", "stop")
    given = {"data": HELD_OUT, "max_pairs": 4, "judge": server.url, "judged_prompts": 2, "max_new_tokens": 4}
    served = privray.evaluate(site.url, served_model="lora", against="full", temperature=0, **given)
    local = privray.evaluate(runs / "lora", against=runs / "full", temperature=0, **given)
    for name in ("reward_margin", "drift", "characters", "opponent_characters"):
        assert served[name] == pytest.approx(local[name], abs=5e-3)
    with pytest.raises(privray.InputError, match="give served_model"):
        privray.evaluate(site.url, data=HELD_OUT)


def test_a_models_reference_answers_under_its_name(site, runs):
    def loss_of(name):
        asked = {"model": name, "prompt": "Where is my order?", "max_tokens": 0, "echo": True, "logprobs": 0}
        return sum(site.openai.completions.create(**asked).choices[0].logprobs.token_logprobs[1:])

    assert loss_of("lora:reference") == pytest.approx(loss_of("full:reference"), abs=1e-3) != loss_of("lora")
