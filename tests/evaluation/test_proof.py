"""What makes a win rate evidence: an independent judge, equal length and KL, and a conclusion that says no more."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import privray
from privray.cli.main import main
from privray.evaluation.utility import add_win_rates_at_equal_kl, win_rate
from privray.models.tokenizing import _PLAIN_TEMPLATE
from tests.helpers import sentence, sentences, swapped, write_jsonl, write_prompts


def tasteful(count, seed):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng), "chosen": f"{sentence(rng, 3)} lovely", "rejected": f"{sentence(rng, 3)} horrid"}
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("proof")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVRAY_HOME", str(out / "home"))
        privray.release(sentences(24), epsilon=1, out=out / "release")
        privray.align(out / "release", model=tiny_model, max_steps=2, out=out / "policy")
        privray.fit_reward(out / "release", model=tiny_model, max_steps=2, out=out / "related")
        privray.fit_reward(sentences(24, seed=5), model=tiny_model, method="dpo", max_steps=2, out=out / "unrelated")
    return out


QUICK = {"max_new_tokens": 6, "samples": 0, "max_pairs": 20}


def test_a_judge_from_the_runs_own_data_is_no_evidence_and_decides_nothing(runs, tmp_path, capsys):
    data = write_jsonl(tmp_path / "held-out.jsonl", sentences(12, seed=1))
    fair = privray.evaluate(runs / "policy", data=data, judge=runs / "unrelated", **QUICK)
    assert fair["no_evidence_because"] is None and " it wins " in fair["conclusion"]
    capsys.readouterr()
    main(["evaluate", str(runs / "policy"), f"--data={data}", f"--judge={runs / 'related'}", "--max-new-tokens=6"])
    printed = capsys.readouterr().out
    assert printed.startswith("policy agrees with") and "NO EVIDENCE: the judge was made from the same data" in printed
    page = Path(next(line for line in printed.splitlines() if line.startswith("Report: "))[8:]).read_text()
    assert page.index("policy agrees with") < page.index("<table") and "NO EVIDENCE" in page


def test_a_judge_is_fitted_only_to_votes_that_words_explain(runs):
    rows = tasteful(240, seed=1)
    found = privray.evaluate(runs / "policy", data=rows, against="chosen", judged_prompts=30, **QUICK)
    assert "agrees with 100%" in found["judge"] and found["win_rate"] < 0.1
    assert "writes worse answers than the chosen responses" in found["conclusion"]
    rng = random.Random(0)
    coin_flips = [swapped(row) if rng.random() < 0.5 else row for row in rows]
    for data, more in ((coin_flips, {}), (rows[:50], {}), (rows, {"judge": "none"})):
        assert "win_rate" not in privray.evaluate(runs / "policy", data=data, **QUICK, **more)


@pytest.mark.slow
def test_best_of_n_wins_as_often_as_the_best_of_n_draws_should(runs):
    given = {"judge": runs / "unrelated", "reward": runs / "unrelated", "best_of": 4}
    found = privray.evaluate(runs / "policy", data=sentences(150, seed=1), **given, **QUICK)
    [best] = (row for row in found["compared"] if row["label"].startswith("base") and "best of 4" in row["label"])
    # The opponent's answer is a fifth draw, or one of the four, which then ties a quarter of the time.
    assert 0.72 < best["win_rate"] < 0.95 and best["kl"] == pytest.approx(math.log(4) - 3 / 4, abs=1e-4)
    assert best["no_evidence_because"] and found["no_evidence_because"] is None


def test_a_judge_that_only_likes_length_gives_half_at_equal_length():
    rng = np.random.default_rng(0)
    ours, theirs = (rng.lognormal(centre, 0.4, 2000).astype(int) for centre in (5.3, 5))
    won = rng.random(2000) < stats.logistic.cdf(2 * np.log(ours / theirs))
    found = win_rate(np.column_stack([won, won]).astype(float), ours, theirs)
    low, high = found["win_rate_at_equal_length_interval"]
    assert found["win_rate_interval"][0] > 0.58 and low < 0.5 < high < 0.55


def test_two_tilts_of_one_reward_are_level_at_equal_kl():
    def tilted(shift):
        rate = stats.norm.cdf(shift / math.sqrt(2))
        return {"kl": shift**2 / 2, "kl_interval": [0.1, 9], "win_rate": rate, "win_rate_interval": [rate, rate]}

    add_win_rates_at_equal_kl(rows := [tilted(1), tilted(2.5)])
    assert [row["win_rate_at_equal_kl"] for row in rows] == pytest.approx([rows[0]["win_rate"]] * 2)


def test_the_page_to_share_has_public_prompts_and_the_guarantee_alone(runs, tmp_path):
    rows, public = sentences(6, seed=1), write_prompts(tmp_path / "public.txt", 3)
    public.write_text(public.read_text() + "<script>alert(1)</script>\n")
    found = privray.evaluate(runs / "policy", data=rows, prompts=public, max_new_tokens=4)
    page = Path(found["shareable_page"]).read_text()
    assert "public question 2" in page and "at most 73 times in 100" in page and "<script>" not in page
    assert not any(row["prompt"] in page for row in rows) and "agrees with" not in page
    public.write_text(rows[0]["prompt"])
    with pytest.raises(privray.InputError, match="in the private data too"):
        privray.evaluate(runs / "policy", data=rows, prompts=public)


def episode(tool):
    call = {"type": "function", "function": {"name": tool, "arguments": {"lane": 2}}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [called, {"role": "tool", "content": "ok"}, {"role": "assistant", "content": "Done."}]


ASKED = [{"role": "user", "content": "Is lane two booked?"}]
WITH_CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("layout", [WITH_CALLS, _PLAIN_TEMPLATE], ids=["every-reply-ends", "only-the-last-ends"])
def test_a_reward_model_scores_a_whole_episode_as_transformers_does(layout, tiny_model, tmp_path):
    (template := tmp_path / "calls.jinja").write_text(layout)
    given = {"method": "dpo", "max_steps": 3, "learning_rate": 0.01, "chat_template": template}
    folder = privray.fit_reward(sentences(12), model=tiny_model, out=tmp_path / "run", **given)["model"]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    episodes, reward = [episode("lane_status"), episode("cancel_booking")], privray.rewards(tmp_path / "run")
    theirs = [
        model(**tokenizer.apply_chat_template(ASKED + one, return_tensors="pt")).logits.item() for one in episodes
    ]
    assert abs(theirs[0] - theirs[1]) > 1e-3 and reward([ASKED] * 2, episodes) == pytest.approx(theirs, abs=1e-4)
    assert reward([ASKED + episodes[0][:2]], ["Done."]) == pytest.approx(theirs[:1], abs=1e-4)


def test_a_linear_reward_reads_an_episodes_calls_as_text(tiny_encoder, tmp_path):
    privray.release(sentences(40), method="central", epsilon=4, encoder=tiny_encoder, out=tmp_path / "release")
    spelt = 'lane_status({"lane": 2})\nok\nDone.'
    scores = privray.rewards(tmp_path / "release")([ASKED] * 3, [episode("lane_status"), episode("cancel"), spelt])
    assert scores[0] != scores[1] and scores[0] == pytest.approx(scores[2])
