import math

import pytest

import privray
from tests.helpers import release_with, released, write_jsonl


def thumbs(count, **more):
    return [{"prompt": f"q{n}", "completion": f"a{n}", "label": n % 4 > 0, "who": n % 10} | more for n in range(count)]


def flip_rates(folder):
    """Among true ups, and among true downs."""
    rows = [(int(row["prompt"][1:]) % 4 > 0, row["label"]) for row in released(folder)]
    return [(rows.count((up, not up)), sum(true == up for true, _ in rows)) for up in (True, False)]


def test_ups_and_downs_flip_at_the_stated_rate_also_when_derived(tmp_path):
    receipt = release_with(
        b"k", write_jsonl(tmp_path / "a.jsonl", thumbs(16_000)), tmp_path / "2", epsilon=2, protect="row"
    )
    release_with(b"j", tmp_path / "2", tmp_path / "1", epsilon=1)
    for epsilon in (1, 2):
        rate = 1 / (1 + math.exp(epsilon))
        for flips, count in flip_rates(tmp_path / str(epsilon)):
            assert abs(flips / count - rate) < 4 * math.sqrt(rate * (1 - rate) / count)
        assert privray.verify(tmp_path / str(epsilon))["ok"]
        assert "rated at all" in (tmp_path / str(epsilon) / "README.md").read_text()
    assert list(released(tmp_path / "1")[0]) == ["prompt", "completion", "label"]
    assert receipt["parameters"]["feedback"] == "thumbs" and "exposed_rows" not in receipt["parameters"]


@pytest.mark.parametrize(
    ("up", "down", "options"),
    [
        ("TRUE", "False", {}),
        (1.0, -1, {}),
        ("Thumbs up", " bad ", {}),
        ("👍🏽", "👎", {}),
        (4, "3,5", {"good_from": 4}),
        ("5 stars", "2/5", {"good_from": 4}),
    ],
)
def test_labels_as_people_type_them(up, down, options):
    rows = [{"q": "Hi", "said": "Yo", "liked": value} for value in (up, down, "")]
    found = privray.inspect(rows, columns="prompt=q,completion=said,label=liked", **options)
    assert ([sample["label"] for sample in found["samples"]], found["skipped"]) == ([True, False], 1)


def test_stars_need_a_threshold():
    with pytest.raises(privray.InputError, match=r"line 2: .*good_from"):
        privray.inspect(thumbs(1, label=1) + thumbs(1, label=5))


def test_thumbs_are_extended_and_forgotten(tmp_path):
    options = {"annotator_column": "who", "max_per_annotator": 9}
    privray.release(thumbs(40), epsilon=0.1, out=tmp_path / "a", **options)
    found = privray.release(thumbs(50, label=False), extend=tmp_path / "a", out=tmp_path / "b")
    assert found["parameters"]["new_pairs"] == 10
    assert all(row in released(tmp_path / "b") for row in released(tmp_path / "a"))
    assert privray.forget(tmp_path / "b", annotator=3, out=tmp_path / "c")["parameters"]["feedback"] == "thumbs"
    assert released(tmp_path / "c") == [row for row in released(tmp_path / "b") if row["prompt"][-1] != "3"]
    with pytest.raises(privray.InputError, match="holds thumbs"):
        pairs = [{"prompt": "q", "chosen": "a", "rejected": "b", "who": 1}]
        privray.release(pairs, extend=tmp_path / "c", out=tmp_path / "d")


def test_thumbs_made_from_pairs_or_on_a_canned_reply_are_found(tmp_path):
    rows = [row | {"prompt": f"q{n // 2}"} for n, row in enumerate(thumbs(40))]
    rows = [row | {"who": None} for row in rows]
    unguarded = privray.release(rows, epsilon=1, drop_quoting_rows=False, out=tmp_path / "a")
    assert unguarded["parameters"]["exposed_rows"] == {"unpaired": 40}
    assert privray.inspect(rows, drop_quoting_rows=True)["pairs"] == 20
    canned = [row if row["label"] else row | {"completion": "I cannot."} for row in thumbs(40)]
    assert privray.inspect(canned)["exposed_votes"] == 10
