"""`evaluate` on several runs: policies and reward models beside their base and "the longer wins"."""

import re
from datetime import UTC, datetime
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

import privray
from privray.cli.main import main
from privray.data.pairs import Comparison
from privray.evaluation.comparison import Measured, side_by_side
from privray.models.tokenizing import PairEncoder
from privray.workflows.measuring.judging import find_judge
from privray.workflows.measuring.options import JudgingOptions
from tests import tiny
from tests.helpers import HELD_OUT, SAMPLE, files_holding, read_jsonl, write_jsonl
from tests.training.test_model_kinds import their_rewards

ROWS = read_jsonl(HELD_OUT)[:12]
TEXTS = [Comparison((("user", row["prompt"]),), row["chosen"], row["rejected"], True) for row in ROWS]


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVRAY_HOME", str(out / "home"))
        privray.align(SAMPLE, model=tiny_model, method="dpo", objective="ipo", max_steps=4, out=out / "ipo")
        privray.align(SAMPLE, model=tiny_model, epsilon=0.5, max_steps=2, out=out / "dpo")
        privray.fit_reward(
            SAMPLE, model=tiny_model, epsilon=2, fresh_coins=True, lora=True, max_steps=4, out=out / "reward"
        )
    write_jsonl(out / "held-out.jsonl", ROWS)
    return out


def test_each_row_is_what_transformers_gives(trained, tiny_model):
    found = privray.evaluate([trained / "ipo", trained / "reward"], data=trained / "held-out.jsonl", samples=0)
    policy, reward, base, longer = found["compared"]
    pairs = [PairEncoder(tiny.tokenizer(), 256).encode(text) for text in TEXTS]
    tokens = np.array([list(map(len, pair.responses)) for pair in pairs])
    with torch.no_grad():
        own, start = (
            tiny.naive_log_probs(AutoModelForCausalLM.from_pretrained(folder), pairs).numpy()
            for folder in (trained / "ipo/model", tiny_model)
        )
    implicit, explicit = 0.1 * (own - start) / tokens, their_rewards(trained / "reward/model", TEXTS, True).numpy()
    for row, rewards in ((found, implicit), (policy, implicit), (reward, explicit)):
        assert row["reward_margin"] == pytest.approx(np.mean(rewards[:, 0] - rewards[:, 1]), abs=1e-5)
        assert row["reward_accuracy"] == np.mean(rewards[:, 0] > rewards[:, 1])
    for row, log_probs in ((policy, own), (base, start)):
        assert row["perplexity"] == pytest.approx(np.exp(-log_probs.sum() / tokens.sum()), rel=1e-4)
        assert row["likelihood_accuracy"] == np.mean(np.diff(log_probs / tokens) < 0)
    assert policy["perplexity_ratio"] == pytest.approx(policy["perplexity"] / base["perplexity"])
    assert longer["reward_accuracy"] == np.mean([(np.sign(len(t.first) - len(t.second)) + 1) / 2 for t in TEXTS])
    assert "drift" not in reward and (reward["epsilon"], policy["epsilon"]) == (2, None)
    assert [(one["label"], one["minus"].split()[0], one["measure"]) for one in found["differences"]] == [
        ("ipo", "base", "likelihood_accuracy"),
        ("ipo", "the", "reward_accuracy"),
        ("reward", "ipo", "reward_accuracy"),
        ("reward", "the", "reward_accuracy"),
    ]


def test_a_difference_has_the_paired_interval_with_the_flips_undone():
    margins = np.random.default_rng(0).normal(size=200)
    rows = Measured("run", {}), Measured("baseline", {})
    for row, own in zip(rows, (margins + 0.2, margins), strict=True):
        row.add_accuracy("reward_accuracy", own, 0.25)
    (found,) = side_by_side([rows[0]], rows[1])["differences"]
    expected = stats.ttest_rel(2.0 * (margins > -0.2), 2.0 * (margins > 0)).confidence_interval()
    assert found["difference_interval"] == pytest.approx(list(expected)) and expected.low > 0


def test_samples_reach_the_owners_page_alone(trained, tmp_path, home, capsys):
    secret = "<b>my secret order</b>"
    data = write_jsonl(tmp_path / "d.jsonl", [row | {"prompt": secret} for row in ROWS[:3]])
    assert main(["evaluate", *(str(trained / name) for name in ("dpo", "ipo", "reward")), "--data", str(data)]) == 0
    printed = "".join(capsys.readouterr())
    assert "secret" not in printed and "the longer wins" in printed
    (page,) = home.rglob("*.html")
    assert [Path(file).name for file in files_holding(home, "my secret order")] == [page.name]
    assert secret not in page.read_text() and page.read_text().count('<div class="text">') == 4
    words = unescape(re.sub(r"<(svg|style).*?</\1>|<[^>]*>", " ", page.read_text(), flags=re.S))
    for shown in (secret, "ε = 0.5 (vote)", "ε = 2 (vote)", "NOT PRIVATE", f"{datetime.now(UTC):%Y-%m-%d}"):
        assert shown in words
    assert not re.search(r"None|\bnan\b|[\[\]{}]|_accuracy", words.partition("Sample answers")[0])


def test_a_reward_run_judges_all_the_policies_against_one_opponent(trained):
    judge = find_judge(JudgingOptions.parse(judge=trained / "reward"))
    prompts, firsts, seconds, _ = map(list, zip(*TEXTS, strict=True))
    rewards = their_rewards(trained / "reward/model", TEXTS, together=True)
    gaps = (rewards[:, 0] - rewards[:, 1]).numpy()
    # The coins are new in each run, so a gap may be small enough for the judge to call it a tie.
    clear = np.abs(gaps) > 1e-4
    assert clear.any() and judge.verdicts(prompts, firsts, seconds)[clear, 0].tolist() == (gaps[clear] > 0).tolist()
    options = {"data": trained / "held-out.jsonl", "judge": trained / "reward", "max_new_tokens": 4, "samples": 0}
    found = privray.evaluate([trained / "dpo", trained / "ipo"], against=trained / "dpo", **options)
    (difference,) = (one["difference"] for one in found["differences"] if one["measure"] == "win_rate")
    assert found["win_rate"] == 0.5 and difference == pytest.approx(found["compared"][1]["win_rate"] - 0.5)
    with pytest.raises(privray.InputError, match="writes none"):
        privray.evaluate(run=trained / "reward", **options)


def test_a_reward_model_is_not_served(trained):
    with pytest.raises(privray.InputError, match="is a reward model"):
        privray.serve(trained / "reward")
