"""Each public data set, read with the flags or the lines that docs/reference/input-shapes.md gives for it."""

import re
import shlex

import pytest

import privray
from tests.helpers import ROOT, real_data, slow

DOCS = (ROOT / "docs/reference/input-shapes.md").read_text()


@pytest.mark.parametrize(
    ("pattern", "title", "rows", "ties"),
    [
        ("hh_*", None, 6240, 0),
        ("tldr_*", None, 1771, 0),
        ("mt_bench_*", None, 1751, 417),
        slow("ukp*", None, 84_445, 19_105),
        ("ultrafeedback_*", None, 1000, 0),
        ("oasst_*", None, None, 0),
        ("autoj_*", "Auto-J", 1392, 373),
        ("webgpt_*", "WebGPT", 901, 245),
    ],
)
def test_a_set_reads_by_its_shape_or_its_documented_flags(pattern, title, rows, ties):
    words = shlex.split(re.search(rf"^\| {title} \| `(.*)` \|", DOCS, re.M)[1]) if title else []
    options = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    found = privray.inspect(real_data(f"preferences/{pattern}"), **options)
    assert found["pairs"] + found["skipped"] == rows or (rows is None and found["pairs"] > 200)
    assert ties - found["skipped"] <= found["ties"] <= ties and found["pairs"] > found["skipped"]
    if title == "WebGPT":
        sample = found["samples"][0]
        assert sample["prompt"][-1]["content"].rstrip().endswith("Assistant:") and "Human" not in sample["chosen"]


@pytest.mark.parametrize(
    ("title", "pattern", "rows", "ties"),
    [("PandaLM", "pandalm_*", 2997, None), slow("QA-Feedback", "qa_*", 3000, 384)],
)
def test_rows_with_several_votes_read_through_the_documented_lines(
    title, pattern, rows, ties, tmp_path, home, monkeypatch
):
    from privray.runtime.cluster import connect

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    if title == "QA-Feedback":
        connect()
    names = {"path": str(real_data(f"preferences/{pattern}")[0]), "privray": privray}
    exec(re.search(rf"```python\n(# {title}.*?)```", DOCS, re.S)[1], names)
    found = names["found"]
    assert found["pairs"] + found["skipped"] == rows and found["pairs"] > 0.9 * rows and found["ties"] > 100
    assert ties is None or ties - found["skipped"] <= found["ties"] <= ties
    assert not list(home.rglob("*.jsonl"))
