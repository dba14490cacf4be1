import gzip
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from privray.data.prompts import store_prompts
from privray.runtime.errors import InputError
from tests.helpers import chat, real_data, write_jsonl

TEXTS = ["Name a fruit", "Où est la gare ?", "12"]


def read_prompts(location, limit):
    with tempfile.TemporaryDirectory() as folder:
        prompts = store_prompts(location, limit, Path(folder))
        return SimpleNamespace(conversations=list(prompts.stretch()), skipped=prompts.skipped, digest=prompts.digest)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffName a fruit\r\n\r\n  Où est la gare ?\r\n12"),
        ("prompts", "12\nName a fruit\nOù est la gare ?\nName a fruit\n"),
        ("a.TXT.gz", "\n".join(TEXTS)),
        ("a.csv", "Our prompts\n\nID;Prompt\n1;Name a fruit\n;\n2;Où est la gare ?\n3;12\n"),
        ("a.tsv", "prompt\n" + "\n".join(TEXTS)),
        ("a.json", json.dumps([{"Instruction": text, "input": "", "output": "x"} for text in TEXTS])),
        ("a.jsonl", lines({"messages": chat(text, "an answer"), "prompt": "?"} for text in TEXTS)),
        ("a.jsonl", lines({"prompt": f"\n\nHuman: {text}\n\nAssistant:"} for text in TEXTS)),
        ("a.jsonl", lines([{"prompt": chat(TEXTS[0])}, {"prompt": TEXTS[1]}, {"prompt": 12}, {"prompt": None}])),
        ("a.parquet", None),
    ],
)
def test_every_spelling_gives_the_same_prompts(name, content, tmp_path):
    path = tmp_path / name
    if content is None:
        pq.write_table(pa.table({"prompt": TEXTS}), path)
    else:
        path.write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
    clean = read_prompts(str(write_jsonl(tmp_path / "clean.jsonl", [{"prompt": text} for text in TEXTS])), None)
    found = read_prompts(str(path), None)
    assert (found.conversations, found.digest) == (clean.conversations, clean.digest)
    assert set(clean.conversations) == {(("user", text),) for text in TEXTS}


def test_an_instruction_is_joined_to_its_input_and_the_limit_counts_usable_prompts(tmp_path):
    rows = [{"instruction": " "}, *[{"instruction": "Sum", "input": "1 2"}] * 2]
    rows += [{"instruction": "Sort", "instances": [{"input": "b a"}], "system": "Be brief"}, {"instruction": "More"}]
    found = read_prompts(str(write_jsonl(tmp_path / "a.jsonl", rows)), 2)
    assert set(found.conversations) == {(("user", "Sum\n\n1 2"),), (("system", "Be brief"), ("user", "Sort\n\nb a"))}
    assert found.skipped == {"the prompt is empty": 1, "the prompt is a repeat": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"text": "b"}\n', "line 2: a prompt needs a column.*it has 'text'"),
        ("a.jsonl", b'{"messages": [{"content": "b"}]}\n', "line 1: 'messages' should hold"),
        ("a.txt", b'{"prompt": "a"}\n', "give the file a .jsonl name"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"\n \n", "no usable prompt"),
        ("a.txt.gz", gzip.compress(b"a\n", mtime=0)[:-9], "cannot be read"),
        ("a.csv", b"prompt\nOne, two\n", "line 2.*quote cells"),
        ("a.xls", b"PK", "does not have the extension of"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_prompts(str(tmp_path / name), None)


def test_the_public_prompt_sets_read_whole():
    counts = {path.name: read_prompts(str(path), None) for path in real_data("prompts/*")}
    rows = {name: len(found.conversations) + sum(found.skipped.values()) for name, found in counts.items()}
    assert (rows["alpaca_eval_805.json.gz"], rows["self_instruct_seed_tasks.jsonl"]) == (805, 175)
    assert all(len(found.conversations) > 0.95 * rows[name] for name, found in counts.items())
