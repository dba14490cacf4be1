"""`align --objective sft`: conversations with no votes."""

import math
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import privray
from privray.cli.main import main
from privray.data.pairs import MISSING_RESPONSE
from privray.data.turns import as_text
from tests.helpers import chat, outcomes, read_jsonl, sentences, spent, write_jsonl

pytestmark = pytest.mark.coarse_epsilon

TURNS = chat("q", "a", "more", "b")
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in TURNS]


def chats(count, seed=0):
    return [{"messages": chat(row["prompt"], f"Thank you. {row['chosen']}")} for row in sentences(count, seed)]


@pytest.mark.parametrize(
    ("row", "options", "learnt"),
    [
        ({"messages": TURNS}, {}, "a\nmore\nb"),
        ({"messages": [*TURNS, TURNS[0]]}, {}, "a\nmore\nb"),
        ({"conversations": SHAREGPT}, {}, "a\nmore\nb"),
        ({"prompt": "q", "completion": "a"}, {}, "a"),
        ({"prompt": TURNS[:1], "completion": TURNS[1:2]}, {}, "a"),
        ({"instruction": "q", "input": "", "output": "a"}, {}, "a"),
        ({"x": "q", "y": "a"}, {"columns": "prompt=x,completion=y"}, "a"),
    ],
)
def test_each_layout_gives_the_question_and_every_reply(row, options, learnt, tmp_path):
    [(prompt, response, _)] = outcomes(file := write_jsonl(tmp_path / "a.jsonl", [row]), **options)
    assert (prompt, as_text(response)) == ((("user", "q"),), learnt)
    assert privray.inspect(file, **options)["feedback"] == "conversations"


def test_a_conversation_with_no_reply_is_skipped(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": TURNS}, {"messages": TURNS[:1]}])
    assert outcomes(file)[1] == MISSING_RESPONSE.reason


@pytest.mark.parametrize(
    "words",
    [
        "release",
        "align --model M",
        "align --model M --method dp-sgd",
        "align --model M --objective sft --method privdpo",
        "align --model M --objective sft --method central",
        "fit-reward --model M",
    ],
)
def test_the_vote_methods_refuse_them_and_say_why(words, tiny_model, tmp_path, capsys):
    command, *flags = words.replace("M", str(tiny_model)).split()
    file = write_jsonl(tmp_path / "a.jsonl", chats(4))
    assert main([command, str(file), *flags, "--epsilon", "1", "--out", str(tmp_path / "out")]) == 2
    said = capsys.readouterr().err
    assert "--objective sft" in said and "votes" in said and not spent()


def test_votes_are_not_taken_for_conversations(tiny_model, tmp_path):
    rows = [{"prompt": "q", "completion": "a", "label": False}]
    with pytest.raises(privray.InputError, match="cannot train on thumbs"):
        privray.align(rows, model=tiny_model, objective="sft", epsilon=1, out=tmp_path / "run")


def test_the_loss_and_its_gradient_are_trls(tiny_model, tmp_path):
    row = {"prompt": chat("Is the kiln on?"), "completion": chat("", "It is on, since noon.")[1:]}
    run = privray.align([row], model=tiny_model, objective="sft", method="dpo", out=tmp_path / "run")
    [ours] = read_jsonl(Path(run["out"], "metrics.jsonl"))
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    config = SFTConfig(tmp_path / "trl", max_steps=1, logging_steps=1, use_cpu=True, bf16=False, report_to=[])
    data, tokenizer = datasets.Dataset.from_list([row]), AutoTokenizer.from_pretrained(tiny_model)
    (trainer := SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)).train()
    theirs = trainer.state.log_history[0]
    assert [ours["loss"], ours["gradient_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-3)
    found = privray.evaluate(run["out"], data=[row], samples=0)
    assert found["loss"] - found["loss_change"] == pytest.approx(theirs["loss"], rel=1e-3)


def test_a_private_run_learns_is_audited_and_starts_a_later_one(tiny_model, tmp_path):
    privray.budget.create("team", unit="annotator-records", epsilon=13, delta=1e-4)
    rows = [row | {"user_id": n // 2} for n, row in enumerate(chats(240))]
    options = {"epsilon": 12, "account": "team", "max_steps": 12, "batch_size": 24, "max_length": 64}
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    run = privray.align(file, model=tiny_model, objective="sft", out=tmp_path / "run", **options)
    assert (run["mechanism"], run["unit"], run["parameters"]["records"]) == ("dp-sgd", "annotator-records", 120)
    assert privray.verify(run["out"])["ok"] and privray.sign_off(run["out"], out=tmp_path / "page.html")["ok"]
    assert set(read_jsonl(tmp_path / "run/metrics.jsonl")[0]) == {"step", "stage", "learning_rate"}
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == run["parameters"]["steps"] == 12

    found = privray.evaluate(run["out"], data=chats(40, seed=1), samples=0)
    assert found["loss_change_interval"][1] < 0 and "better than its base" in found["conclusion"]
    attacks = privray.audit.membership(run["out"], held_out=chats(40, seed=1))["attacks"]
    assert set(attacks) == {"loss", "reference"} and all(math.isfinite(one["auc"]) for one in attacks.values())

    votes = [row | {"user_id": n} for n, row in enumerate(sentences(60, seed=2))]
    options |= {"epsilon": 1, "max_steps": 1, "protect": "person"}
    later = privray.align(votes, model=run["out"], method="dp-sgd", out=tmp_path / "later", **options)
    assert [total["epsilon"] for total in later["totals"]] == [13] and spent() == 13
