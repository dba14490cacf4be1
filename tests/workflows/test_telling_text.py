"""With no flag but ε, nothing in a release's text gives a vote away."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import privray
from tests import attackers
from tests.helpers import chat, release_with, released, sentence, sentences, slow, swapped, write_jsonl
from tests.public_sets import SETS, release_of

LAYOUTS = {
    "turns": lambda turns: chat(*turns),
    "User and Assistant": lambda turns: _flat(turns, "User: {}\nAssistant:", " {}\n"),
    "no last marker": lambda turns: _flat(turns, "Q: {}", "\nA: {}\n"),
    "ChatML": lambda turns: _flat(turns, "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "{}<|im_end|>\n"),
    "bars": lambda turns: " | ".join(turns),
    "shouted and quoted": lambda turns: _flat(turns, "They said “{}”. ", "We said “{}”. ").upper(),
    "JSON": lambda turns: "Go on with " + json.dumps([turn.replace(" ", "\n", 1) for turn in turns]),
    "Chinese markers": lambda turns: _flat(turns, "【用户】{}【助手】", "{}"),
}


def _flat(turns, asked, said):
    return "".join((asked, said)[n % 2].format(turn) for n, turn in enumerate(turns))


def conversations(layout, words):
    rng, rows = random.Random(1), []
    for _ in range(20):
        turns = []
        for _ in range(2):
            asked, won, lost = sentence(rng), sentence(rng, words), sentence(rng, words)
            rows.append({"prompt": LAYOUTS[layout]([*turns, asked]), "chosen": won, "rejected": lost})
            turns += [asked, won]
    return rows


@pytest.mark.parametrize("words", [8, 1], ids=["long", "short"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_quotes_a_response_is_left_out_whatever_marks_its_turns(layout, words, tmp_path, capsys):
    rows = conversations(layout, words)
    found = privray.release(rows + sentences(2000) * (layout == "bars"), epsilon=0.01, out=tmp_path / "a")
    shown = {attackers.plain(attackers.text_of(row["prompt"])) for row in released(tmp_path / "a")}
    assert [attackers.plain(attackers.text_of(row["prompt"])) in shown for row in rows] == [True, False] * 20
    assert (
        found["parameters"]["quoted_rows"] == 0 and "Left out 20 because the prompt quotes" in capsys.readouterr().err
    )


def test_a_later_export_may_not_quote_a_released_row_that_it_lacks(tmp_path):
    rows = conversations("User and Assistant", 8)
    privray.release(rows[::2], epsilon=1, out=tmp_path / "a")
    assert privray.release(rows[1::2] + sentences(3), extend=tmp_path / "a", out=tmp_path / "b")["pairs"] == 3


def test_a_template_that_holds_the_answers_quotes_nobody(tmp_path):
    shots = "".join(
        f"Review: {n} stars. Is this review a positive one, all in all? Say yes or no: yes\n" for n in (4, 5)
    )
    ask = "Is this review a positive one, all in all? Say yes or no:"
    rows = [
        {"prompt": f"{shots}Review: {row['prompt']} {ask}", "chosen": "yes", "rejected": "no"} for row in sentences(30)
    ]
    assert privray.release(rows, epsilon=1, out=tmp_path / "a")["pairs"] == 30


@pytest.mark.parametrize("marked", [3, 35, 40])
@pytest.mark.parametrize("form", ["{}</s>", "{}\n", " {}", "{} <|im_end|>\n", "<s>{}", "{}\u200b", "{}<|eot_id|><eos>"])
def test_a_stray_mark_changes_nothing_in_a_release_not_even_its_order(form, marked, tmp_path, monkeypatch):
    clean = sentences(40)
    stray = [row | {"chosen": form.format(row["chosen"])} for row in clean[:marked]] + clean[marked:]
    for name, rows in (("clean", clean), ("stray", stray)):
        monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / f"{name}-home"))
        release_with(b"key", str(write_jsonl(tmp_path / f"{name}.jsonl", rows)), str(tmp_path / name), epsilon=0.01)
    assert released(tmp_path / "stray") == released(tmp_path / "clean")


def test_what_both_responses_have_at_their_ends_stays(tmp_path):
    rows = [{"prompt": "The sky is", "chosen": " blue.\n", "rejected": "  <b>green</b>\n"}]
    privray.release(rows, epsilon=100, out=tmp_path / "a")
    assert released(tmp_path / "a") == [{"prompt": "The sky is", "chosen": " blue.\n", "rejected": " <b>green</b>\n"}]


def _best_of_four(rows):
    return [row | {key: rows[n - n % 3][key] for key in ("prompt", "chosen")} for n, row in enumerate(rows)]


def _thinking(row):
    won, lost = (chat("", row[side])[1] for side in ("chosen", "rejected"))
    return {"prompt": chat(row["prompt"]), "chosen": [won | {"reasoning_content": "Hm."}], "rejected": [lost]}


def _free_pairs(rows):
    return [row | {"prompt": rows[n - n % 2]["prompt"]} for n, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("telling", "left"),
    [
        (lambda rows: [row | {"rejected": "Sorry, I cannot help with that."} for row in rows], 0),
        (lambda rows: [row | {"rejected": "No way".ljust(7 + n, "!")} for n, row in enumerate(rows)], 0),
        (lambda rows: [row | {"chosen": row["chosen"] + " [END]"} for row in rows], 0),
        (lambda rows: [row | {"rejected": "### " + row["rejected"]} for row in rows], 0),
        (lambda rows: [row | {"prompt": f"{row['prompt']}\nBot: {row['chosen']}\nBot:"} for row in rows], 0),
        (lambda rows: list(map(_thinking, rows)), 0),
        (_best_of_four, 6),
    ],
    ids=[
        "stock loser",
        "respelt loser",
        "unknown end tag",
        "unknown start",
        "in its own prompt",
        "reasoning",
        "best of four",
    ],
)
def test_a_layout_is_found_by_its_count_however_large_the_file(telling, left, tmp_path):
    rows = telling(sentences(18, seed=1)) + _free_pairs(sentences(1000))
    found = privray.release(rows, epsilon=0.01, out=tmp_path / "a")
    assert found["pairs"] == 1000 + left and "exposed_rows" not in found["parameters"]


def test_of_two_thumbs_that_were_one_vote_the_text_chooses_one(tmp_path, monkeypatch):
    def thumbs(rows):
        sides = (("chosen", True), ("rejected", False))
        return [{"prompt": row["prompt"], "completion": row[side], "label": up} for row in rows for side, up in sides]

    lone = [{"prompt": row["prompt"], "completion": row["chosen"], "label": True} for row in sentences(300, seed=1)]
    kept = []
    for name, rows in (("a", sentences(20)), ("b", map(swapped, sentences(20)))):
        monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / f"{name}-home"))
        assert privray.release(thumbs(rows) + lone, epsilon=1, out=tmp_path / name)["pairs"] == 320
        kept.append([row["completion"] for row in released(tmp_path / name)])
    assert kept[0] == kept[1]


@settings(max_examples=15)
@given(st.randoms(use_true_random=False))
def test_which_rows_are_kept_depends_on_no_vote(tmp_path_factory, rng):
    folder = tmp_path_factory.mktemp("votes")
    rows = conversations("bars", 8)[:10] + _best_of_four(sentences(9)) + sentences(3)
    rows += [row | {"rejected": "No.", "chosen": row["chosen"] + "\n"} for row in sentences(6, seed=2)] + sentences(
        5, seed=3
    )
    texts = []
    for name, own in (("a", rows), ("b", [swapped(row) if rng.random() < 0.5 else row for row in rows])):
        privray.release(own, epsilon=1, fresh_coins=True, out=folder / name)
        texts.append([(row["prompt"], {row["chosen"], row["rejected"]}) for row in released(folder / name)])
    assert texts[0] == texts[1] and len(texts[0]) < len(rows) - 12


@pytest.mark.parametrize("rows", [conversations("turns", 8), sentences(40)], ids=["quoting", "clean"])
def test_with_the_guard_off_the_page_does_not_claim_the_bound_for_every_vote(rows, tmp_path):
    assert privray.release(rows, epsilon=1, drop_quoting_rows=False, out=tmp_path / "a")["pairs"] == 40
    privray.sign_off(tmp_path / "a", out=tmp_path / "a.html")
    headline = (tmp_path / "a.html").read_text().partition('<p class="lead">')[2].partition("</p>")[0]
    assert "give some votes away" in headline and "times in 100" not in headline


def test_a_rating_of_zero_beside_minus_one_is_asked_about(tmp_path):
    rows = [{"prompt": r["prompt"], "response": r["chosen"], "rating": n % 3 - 1} for n, r in enumerate(sentences(30))]
    with pytest.raises(privray.InputError, match="say what 0 means"):
        privray.inspect(rows)
    found = privray.inspect(rows, vote_values="up=1,down=-1,tie=0")
    assert (found["thumbs_up"], found["ties"]) == (10, 10)
    assert privray.inspect([row for row in rows if row["rating"] >= 0])["thumbs_up"] == 10


CLEAN = ["Auto-J", "CEBaB", "Humour", "QA-Feedback", "TL;DR 13", "TL;DR 18", "UKP", "UltraFeedback", "WebGPT"]
QUICK = ["Auto-J", "HH base", "PandaLM", "TL;DR 13"]


@pytest.mark.long
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in SETS])
def test_an_attacker_does_no_better_than_chance_on_real_votes(name, tmp_path):
    rows, winners = release_of(name, tmp_path)
    for attack in attackers.ATTACKS:
        assert not attackers.beats_chance(*attackers.score(attack, rows, winners)), attack.__name__
    assert name not in CLEAN or len(rows) > 0.99 * privray.inspect(SETS[name]()[0], **SETS[name]()[1])["pairs"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "attack"),
    [
        ("HH base", attackers.by_quotations),
        ("PandaLM", attackers.by_stock_responses),
        ("Auto-J", attackers.by_stray_marks),
    ],
)
def test_the_attacker_reads_votes_where_the_guards_are_off(name, attack, tmp_path):
    rows, winners = release_of(name, tmp_path, drop_quoting_rows=False)
    assert attackers.beats_chance(*attackers.score(attack, rows, winners))
