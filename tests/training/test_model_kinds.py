"""What is trained: each kind in the one loop, and a reward model against transformers' own forward pass."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import privray
from privray.data.pairs import Comparison
from privray.mechanisms.dp_sgd.gradient import PrivateGradient
from privray.models.sharding import ShardedModel, whole
from privray.models.source import find_model
from privray.models.tokenizing import PairEncoder
from privray.privacy.coins import Coins
from privray.privacy.noise import Noise
from privray.training import loop
from privray.training.export import export
from privray.training.kinds import MODEL_KINDS, REWARD_MODEL
from privray.workflows.align import workflow
from privray.workflows.align.options import RUN_OPTIONS
from tests import leave_one_out, tiny
from tests.helpers import HELD_OUT, SAMPLE, crashing, read_jsonl, slow, spent
from tests.workers import on_workers

pytestmark = pytest.mark.coarse_epsilon

CPU = torch.device("cpu")
TEXTS = [
    Comparison((("user", "Where is my order?"),), "Sorry, let me look.", "No.", False),
    Comparison((("user", "Hello"), ("assistant", "Hi"), ("user", "A refund, please")), "Yes", "Read the terms.", False),
]
NO_ENDING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def their_rewards(folder, texts, together=False):
    """Through the auto classes, with nothing of PrivRay's."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if (folder / "adapter_config.json").exists():
        padding = {"pad_token_id": tokenizer.pad_token_id} if together else {}
        model = AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1, **padding)
    else:
        model = AutoModelForSequenceClassification.from_pretrained(folder)
    chats = [
        [{"role": role, "content": content} for role, content in (*text.prompt, ("assistant", response))]
        for text in texts
        for response in (text.first, text.second)
    ]
    lay_out = partial(tokenizer.apply_chat_template, return_tensors="pt", return_dict=True, padding=True)
    with torch.no_grad():
        logits = [model.eval()(**lay_out(batch)).logits for batch in ([chats] if together else [[c] for c in chats])]
    return torch.cat(logits).view(len(texts), 2)


def stirred(module):
    """A head or an adapter at zero would hide the layers under it."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in module.parameters():
            if weight.requires_grad and not weight.any():
                weight.normal_(std=0.05)
    return module


def check_saved_rewards(folder, lora, packed):
    source = find_model(str(folder / "base"))
    tokenizer = REWARD_MODEL.tokenizer(source)
    module = stirred(REWARD_MODEL.start(source, "auto", lora, packed=packed))
    model = ShardedModel(module, CPU, torch.float32, 999, False)
    ours = model.score([PairEncoder(tokenizer, 200).encode(text) for text in TEXTS])
    export(model, tokenizer, folder / "model")
    assert ours.std() > 1e-3
    for together in (False, True):
        torch.testing.assert_close(their_rewards(folder / "model", TEXTS, together), ours, atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    ("name", "template", "pad"),
    [
        *((name, tiny.CHATML, None) for name in ("llama", "qwen3", "gpt2", "soft-capped", "alibi")),
        ("gpt_neox", None, None),
        ("llama", None, 2),
        ("llama", NO_ENDING, 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_saved_reward_model_gives_trainings_rewards(name, template, pad, lora, tmp_path, process_group):
    tiny.model(name, pad_token_id=pad).save_pretrained(tmp_path / "base")
    tiny.tokenizer(template).save_pretrained(tmp_path / "base")
    check_saved_rewards(tmp_path, lora, name in tiny.PACKED)


def clipped_sum(source, precision, lora, packed, pairs):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = ShardedModel(stirred(REWARD_MODEL.start(source, dtype, lora, packed=packed)), CPU, dtype, 1024, False)
    gradient = PrivateGradient(model, leave_one_out.CLIP_NORM, 0)
    # A slope of 1 keeps every pair's gradient above the clip norm.
    gradient.set(pairs, lambda _, scores: scores[:, 1] - scores[:, 0], Noise(Coins(b"k"), "test"), 1)
    return leave_one_out.flat(whole(weight.grad) for weight in model.trainable.values())


@pytest.mark.parametrize(
    "case",
    [
        ("bf16", 4, True),
        *(slow(case) for case in [("fp32", None, True), ("bf16", 4, False)]),
    ],
    ids=str,
)
def test_leaving_one_out_moves_a_reward_models_sum_by_at_most_the_clip_norm(case, process_group):
    leave_one_out.check(partial(clipped_sum, find_model(leave_one_out.MODEL), *case))


def on_each_worker(folder):
    check_saved_rewards(folder, 2, True)
    source, pairs = find_model(str(folder / "base")), tiny.random_pairs(5, seed=3)
    moved = clipped_sum(source, "fp32", None, True, pairs) - clipped_sum(source, "fp32", None, True, pairs[1:])
    assert 0.99 < float(moved.norm()) <= 1


@pytest.mark.slow
def test_a_head_of_one_row_is_shared_by_two_workers(tmp_path):
    tiny.save(tmp_path / "base", "llama")
    on_workers(2, on_each_worker, tmp_path)


def test_each_kind_has_a_command():
    assert {options.kind.name for options in RUN_OPTIONS.values()} == set(MODEL_KINDS)


@pytest.mark.parametrize("command", RUN_OPTIONS)
def test_each_kind_starts_with_no_preference_and_resumes_to_the_same_weights(command, tiny_model, tmp_path):
    train, release = getattr(privray, command.replace("-", "_")), tmp_path / "release"
    privray.release(SAMPLE, epsilon=2, out=release)
    options = {"model": tiny_model, "lora": True, "max_steps": 4, "checkpoint_every": 2}
    result = train(release, out=tmp_path / "whole", **options)
    assert result["parameters"]["training"]["model_kind"] == RUN_OPTIONS[command].kind.name
    assert read_jsonl(tmp_path / "whole/metrics.jsonl")[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    with crashing(loop.StageRun, "_step", on_call=3):
        train(release, out=tmp_path / "broken", **options)
    for other in set(RUN_OPTIONS) - {command}:
        with pytest.raises(privray.InputError, match=f"began as `privray {command}`"):
            getattr(privray, other.replace("-", "_"))(release, out=tmp_path / "broken", resume=True, **options)
    train(release, out=tmp_path / "broken", resume=True, **options)
    assert len({(tmp_path / run / "model/adapter_model.safetensors").read_bytes() for run in ("whole", "broken")}) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 2, "loss": "unbiased", "lora": True},
        slow({"method": "duchi", "epsilon": 4}),
        slow({"method": "piecewise", "epsilon": 4}),
        slow({"method": "dp-sgd", "epsilon": 12, "max_steps": 6, "batch_size": 50}),
        slow({"method": "dpo"}),
    ],
    ids=lambda options: options.get("method", "privdpo"),
)
def test_a_reward_model_learns_the_preference(options, tiny_model, tmp_path, monkeypatch):
    monkeypatch.delattr(loop, "Reference")
    out = tmp_path / "run"
    workflow.run(RUN_OPTIONS["fit-reward"].parse(data=SAMPLE, model=tiny_model, out=out, **options), Coins(b"k"))
    texts = [
        Comparison((("user", row["prompt"]),), row["chosen"], row["rejected"], True) for row in read_jsonl(HELD_OUT)
    ]
    rewards = their_rewards(out / "model", texts, together=True)
    assert (rewards[:, 0] > rewards[:, 1]).float().mean() > 0.75
    assert privray.verify(out)["ok"] and privray.verify(out / "model")["ok"]
    card = (out / "model/README.md").read_text()
    assert card.startswith("---\n") and "# A reward model" in card
    assert "command: fit-reward" in (out / "config.yaml").read_text()
    snippet, names = re.search(r"```python\n(.*?)```", card, re.S)[1], {}
    exec(snippet.replace("PATH_TO_THIS_FOLDER", str(out / "model")), names)
    assert names["reward"] != 0
    before = spent()
    with pytest.raises(privray.InputError, match="is a reward model"):
        privray.align(SAMPLE, model=out, epsilon=1, lora=True, out=tmp_path / "policy")
    assert spent() == before


@pytest.mark.parametrize("option", [{"sft": True}, {"beta": 0.1}, {"objective": "ipo"}], ids=str)
def test_what_only_a_policy_has_is_refused(option, tmp_path):
    with pytest.raises(privray.InputError, match=next(iter(option))):
        privray.fit_reward(SAMPLE, model="unread", epsilon=1, out=tmp_path / "run", **option)
