"""Files that fit no shape: what a refusal says, and the flags that `inspect` suggests."""

import csv
import shlex

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import privray
from privray.cli.main import main
from privray.data.pairs import NO_VOTE
from tests.helpers import numbered, outcomes, real_data, write_jsonl

ASKED, GOOD, BAD = "Is kiln {} on?", "It is on, number {}.", "No idea about {}."
LAYOUTS = {
    "decided": lambda q, a, b: {"kundenfrage": q, "good_reply": a, "bad_reply": b},
    "voted": lambda q, a, b: {"ticket": q, "draft_1": b, "draft_2": a, "verdict_choice": "b"},
    "scored": lambda q, a, b: {"task": q, "text_a": a, "text_b": b, "score_a": 7, "score_b": 2},
    "nested": lambda q, a, b: {"query": q, "outputs": [{"text": a}, {"text": b}], "better": "left"},
}


@pytest.mark.parametrize("name", [*(f"{layout}.jsonl" for layout in LAYOUTS), "decided.csv", "voted.csv"])
def test_inspect_shows_the_names_and_flags_that_read_the_file(name, tmp_path, capsys):
    rows = [LAYOUTS[name.split(".")[0]](*(text.format(n) for text in (ASKED, GOOD, BAD))) for n in range(3)]
    file = write_jsonl(tmp_path / name, rows)
    if name.endswith(".csv"):
        with file.open("w", newline="") as stream:
            csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])
    assert main(["inspect", str(file)]) == 2
    said = capsys.readouterr().err
    assert all(repr(column) in said for column in rows[0]) and "kiln" not in said
    flag, columns = shlex.split(said.partition("; try ")[2])
    assert flag == "--columns"
    assert outcomes(file, columns=columns)[0] == ((("user", ASKED.format(0)),), GOOD.format(0), BAD.format(0))


def test_only_inspect_shows_names_that_are_not_usual(tmp_path, capsys):
    rows = [LAYOUTS["decided"](ASKED, GOOD, BAD)] * 2
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    assert main(["release", str(file), "--epsilon", "1", "--out", str(tmp_path / "out")]) == 2
    assert "kundenfrage" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [
        ("autoj*", "prompt=prompt,a=response_1,b=response_2,vote=label --vote-values"),
        ("webgpt*", "a=text.0,b=text.1,score_a=score.0,score_b=score.1"),
        ("pandalm*", "prompt=instruction+input,a=response1,b=response2,vote=annotator1 --vote-values"),
    ],
)
def test_the_suggestion_for_real_files(pattern, flags, capsys):
    assert main(["inspect", str(real_data(f"preferences/{pattern}")[0])]) == 2
    assert f"try --columns {flags}" in capsys.readouterr().err


def test_a_refusal_names_the_nearest_shape():
    with pytest.raises(privray.InputError, match="no column 'winner', which the nearest shape, side-by-side, has"):
        privray.inspect([{"prompt": "p", "response_a": "a", "response_b": "b"}])
    with pytest.raises(privray.InputError, match=r"'chosen' holds a list of texts.*chosen=chosen\.0"):
        privray.inspect([{"prompt": "p", "chosen": ["a", "c"], "rejected": ["b", "d"]}])
    fields = {"prompt": "p", "response1": "a", "response2": "b", "response3": "c"}
    with pytest.raises(privray.InputError, match="only two responses are read"):
        privray.inspect([{"fields": fields, "responses": {"ranking": [{"value": list(fields)[1:], "user_id": "u"}]}}])


@pytest.mark.parametrize("result", [[{"selected": "right"}], "right"])
def test_label_studios_short_export_gives_its_votes_and_people(result, tmp_path):
    task = {"id": 1, "prompt": "p", "answer1": "a", "answer2": "b"}
    rows = [task | {"annotator": n, "annotation_id": n, "which": result} for n in (1, 2)]
    assert outcomes(write_jsonl(tmp_path / "a.jsonl", rows)) == [((("user", "p"),), "b", "a")] * 2
    assert privray.inspect(rows)["annotators"] == 2


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "p", "completion": "a", "label": True}, {}),
        ({"instruction": "p", "output": "a", "kto_tag": True}, {}),
        ({"prompt": "p", "response_a": "a", "response_b": "b", "winner": "a"}, {}),
        ({"q": "p", "x": "a", "y": "b", "v": "a"}, {"columns": "prompt=q,a=x,b=y,vote=v"}),
    ],
)
def test_a_row_with_no_key_for_its_vote_is_skipped_even_if_it_is_the_first(row, options, place, tmp_path):
    rows = [row, row]
    rows[place] = dict(list(row.items())[:-1])
    found = outcomes(write_jsonl(tmp_path / "a.jsonl", rows), **options)
    assert found[place] == NO_VOTE.reason and found[1 - place][1] == "a"


@pytest.mark.parametrize(
    "table",
    [pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes(), pl.DataFrame, pl.LazyFrame, pa.Table.from_pylist],
)
def test_a_table_reads_as_its_rows_do(table):
    rows = [row | {"worker": n % 2} for n, row in enumerate(numbered(5))]
    rows[1]["chosen"] = None
    found, expected = privray.inspect(table(rows)), privray.inspect(rows)
    keys = ("pairs", "annotators", "skipped_reasons", "samples")
    assert [found[key] for key in keys] == [expected[key] for key in keys] and found["pairs"] == 4


def test_a_named_index_is_a_column():
    table = pd.DataFrame([row | {"worker": n % 2} for n, row in enumerate(numbered(4))]).set_index("worker")
    assert privray.inspect(table)["annotators"] == 2
