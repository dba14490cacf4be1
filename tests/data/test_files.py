import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import privray
from privray.data.files import sources
from privray.data.files.limits import MAX_ROW_BYTES
from privray.data.reader import Reader
from tests.helpers import chat, numbered, outcomes, write_jsonl

ROWS = [
    {"prompt": "007", "chosen": "57300_70818", "rejected": "1e5"},
    {"prompt": 'Say "hi"; then, go\nnow', "chosen": "=1+1 é", "rejected": "[1, 2]"},
    {"prompt": "NA", "chosen": "null", "rejected": '{"a": 1}'},
]
EXPECTED = [((("user", row["prompt"]),), row["chosen"], row["rejected"]) for row in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "chosen", "rejected"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in rows)])
    return text.getvalue()


SAVED = {
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "array.json": "\ufeff\n" + json.dumps(ROWS, indent=2),
    "plain.csv": table(),
    "tabs.tsv": table("\t"),
    "excel.csv": "\ufeff" + table(";", (" Prompt", "CHOSEN", "Rejected ")).replace("\n", "\r\n"),
    "titled.csv": "Votes, week 3\n,,\n\n" + table() + ",,\n\n",
    "hinted.csv": "sep=;\n" + table(";"),
    "joined.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("gzipped", [False, True])
def test_a_file_reads_the_same_however_it_was_saved(name, gzipped, tmp_path):
    path = tmp_path / (name + ".gz" * gzipped)
    path.write_bytes((gzip.compress if gzipped else bytes)(SAVED[name].encode()))
    assert outcomes(path) == EXPECTED


def test_parquet_folders_globs_and_uris(tmp_path):
    import fsspec

    pq.write_table(pa.Table.from_pylist(ROWS[:2]), tmp_path / "a.parquet")
    write_jsonl(tmp_path / "b.jsonl", ROWS[2:])
    (tmp_path / "notes.txt").write_text("not data")
    fsspec.filesystem("memory").pipe("/bucket/votes.jsonl", LINES.encode())
    for location in (tmp_path, tmp_path / "*", f"file://{tmp_path}", "memory://bucket"):
        assert outcomes(location) == EXPECTED


def test_a_file_named_twice_is_read_once(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "link.jsonl").symlink_to(path)
    assert privray.inspect([path, tmp_path, tmp_path / "link.jsonl"])["pairs"] == 3


@pytest.mark.parametrize("dump", [json.dumps, repr])
def test_messages_in_spreadsheet_cells(dump, tmp_path):
    row = {"chosen": dump(chat("q", "it's x")), "rejected": dump(chat("q", "y"))}
    (tmp_path / "a.csv").write_text(table(header=row, rows=[row]))
    assert outcomes(tmp_path / "a.csv") == [((("user", "q"),), "it's x", "y")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_shards_hold_each_row_once_under_its_own_number(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SHARD_BYTES", 1500)
    rows, path = numbered(300), tmp_path / name
    if name == "a.jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    files = sources.find_files([str(path)])
    shards, reader = sources.split(files[0]), Reader.detect(files)
    entries = [entry for shard in shards for entry in reader.read(shard)]
    assert len(shards) > 3
    assert [(e.place[1], e.outcome[0].prompt[0][1]) for e in entries] == [(n + 1, f"question {n}") for n in range(300)]


GOOD = '{"prompt": "SECRET p", "chosen": "SECRET a", "rejected": "SECRET b"}\n'
SIDES = '{"prompt": "SECRET", "response_a": "SECRET a", "response_b": "b", "winner": %s}\n'
BAD = [
    ("a.jsonl", "", "is empty"),
    ("a.csv", "prompt,chosen,rejected\n", "is empty"),
    ("a.jsonl", GOOD * 2 + '{"prompt": "SECRET\n', "line 3: not a JSON object"),
    ("a.json", f"[{GOOD},{{SECRET}}]", "row 2: the array is not valid JSON"),
    ("a.jsonl", GOOD + '"SECRET"\n', "line 2: the row is not an object"),
    ("a.jsonl", '{"prompt": "SECRET", "chosen": "SECRET"}', "line 1: there is no column 'rejected'"),
    ("a.jsonl", GOOD + '{"chosen": "SECRET", "rejected": "b"}', "line 2: there is no column 'prompt'"),
    ("a.jsonl", GOOD + SIDES % '"a"', "line 2: mixed shapes"),
    (
        "a.jsonl",
        GOOD + '{"prompt": ["SECRET"], "chosen": "a", "rejected": "b"}',
        "line 2: 'prompt' should hold",
    ),
    ("a.jsonl", '{"query": "SECRET q", "chosen": "So a", "rejected": "So b"}', "'query' would go unused"),
    ("a.jsonl", '{"query": "SECRET", "chosen": "a", "rejected": "b"}', "give columns='prompt=query'"),
    ("a.jsonl", SIDES % "1", "line 1: 'winner' is not a, b or tie"),
    ("a.jsonl", SIDES % '"SECRET"', "vote_values"),
    ("a.jsonl", GOOD.replace("SECRET b", "SECRET a"), "no usable comparison"),
    (
        "a.jsonl",
        GOOD + GOOD.replace("SECRET p", "SECRET" * (MAX_ROW_BYTES // 5)),
        "line 2: the row is larger",
    ),
    (
        "a.json",
        "[" + GOOD.replace("SECRET p", "SECRET" * (MAX_ROW_BYTES // 5)) + "]",
        "row 1: the row is larger",
    ),
    ("a.csv", "prompt,chosen,rejected\nSECRET,a,b,SECRET\n", "line 2: 4 cells under 3 headings"),
    ("a.csv", 'prompt,chosen,rejected\nq,a,b\n"SECRET,a,b\n', "line 3: a quoted cell"),
    ("a.csv", "Is this SECRET?,It is SECRET.,No\n", "no header line"),
    ("a.csv", "prompt,chosen\nSECRET,SECRET\n", "no column 'rejected'"),
    ("a.csv", "prompt,chosen,rejected\nSECRET é,a,b\n".encode("cp1252"), "not UTF-8"),
    ("a.jsonl", GOOD.encode("utf-16"), "not UTF-8"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode() * 500, mtime=0)[:-20], "damaged gzip"),
    ("a.json", '{"Is this SECRET?": {"chosen": "a"}}', "not a known shape"),
    ("a.parquet", "SECRET", "not a readable Parquet"),
    ("a.xls", "SECRET", "save or rename"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_bad_input_gets_one_line_that_quotes_nothing_and_spends_nothing(name, content, cause, tmp_path, home):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(privray.InputError) as raised:
        privray.release(path, epsilon=1, out=tmp_path / "out")
    message = str(raised.value)
    assert cause in message
    assert name in message
    assert "\n" not in message
    assert "secret" not in message.lower()
    assert privray.budget.list() == {"accounts": []}
    assert not (tmp_path / "out").exists()
    assert not list((home / "owner/scratch").iterdir())


def test_skipped_rows_are_counted_with_reasons_and_places(tmp_path):
    rows = [row | {"id": n} for n, row in enumerate(numbered(7))]
    rows[1]["chosen"], rows[2]["prompt"], rows[3]["rejected"] = "bad 1 ", " ", None
    rows[4]["chosen"] = "half a pair \ud83d"
    found = privray.inspect(write_jsonl(tmp_path / "a.jsonl", rows), id_column="id")
    assert (found["pairs"], found["skipped"], found["unused_columns"]) == (3, 4, [])
    assert [(row["place"], row["id"], row["reason"]) for row in found["skipped_rows"]] == [
        ("line 2", "1", "the responses are equal"),
        ("line 3", "2", "the prompt is empty"),
        ("line 4", "3", "a response is missing"),
        ("line 5", "4", "the text is not valid Unicode"),
    ]


def test_a_workbook_a_saved_data_set_and_linked_files(tmp_path):
    import datasets
    import openpyxl

    (book := openpyxl.Workbook()).active.append(["Votes, week 3"])
    for cells in (ROWS[0], *(row.values() for row in ROWS)):
        book.active.append(list(cells))
    book.active["B4"].data_type = "s"
    book.save(tmp_path / "a.xlsx")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.jsonl").symlink_to(write_jsonl(tmp_path / "0a1b", ROWS))
    book.save(tmp_path / "hub/copy.xlsx")
    for name in ("a.xlsx", "saved", "hub", "hub/train.jsonl"):
        assert outcomes(tmp_path / name) == EXPECTED
    assert "copy.xlsx" in privray.inspect(tmp_path / "hub")["warnings"][0]


def test_messages_as_datasets_writes_them_to_csv(tmp_path):
    import datasets

    row = {"chosen": chat("q } {", "it's x"), "rejected": chat("q } {", "y")}
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    assert outcomes(tmp_path / "a.csv") == [((("user", "q } {"),), "it's x", "y")]


@pytest.mark.parametrize("block", [1, 7, 1 << 18])
def test_an_array_reads_as_its_lines_do_wherever_a_block_ends(block, tmp_path, monkeypatch):
    monkeypatch.setattr("privray.data.files.json_rows._BLOCK", block)
    rows = [row | {"id": 10**30 + n, "score": float("nan"), "low": float("-inf")} for n, row in enumerate(ROWS)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    assert outcomes(tmp_path / "a.json") == EXPECTED


def _parquet(table):
    pq.write_table(table, file := io.BytesIO(), compression="zstd")
    return file.getvalue()


PAST_A_LIMIT = {
    "deep.json": (lambda: b"[" * 1_000_000, "nested too deeply"),
    "deep.jsonl": (lambda: b'{"a":' * 500_000, "nested too deeply"),
    "cell.json": (lambda: b'[{"prompt": "' + b"a" * (40 << 20), "larger than the limit"),
    "cell.csv": (lambda: b"prompt,chosen,rejected\n" + b"a" * (20 << 20), "larger than the limit"),
    "wide.csv": (lambda: b"prompt,chosen,rejected" + b",c" * 100_000, "more columns than the limit"),
    "endless.jsonl.gz": (lambda: gzip.compress((b" " * 999 + b"\n") * 4000) * 500, "unpacks to more"),
    "cell.parquet": (lambda: _parquet(pa.table({"prompt": ["a" * (20 << 20)]})), "larger than the limit"),
    "endless.parquet": (lambda: _parquet(pa.table({"prompt": pa.repeat("a", 3_000_000)})), "unpacks to more"),
    "headless.csv": (lambda: b"Secret,Yes,No\n", "no header line"),
    "keys.json": (lambda: b'{"secret_smith": {"chosen": "a"}}', "not a known shape"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_or_with_no_names_is_refused(name, tmp_path):
    make, cause = PAST_A_LIMIT[name]
    (tmp_path / name).write_bytes(make())
    with pytest.raises(privray.InputError, match=cause) as raised:
        privray.inspect(tmp_path / name)
    assert "secret" not in str(raised.value).lower()
