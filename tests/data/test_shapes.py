import csv
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import privray
from privray.data.conversations import from_values
from privray.data.pairs import Reading, SkipRow, Vote
from privray.data.rankings import from_ranking
from privray.data.turns import pack_chat, response_chat
from tests.helpers import chat, outcomes, read_jsonl, real_data, write_jsonl

HISTORY = ("Hi", "Hello", "2+2?")
EXPECTED = ((("user", "Hi"), ("assistant", "Hello"), ("user", "2+2?")), "Four", "Five")
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2+2?\n\nAssistant:"


def reply(text):
    return [{"role": "assistant", "content": text}]


def tree(role, text, rank=None, replies=()):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies)}


ONE_PAIR = {
    "explicit": {"prompt": chat(*HISTORY), "chosen": reply("Four"), "rejected": reply("Five")},
    "implicit": {"chosen": chat(*HISTORY, "Four"), "rejected": chat(*HISTORY, "Five")},
    "overridden": {"prompt": "Hi", "chosen": chat(*HISTORY, "Four"), "rejected": chat(*HISTORY, "Five")},
    "repeated": {"prompt": chat(*HISTORY), "chosen": chat(*HISTORY, "Four"), "rejected": chat(*HISTORY, "Five")},
    "hh": {"chosen": TRANSCRIPT + " Four", "rejected": TRANSCRIPT + " Five"},
    "hh-split": {"prompt": TRANSCRIPT, "chosen": " Four", "rejected": " Five"},
    "arena": {"conversation_a": chat(*HISTORY, "Five"), "conversation_b": chat(*HISTORY, "Four"), "winner": "model_b"},
    "arena-lists": {
        "prompt": '["Hi", "2+2?"]',
        "response_a": '["Hello", "Four"]',
        "response_b": '["Hello", "Five"]',
        "winner_model_a": 1,
        "winner_model_b": 0,
    },
    "openai": {
        "input": {"messages": chat(*HISTORY)},
        "preferred_output": [{"role": "assistant", "content": [{"type": "text", "text": "Four"}]}],
        "non_preferred_output": reply("Five"),
    },
    "sharegpt": {
        "conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(HISTORY)],
        "chosen": {"from": "gpt", "value": "Four"},
        "rejected": {"from": "gpt", "value": "Five"},
    },
    "alpaca": {"instruction": "2+2?", "input": "", "history": [["Hi", "Hello"]], "chosen": "Four", "rejected": "Five"},
    "alpaca-ranked": {"instruction": "2+2?", "history": [["Hi", "Hello"]], "output": ["Four", "Five"]},
    "oasst": {
        "message_tree_id": "t",
        "prompt": tree("prompter", "Hi", replies=[tree("assistant", "Hello", replies=[
            tree("prompter", "2+2?", replies=[tree("assistant", "Five", 1), tree("assistant", "Four", 0)])
        ])]),
    },
}  # fmt: skip


@pytest.mark.parametrize("name", ONE_PAIR)
def test_one_pair_reads_the_same_in_every_shape(name, tmp_path):
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", [ONE_PAIR[name]])) == [EXPECTED]


@pytest.mark.parametrize(
    ("name", "shape", "pairs", "skipped"),
    [
        ("arena_55k_side_by_side.csv", "side-by-side", 98, 2),
        ("arena_conversations_mt_bench.jsonl", "arena", 40, 0),
        ("hh_transcripts.jsonl", "hh", 100, 0),
        ("llamafactory_alpaca_ranked_zh.json", "alpaca-ranked", 40, 0),
        ("llamafactory_sharegpt_dpo.json", "sharegpt", 40, 0),
        ("oasst_trees.jsonl", "oasst", 35, 0),
        ("openai_preference_finetuning.jsonl", "openai", 50, 0),
        ("orca_dpo_pairs.jsonl", "orca", 50, 0),
        ("tldr_comparisons.json", "tldr", 50, 0),
        ("tldr_comparisons_cnndm.json", "tldr", 20, 0),
        ("trl_conversational_explicit_prompt.jsonl", "trl", 51, 0),
        ("trl_conversational_hh.jsonl", "trl", 100, 0),
        ("trl_conversational_tulu3.jsonl", "trl", 40, 0),
        ("trl_standard_ultrafeedback.jsonl", "trl", 49, 1),
    ],
)
def test_real_files_read_with_no_flags_and_the_right_winner(name, shape, pairs, skipped):
    [path] = real_data(f"formats/{name}")
    found = privray.inspect(path)
    assert (found["shape"], found["pairs"], found["skipped"]) == (shape, pairs, skipped)
    if shape == "oasst":
        return
    text = path.read_text(encoding="utf-8")
    if name.endswith(".csv"):
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
    else:
        rows = json.loads(text) if text.startswith("[") else read_jsonl(path)
    for row, outcome in zip(rows, outcomes(path), strict=True):
        if not isinstance(outcome, str):
            assert outcome[0][-1][0] == "user"
            assert _is_winner(shape, row, *outcome[1:])


def _is_winner(shape, row, winner, loser):
    winner = response_chat(winner)[-1]["content"]
    if shape == "side-by-side":
        side = "a" if row["winner_model_a"] == "1" else "b"
        return winner == ("tie" if row["winner_tie"] == "1" else json.loads(row[f"response_{side}"])[-1])
    if shape == "arena":
        side = row.get("conversation_" + row["winner"][-1])
        return winner == (side[2 * row["turn"] - 1]["content"] if side else "tie")
    if shape == "tldr":
        return winner.strip() == row["summaries"][row["choice"]]["text"].strip()
    if shape == "alpaca-ranked":
        return row["output"].index(winner) < row["output"].index(loser)
    chosen = row.get("chosen") or row["preferred_output"]
    if shape == "hh":
        return chosen.endswith("Assistant: " + winner)
    return winner == (
        chosen if isinstance(chosen, str) else chosen["value"] if "from" in chosen else chosen[-1]["content"]
    )


def test_a_role_marker_inside_a_response_stays_in_that_response(tmp_path):
    rambling = "Four\n\nHuman: Sure?\n\nAssistant: Yes"
    rows = [
        {"chosen": f"{TRANSCRIPT} {rambling}", "rejected": f"{TRANSCRIPT} Five"},
        {"chosen": f"{TRANSCRIPT} Five", "rejected": f"{TRANSCRIPT} {rambling}"},
        {"chosen": f"{TRANSCRIPT} A\n\nHuman: B\n\nAssistant: C", "rejected": f"{TRANSCRIPT} {rambling}"},
    ]
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", rows)) == [
        (EXPECTED[0], rambling, "Five"),
        (EXPECTED[0], "Five", rambling),
        (EXPECTED[0], *(pack_chat(chat("", *said)[1:]) for said in ("ABC", ("Four", "Sure?", "Yes")))),
    ]


PIECES = st.lists(st.sampled_from(["\n\nHuman:", "\n\nAssistant:", " ", "a", "ab", "\n"]), max_size=6).map("".join)


@given(st.sampled_from(["", "The sky ", TRANSCRIPT]), PIECES, PIECES, PIECES)
def test_the_text_found_never_depends_on_which_response_won(start, shared, a, b):
    def text_of(winner, loser):
        try:
            outcome = from_values(None, start + shared + winner, start + shared + loser, Vote.FIRST, {}, Reading())
        except SkipRow as skipped:
            return skipped.skip
        return outcome[0]

    assert text_of(a, b) == text_of(b, a)


@given(st.permutations(range(5)), st.permutations(range(5)))
def test_the_pair_taken_from_a_ranking_ignores_ratings_and_order(scores, order):
    prompt = (("user", "q"),)
    comparison, vote = from_ranking(prompt, [(f"answer {n}", scores[n]) for n in order])
    assert comparison == from_ranking(prompt, [(f"answer {n}", 0) for n in range(5)])[0]
    first, second = (scores[int(text[-1])] for text in comparison[1:3])
    assert vote == (Vote.FIRST if first > second else Vote.SECOND)


def test_every_pair_of_a_ranking_gets_its_turn():
    taken = Counter(
        from_ranking((("user", str(n)),), list(zip("abcd", range(4), strict=True)))[0][1:3] for n in range(600)
    )
    assert len(taken) == 6
    assert min(taken.values()) > 60


def test_ultrafeedback_is_scored_by_its_aspects(tmp_path):
    def completion(text, *ratings):
        aspects = {str(n): {"Rating": rating} for n, rating in enumerate(ratings)}
        return {"response": text, "annotations": aspects, "overall_score": 10 - len(text)}

    row = {"instruction": "q", "completions": [completion("x", "2", "3"), completion("long", "4", "N/A")]}
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", [row])) == [((("user", "q"),), "long", "x")]


def test_a_system_column_is_not_doubled(tmp_path):
    rows = [
        {"system": "Be brief", "prompt": prompt, "chosen": "a", "rejected": "b"}
        for prompt in ("q", [{"role": "system", "content": "Be brief"}, *chat("q")])
    ]
    assert (
        outcomes(write_jsonl(tmp_path / "a.jsonl", rows)) == [((("system", "Be brief"), ("user", "q")), "a", "b")] * 2
    )


def test_an_implicit_prompt_ends_at_a_whole_word(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"chosen": "The sky is blue", "rejected": "The sky is black"}])
    assert outcomes(path) == [((("user", "The sky is"),), " blue", " black")]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"Q": "q", "Good one": "x", "bad": "y"}, {"columns": "prompt=q,chosen=Good one,rejected=bad"}),
        ({"query": "q", "chosen": "x", "rejected": "y"}, {"columns": "prompt=query"}),
        (
            {"q": "q", "answers": ["y", "x"], "label": 1.0},
            {"columns": "prompt=q,a=answers.0,b=answers.1,vote=label", "vote_values": "a=0,b=1,tie=2"},
        ),
        (
            {"q": {"text": "q"}, "r": [{"t": "x", "s": "7,5"}, {"t": "y", "s": 7}]},
            {"columns": "prompt=q.text,a=r.0.t,b=r.-1.t,score_a=r.0.s,score_b=r.1.s"},
        ),
        ({"i": "q", "j": "", "chosen": "x", "rejected": "y"}, {"columns": "prompt=i+j"}),
        ({"prompt": "q", "response_a": "y", "response_b": "x", "winner": 2}, {"vote_values": "a=1,b=2"}),
    ],
)
def test_columns_map_other_layouts(row, options, tmp_path):
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", [row]), **options) == [((("user", "q"),), "x", "y")]
