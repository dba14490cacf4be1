import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import privray
from privray import InputError, PrivRayError
from privray.data.pairs import Comparison
from privray.evaluation.judges import RewardJudge, ServerJudge
from privray.evaluation.utility import win_rate
from privray.models.classifier import Classifier
from privray.models.source import find_model
from privray.models.tokenizing import PairEncoder
from tests import tiny
from tests.chat_server import as_a_reasoning_model
from tests.helpers import HELD_OUT, SAMPLE, read_jsonl, swapped, write_jsonl

JUDGING = {"data": HELD_OUT, "judged_prompts": 6, "max_new_tokens": 6, "max_pairs": 4}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    from privray.training.launch import train_here
    from privray.workflows.align import workflow as align
    from privray.workflows.align.options import AlignOptions

    out = tmp_path_factory.mktemp("evaluated")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVRAY_HOME", str(out / "home"))
        options = AlignOptions.parse(data=SAMPLE, model=tiny_model, method="dpo", max_steps=30, out=out / "run")
        align.run(options, trainer=train_here)
    return out / "run"


def judge_by(server, rule):
    def reply(question, _):
        case = json.loads(question[question.index("{") :])
        return rule(case["A"], case["B"]), "stop"

    server.reply = reply
    return server.url


def test_groups_come_worst_first_and_their_names_stay_text(run, tmp_path):
    odd, rows = "<script>$x$</script>", read_jsonl(HELD_OUT)
    rows = [swapped(row) | {"team": odd} for row in rows[:20]] + [
        r | {"team": "Aa"[n % 2]} for n, r in enumerate(rows[20:])
    ]
    found = privray.evaluate(run, data=write_jsonl(tmp_path / "d.jsonl", rows), group_column="Team")
    assert [(group["group"], group["pairs"]) for group in found["groups"]] == [(odd, 20), ("a", 44)]
    assert found["worst_group"]["reward_accuracy"] < 0.3 and found["groups"][1]["reward_accuracy"] > 0.7
    page = Path(found["report"]).read_text()
    assert "<script>" not in page and page.count("&lt;script&gt;$x$") >= 3


def test_drift_is_what_the_two_models_own_forward_passes_give(run, tiny_model, tmp_path):
    pair = PairEncoder(tiny.tokenizer(), 256).encode(Comparison((("user", "Hi"),), "Yes", "No way", True))
    own, base = (
        tiny.naive_log_probs(AutoModelForCausalLM.from_pretrained(m), [pair])[0] for m in (run / "model", tiny_model)
    )
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No way"}])
    found = privray.evaluate(run, data=data)
    expected = [*(own - base).tolist(), (own - base).abs().mean().item()]
    assert [found[name] for name in ("chosen_log_ratio", "rejected_log_ratio", "drift")] == pytest.approx(
        expected, abs=1e-3
    )


def test_a_judge_is_asked_in_both_orders(run, server):
    biased = privray.evaluate(run, judge=judge_by(server, lambda a, b: "A"), **JUDGING)
    assert (biased["win_rate"], biased["same_verdict_in_both_orders"], len(server.asked)) == (0.5, 0, 12)
    assert biased["kl_interval"][1] > 0
    by_length = judge_by(server, lambda a, b: "Reply A." if len(a) > len(b) else "**B**")
    found = privray.evaluate(run, judge=by_length, against="chosen", temperature=0, **JUDGING)
    assert (found["win_rate"], found["longer_answer_won"], found["kl"]) == (0, 1, None)
    assert found["characters"] < found["opponent_characters"]
    with pytest.raises(PrivRayError, match="never answered"):
        privray.evaluate(run, judge=judge_by(server, lambda a, b: "A good question"), **JUDGING)


def test_a_reasoning_model_judges_and_a_case_that_is_too_long_for_it_gets_no_verdict(server):
    too_long = {"message": "Too much.", "code": "context_length_exceeded"}
    server.before = lambda request: as_a_reasoning_model(request) or ("endless" in str(request) and too_long)
    judge = ServerJudge.check(judge_by(server, lambda a, b: "A" if a < b else "B"), None)
    prompts = [(("user", text),) for text in ("short", "endless", "brief")]
    np.testing.assert_equal(judge.verdicts(prompts, list("aaz"), list("mmm")), [[1, 1], [np.nan] * 2, [0, 0]])
    server.before = lambda _: {"message": "'short' was flagged.", "code": "content_filter"}
    with pytest.raises(PrivRayError, match=r"answered HTTP 400 \(content_filter\)$"):
        judge.verdicts(prompts, list("aaz"), list("mmm"))


def test_the_win_rate_by_hand():
    verdicts = np.array([[1, 1], [1, 0], [0, 0], [1, 0.5], [np.nan, 1]])
    found = win_rate(verdicts, np.array([9, 9, 9, 9, 9]), np.array([1, 1, 1, 1, 1]))
    assert (found["win_rate"], found["prompts"], found["prompts_without_verdict"]) == (2.25 / 4, 4, 1)
    assert (found["same_verdict_in_both_orders"], found["longer_answer_won"]) == (0.5, 2 / 3)


def test_a_reward_model_judges_by_its_own_scores(run, tiny_model, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    model.save_pretrained(tmp_path / "judge")
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path / "judge")
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in ("Yes", "No")]
    yes, no = (model(torch.tensor([tokenizer.apply_chat_template(c, return_dict=False)])).logits.item() for c in chats)
    found = RewardJudge(lambda: Classifier(find_model(str(tmp_path / "judge")))).verdicts(
        [(("user", "Hi"),)] * 3, ["Yes", "No", "No"], ["No", "Yes", "No"]
    )
    assert found[:, 0].tolist() == [yes > no, no > yes, 0.5]
    assert privray.evaluate(run, judge=tmp_path / "judge", against=run, **JUDGING)["win_rate"] == 0.5
    with pytest.raises(InputError, match="no reward model"):
        privray.evaluate(run, judge=tiny_model, **JUDGING)
