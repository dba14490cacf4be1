"""Each layout gives all of its text, and none of its vote."""

import json
import re

import pytest

import privray
from privray.data.exports import EXPORTS
from privray.data.pair_files import part_files, read_part
from privray.data.shapes import SHAPES
from privray.data.turns import as_chat
from tests.data.layouts import LAYOUTS, TOOL, feedback, reply, task
from tests.helpers import chat, numbered, outcomes, real_data, release_with, released, sentences, write_jsonl


def read(rows, tmp_path, **options):
    return outcomes(write_jsonl(tmp_path / "rows.jsonl", rows), **options)


def test_the_table_has_every_shape():
    with_votes = [*(shape for shape in SHAPES if shape.has_votes), *EXPORTS]
    assert {name.partition("/")[0] for name in LAYOUTS} >= {one.name for one in with_votes}


@pytest.mark.parametrize("name", LAYOUTS)
def test_swapping_the_vote_changes_nothing_but_the_label(name, tmp_path):
    found = []
    for won in (0, 1):
        assert privray.inspect([LAYOUTS[name](won)])["shape"] == name.partition("/")[0]
        release_with(
            b"k",
            [str(write_jsonl(tmp_path / "a.jsonl", [LAYOUTS[name](won)]))],
            tmp_path / "ab"[won],
            epsilon=50,
            fresh_coins=True,
        )
        found += released(tmp_path / "ab"[won])
    one, other = found
    if "label" in one:
        assert one["label"] and other == one | {"label": False}
    else:
        assert "Four" in str(one["chosen"]) and "Five" in str(one["rejected"])
        assert other == one | {"chosen": one["rejected"], "rejected": one["chosen"]}
    assert "+2?" in str(one["prompt"]) and not re.search("Four|Five", str(one["prompt"]))


def test_tools_calls_and_reasoning_reach_a_release_and_one_derived_from_it(tmp_path):
    privray.release([LAYOUTS["trl/tools"](0)], epsilon=60, out=tmp_path / "a")
    privray.release(tmp_path / "a", epsilon=50, out=tmp_path / "b")
    [row] = released(tmp_path / "b")
    assert json.loads(row["tools"]) == [TOOL]
    assert [[value for value in turn.values() if value] for turn in row["chosen"]] == [
        ["assistant", [{"type": "function", "function": {"name": "add", "arguments": '{"to": "Four"}'}}]],
        ["tool", "4"],
        ["assistant", "Four", "Hm"],
    ]
    assert outcomes(tmp_path / "b/pairs") == read([LAYOUTS["trl/tools"](0)], tmp_path)
    [(text, _)] = read_part(part_files(tmp_path / "b/pairs")[0])
    assert ("tools", "user", "reply", "assistant+tool_calls", "tool", "assistant+reasoning_content") in text.layouts()


PAIR = {"chosen": "It is red.", "rejected": "It is blue."}
ASKED = (("user", "Colour?"),)


def parts(*texts, key="text"):
    return [{"role": "user", "content": [{"type": "text", key: text} for text in texts]}]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": chat("Colour?")}, ASKED),
        ({"question": "Colour?", "history": [["Hi", "Yo"]]}, (("user", "Hi"), ("assistant", "Yo"), *ASKED)),
        ({"prompt": "Colour?", "history": chat("Hi", "Yo")}, (("user", "Hi"), ("assistant", "Yo"), *ASKED)),
        ({"prompt": parts("A line", "The door ", "now")}, (("user", "A line\nThe door now"),)),
        ({"prompt": parts("Colour?", key="value")}, ASKED),
        ({"prompt": "Colour?", "images": [], "tools": None}, ASKED),
    ],
)
def test_the_whole_prompt_is_read(row, prompt, tmp_path):
    assert read([row | PAIR], tmp_path) == [(prompt, *PAIR.values())]


def test_calls_as_roles_of_their_own_join_the_assistants_turn(tmp_path):
    turns = [("user", "Go"), ("assistant", "On it"), ("tool_call", '{"name": "run"}'), ("tool_response", "ok")]
    [(prompt, *_)] = read([{"prompt": [{"role": role, "content": said} for role, said in turns]} | PAIR], tmp_path)
    assert [(said["role"], said["content"]) for said in as_chat(prompt)] == [*turns[:2], ("tool", "ok")]
    assert as_chat(prompt)[1]["tool_calls"][0]["function"] == {"name": "run", "arguments": "{}"}


def test_responses_that_differ_only_in_their_reasoning_are_a_pair():
    sides = {side: [reply("Red", reasoning_content=side)] for side in PAIR}
    assert privray.inspect([{"prompt": "Colour?"} | sides])["samples"][0]["rejected"] == sides["rejected"]


def test_what_cannot_be_used_is_skipped_with_its_cause(tmp_path):
    rows = [PAIR | {"images": ["door.png"]}, PAIR | {"rejected": chat("Blue")}]
    assert read([{"prompt": "Colour?"} | row for row in rows], tmp_path) == [
        "a turn is not text (an image, a sound or a file)",
        "a response's last turn is not the assistant's",
    ]


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"prompt": "Colour?", "context": "A door."} | PAIR, "'context' was not used"),
        ({"prompt": "Colour?", "history": "We met."} | PAIR, "'history' was not used"),
        (LAYOUTS["ms-swift"](0), "only one of the two responses"),
        (LAYOUTS["trl/marked"](0), "keys inside messages"),
    ],
)
def test_text_that_is_left_out_is_told_of(row, notice, tmp_path, capsys):
    assert notice in privray.inspect([row])["warnings"][0]
    privray.release([row], epsilon=1, out=tmp_path / "a")
    assert notice in capsys.readouterr().err


@pytest.mark.parametrize("unused", [{"instruction": "Colour"}, {"note": "Which colour?"}, {"q": "什么颜色"}])
def test_no_prompt_is_made_up_while_a_column_may_hold_it(unused, tmp_path):
    rows = [dict.fromkeys(unused) | {"good": "It is", "bad": "It was"}, unused | {"good": "It is", "bad": "It was"}]
    with pytest.raises(privray.InputError, match=f"line 2: .*prompt={next(iter(unused))}"):
        read(rows, tmp_path, columns="chosen=good,rejected=bad")
    assert read(rows, tmp_path, columns="prompt=none,chosen=good,rejected=bad")[1][0] == (("user", "It"),)


def test_a_first_row_with_no_prompt_hides_no_later_one(tmp_path):
    rows = [{"good": "It is", "bad": "It was"}, {"prompt": "Colour?", "good": "It is", "bad": "It was"}]
    found = read(rows, tmp_path, columns="chosen=good,rejected=bad")
    assert found == ["the prompt is empty", (ASKED, "It is", "It was")]


def test_mt_benchs_second_turns_are_read():
    found = privray.inspect(real_data("preferences/mt_bench_*"))
    assert set(found["skipped_reasons"]) <= {"the responses are equal"} and found["pairs"] > 1700


def test_label_studio_gives_each_persons_vote_and_one_a_record_under_record_units(tmp_path):
    tasks = [task((1, 0), ({"id": 2}, 1), number=n) for n in range(3)] + [task(number=9)]
    tasks[0]["annotations"].append(task((3, 0))["annotations"][0] | {"was_cancelled": True})
    found = privray.inspect(tasks, id_column="id")
    assert (found["pairs"], found["annotators"], found["skipped_reasons"]) == (6, 2, {"there is no vote": 1})
    assert privray.inspect(tasks, annotator_column="completed_by")["pairs"] == 2
    from privray.data.files.sources import find_files
    from privray.data.reader import Reader

    reader = Reader.detect(files := find_files([str(write_jsonl(tmp_path / "a.jsonl", tasks))]))
    reader.one_pair_a_row = True
    assert [entry.place[1] for entry in reader.read(files[0])] == [1, 2, 3, 4]


def test_open_webuis_reasoning_is_taken_out_of_its_markup():
    assert privray.inspect([feedback(1)])["samples"][0]["completion"] == [reply("Four", reasoning_content="2 & 2")]


def _with_reasoning(row):
    """It turns the responses' order round."""
    return row | {"chosen": [reply(row["chosen"], reasoning="a")], "rejected": [reply(row["rejected"])]}


# How a row is exported, and the text that a release of the first format has for it.
LEGACY = {
    "reasoning": (_with_reasoning, lambda row: row),
    "tools": (lambda row: row | {"tools": [TOOL]}, lambda row: row),
    "history": (lambda row: row | {"history": [["Hi", "Yo"]]}, lambda row: row),
    "parts": (
        lambda row: row | {"prompt": parts(row["prompt"], "b")},
        lambda row: row | {"prompt": row["prompt"] + "b"},
    ),
}


@pytest.mark.parametrize("name", LEGACY)
def test_rows_that_were_released_with_less_are_known_again(name, tmp_path):
    exported, as_released = LEGACY[name]
    unguarded = {"epsilon": 0.1, "drop_quoting_rows": False}
    first = privray.release([as_released(row) for row in numbered(30)], out=tmp_path / "a", **unguarded)
    again = privray.release([exported(row) for row in numbered(30)], out=tmp_path / "again", **unguarded)
    assert (again["charge_id"], again["parameters"]["new_pairs"]) == (first["charge_id"], 0)
    for earlier, out, new in (("a", "b", 5), ("b", "c", 0)):
        found = privray.release([exported(row) for row in numbered(35)], extend=tmp_path / earlier, out=tmp_path / out)
        assert (found["pairs"], found["parameters"]["new_pairs"]) == (35, new)
        before, after = (
            {(text[1:3], won) for text, won in read_part(part_files(tmp_path / one / "pairs")[0])}
            for one in (earlier, out)
        )
        assert before <= after


@pytest.mark.parametrize("is_added", [True, False])
def test_part_of_a_release_with_or_without_its_reasoning_gets_no_new_coins(is_added, tmp_path):
    plain = [row | {"id": n, "prompt": chat(row["prompt"])} for n, row in enumerate(sentences(40))]
    rich = [row | {side: [reply(row[side], reasoning="Hm.")] for side in ("chosen", "rejected")} for row in plain]
    first, second = (plain, rich) if is_added else (rich, plain)
    charge = privray.release(first, epsilon=0.01, out=tmp_path / "a")["charge_id"]
    found = privray.release(second[:30], epsilon=0.01, out=tmp_path / "b")
    assert (found["charge_id"], found["parameters"]["new_pairs"]) == (charge, 0)
    before, after = ({row["chosen"][0]["content"] for row in released(tmp_path / out)} for out in "ab")
    assert after < before


def test_a_release_with_made_up_prompts_is_not_extended_with_the_real_ones(tmp_path):
    rows = [{"q": f"Door {n}?", "chosen": f"It is {n}a", "rejected": f"It is {n}b"} for n in range(5)]
    privray.release(rows, columns="prompt=none", epsilon=1, out=tmp_path / "a")
    with pytest.raises(privray.InputError, match="randomized twice"):
        privray.release(rows, columns="prompt=q", extend=tmp_path / "a", out=tmp_path / "b")


def test_reasoning_hides_no_quotation_and_is_exposed_on_one_side():
    rows = [_with_reasoning(row) for row in numbered(20)]
    assert privray.inspect(rows)["exposed_votes"] == 20
    later = {"prompt": chat("question 0", "good 0", "And?")} | PAIR
    assert privray.inspect([rows[0], later])["quoted_rows"] == 1


@pytest.mark.parametrize("name", ["label-studio", "argilla/flat"])
def test_an_export_s_own_words_may_come_in_any_case(name, tmp_path):
    clean = json.dumps(LAYOUTS[name](0))
    respelt = re.sub("pairwise|left|submitted|draft", lambda word: f" {word[0].upper()}", clean)
    assert respelt != clean and read([json.loads(respelt)], tmp_path) == read([json.loads(clean)], tmp_path)


def test_an_unknown_argilla_status_is_refused_and_not_taken_for_a_draft():
    with pytest.raises(privray.InputError, match="status is not submitted, draft or discarded"):
        privray.inspect([LAYOUTS["argilla/flat"](0) | {"rank.responses.status": ["sent", "draft"]}])
