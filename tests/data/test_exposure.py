"""Text that tells a vote, alone or by its pattern across rows."""

import csv
import gzip
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import privray
from tests.helpers import (
    HELD_OUT,
    SAMPLE,
    chat,
    numbered,
    outcomes,
    real_data,
    released,
    swapped,
    unrecorded,
    write_jsonl,
)

LAYOUTS = {
    "in_own_prompt": [row | {"prompt": f"Q: {row['prompt']}\nA: {row['chosen']}."} for row in numbered(40)],
    "one_against_many": [
        row | {"prompt": f"q{n // 4}", "chosen": f"best {n // 4}"} for n, row in enumerate(numbered(40))
    ],
    "stock_response": [row | {"rejected": "I cannot help with that."} for row in numbered(40)],
    "formatting": [row | {"chosen": row["chosen"] + "</s>"} for row in numbered(40)],
}


@pytest.mark.parametrize("way", LAYOUTS)
def test_a_layout_that_shows_the_votes_is_counted_whichever_way_they_went(way, tmp_path):
    assert privray.inspect(LAYOUTS[way])["exposed_votes"] == 40
    rng = random.Random(0)
    others = [swapped(row) if rng.random() < 0.5 else row for row in LAYOUTS[way]]
    options = {"epsilon": 1, "drop_quoting_rows": False}
    with unrecorded():
        second = privray.release(others, out=tmp_path / "b", **options)
    first = privray.release(LAYOUTS[way], out=tmp_path / "a", **options)
    assert first["parameters"]["exposed_rows"] == {way: 40}
    assert (first["parameters"], first["not_protected"]) == (second["parameters"], second["not_protected"])
    assert "40 rows" in privray.release(tmp_path / "a", epsilon=0.5, out=tmp_path / "c")["not_protected"][-1]


def test_an_extension_adds_no_second_loser(tmp_path):
    rows = LAYOUTS["one_against_many"]
    privray.release(rows[1::4], epsilon=1, out=tmp_path / "a")
    privray.release(rows, extend=tmp_path / "a", out=tmp_path / "b")
    assert released(tmp_path / "b") == released(tmp_path / "a")


@pytest.mark.parametrize("columns", [None, "prompt=messages,chosen=messages.-1,rejected=rejected_response"])
def test_a_winner_at_the_end_of_the_messages_is_no_part_of_the_prompt(columns, tmp_path):
    rows = [{"messages": chat(r["prompt"], r["chosen"]), "rejected_response": r["rejected"]} for r in numbered(3)]
    found = outcomes(write_jsonl(tmp_path / "a.jsonl", rows), columns=columns)
    assert found == [((("user", r["prompt"]),), r["chosen"], r["rejected"]) for r in numbered(3)]


def chats(count, turns):
    """Each person goes on from the winner."""
    rows = []
    for person in range(count):
        history = []
        for turn in range(turns):
            asked, won = f"ask {person}/{turn}", f"win {person}/{turn}"
            rows.append(
                {"prompt": chat(*history, asked), "chosen": won, "rejected": f"lose {turn}.{person}", "who": person}
            )
            history += [asked, won]
    return rows


@pytest.mark.parametrize("cap", [1, 2])
def test_the_cap_keeps_rows_that_quote_nothing_and_hides_no_quoted_vote(cap, tmp_path):
    rows = chats(50, 4)
    found = privray.release(rows, epsilon=1, drop_quoting_rows=False, max_per_annotator=cap, out=tmp_path / "a")
    shown = {turn["content"] for row in released(tmp_path / "a") for turn in row["prompt"]}
    truly = sum(row["chosen"] in shown for row in rows)
    assert found["parameters"]["quoted_rows"] == truly and (truly == 0) == (cap == 1)
    assert privray.inspect(rows, annotator_column="who", max_per_annotator=cap)["exposed_votes"] == truly


def test_clean_files_raise_no_alarm():
    assert not any(privray.inspect(data)["warnings"] for data in (SAMPLE, HELD_OUT, numbered(100)))


@pytest.mark.parametrize("name", ["ukp", "tldr_comparisons_batch13", "mt_bench", "ultrafeedback"])
def test_a_random_part_of_real_votes_loses_few_rows_at_any_size(name):
    lines = gzip.decompress(real_data(f"preferences/{name}*")[0].read_bytes()).splitlines()
    for size in (30, 100, 300, 3000):
        rows = [json.loads(line) for line in random.Random(size).sample(lines, min(size, len(lines)))]
        every, kept = (privray.inspect(rows, drop_quoting_rows=guarded)["pairs"] for guarded in (False, True))
        assert kept >= 0.95 * every


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("column", [0, 1, 2])
@pytest.mark.parametrize("last", [2, 4])
def test_a_stray_quotation_mark_is_refused_where_it_stands(delimiter, column, last, tmp_path):
    table = [["prompt", "chosen", "rejected"], *(list(row.values()) for row in numbered(5))]
    table[1][column], table[last][column] = '"' + table[1][column], table[last][column] + ' 5"'
    (path := tmp_path / "a.csv").write_text("".join(delimiter.join(cells) + "\n" for cells in table))
    with pytest.raises(privray.InputError, match=f"line 2: a quotation mark .* line {last + 1}") as error:
        privray.inspect(path)
    assert "good" not in str(error.value)


prose = st.lists(
    st.sampled_from(["Yes, and, so", "1,000", 'a "b"', "\n", "\n\t\tcode", "x; y"]), min_size=1, max_size=4
)


@given(st.tuples(prose, prose, prose), st.sampled_from("\t,;"))
def test_cells_of_prose_and_code_over_several_lines_read_as_they_were_written(tmp_path_factory, cells, delimiter):
    asked, won, lost = (f"{name} {' '.join(words)}" for name, words in zip("qab", cells, strict=True))
    with (path := tmp_path_factory.mktemp("table") / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["prompt", "chosen", "rejected"], [asked, won, lost]])
    assert outcomes(path) == [((("user", asked),), won, lost)]
