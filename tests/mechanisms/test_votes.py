"""Each guard on votes, through the real release workflow."""

import gzip
import json
import math
import random
from collections import Counter
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import privray
from privray.data import pair_files, scanning
from privray.data.files import sources
from privray.data.pairs import Vote
from privray.mechanisms.votes import extension
from privray.mechanisms.votes.randomized_response import VotePlan, randomize
from privray.privacy.coins import Coins
from tests.helpers import chat, numbered, real_data, release_with, released, sentences, swapped, unrecorded, write_jsonl


def assert_rate(hits, count, expected):
    assert abs(hits / count - expected) < 4.5 * math.sqrt(expected * (1 - expected) / count)


def flips(folder):
    return [row["chosen"].startswith("bad") for row in released(folder)]


def side_by_side(number, winner, worker=None):
    return {
        "prompt": f"q{number}",
        "response_a": "good",
        "response_b": "bad",
        "winner": winner,
        "worker": worker,
    }


def release_unrecorded(data, out, **options):
    with unrecorded():
        release_with(b"k", data, out, epsilon=1, account="team", **options)


def public_face(folder):
    """All of a release but its votes, its time and its random ids."""
    receipt = json.loads((folder / "receipt.json").read_text())
    pages = {name: (folder / name).read_text() for name in ("README.md", "report.html", "config.yaml")}
    minute = f"{datetime.fromisoformat(receipt['created']):%Y-%m-%d %H:%M}"
    for varying in (receipt.pop("created"), minute, receipt.pop("charge_id"), str(folder)):
        pages = {name: page.replace(varying, "") for name, page in pages.items()}
    # The hashes, and so the signature, cover the votes.
    receipt["files"] = sorted(receipt["files"])
    del receipt["signature"]["value"]
    text = [(row["prompt"], sorted([str(row["chosen"]), str(row["rejected"])]), list(row)) for row in released(folder)]
    return receipt, pages, text, [pair_files.count_rows(part) for part in sorted(folder.glob("pairs/*"))]


@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
def test_the_flip_rate_is_one_over_one_plus_e_to_the_epsilon(epsilon, tmp_path):
    release_with(b"k", write_jsonl(tmp_path / "a.jsonl", numbered(20_000)), tmp_path / "out", epsilon=epsilon)
    assert_rate(sum(flips(tmp_path / "out")), 20_000, 1 / (1 + math.exp(epsilon)))


def test_no_vote_not_even_a_tie_shifts_the_odds_past_epsilon():
    chances = [randomize(np.full(400_000, vote, np.int8), VotePlan(1), Coins(b"k")).mean() for vote in Vote]
    assert chances == pytest.approx([1 / (1 + math.e), math.e / (1 + math.e), 0.5], abs=0.003)


@given(st.floats(1e-6, 100), st.none() | st.integers(1, 50))
def test_a_plans_parameters_give_back_its_epsilon(epsilon, cap):
    flip = VotePlan(epsilon, cap).parameters()["flip_probability"]
    assert (cap or 1) * (math.log1p(-flip) - math.log(flip)) == pytest.approx(epsilon, rel=1e-6)


def test_with_the_coins_fixed_only_the_votes_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(pair_files, "_PART_CHARACTERS", 2000)
    rows = [row | {"score": n} for n, row in enumerate(numbered(300))]
    release_unrecorded(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a")
    release_unrecorded(write_jsonl(tmp_path / "b.jsonl", map(swapped, rows)), tmp_path / "b")
    assert public_face(tmp_path / "a") == public_face(tmp_path / "b")
    assert list(map(swapped, released(tmp_path / "a"))) == released(tmp_path / "b")
    assert list(released(tmp_path / "a")[0]) == ["prompt", "chosen", "rejected"]


@pytest.mark.parametrize("options", [{}, {"drop_quoting_rows": False}])
def test_real_transcripts_release_the_same_text_with_votes_flipped_and_rows_shuffled(options, tmp_path):
    [path] = real_data("preferences/hh_helpful_base*")
    rng = random.Random(0)
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    changed = [swapped(row) if rng.random() < 0.5 else row for row in rng.sample(rows, len(rows))]
    release_unrecorded(path, tmp_path / "a", **options)
    release_unrecorded(write_jsonl(tmp_path / "b.jsonl", changed), tmp_path / "b", **options)
    assert public_face(tmp_path / "a") == public_face(tmp_path / "b")


@pytest.mark.parametrize("options", [{"protect": "row"}, {"protect": "person"}, {"max_per_annotator": 3}])
def test_ties_and_annotators_choices_do_not_show(options, tmp_path):
    rng = random.Random(0)
    for name, winners in (("a", ["a"]), ("b", ["a", "b", "tie"])):
        rows = [side_by_side(n % 70, rng.choice(winners), f"person-{n % 11}") for n in range(200)]
        path = write_jsonl(tmp_path / f"{name}.jsonl", rng.sample(rows, len(rows)))
        release_unrecorded(path, tmp_path / name, **options)
    assert public_face(tmp_path / "a") == public_face(tmp_path / "b")
    assert "person-" not in str(public_face(tmp_path / "b"))


def test_dropping_ties_is_owned_up_to(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [side_by_side(1, "a"), side_by_side(2, "Tie")])
    result = privray.release(path, epsilon=1, ties="drop", out=tmp_path / "out")
    assert result["pairs"] == 1
    assert any("ties" in limit for limit in result["not_protected"])


def test_repeats_get_coins_of_their_own_and_are_sorted_by_released_vote(tmp_path):
    rows = [side_by_side(0, winner) for winner in ["b", "a"] * 100 + ["a"] * 3800]
    release_with(b"k", write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", epsilon=1, repeats="separate")
    release_with(b"j", tmp_path / "out", tmp_path / "less", epsilon=0.5)
    assert_rate(sum(flips(tmp_path / "out")), 4000, 0.2689 * 0.975 + 0.7311 * 0.025)
    for name in ("out", "less"):
        assert flips(tmp_path / name) == sorted(flips(tmp_path / name), reverse=True)


def test_an_annotator_keeps_m_votes_at_epsilon_over_m(tmp_path):
    spellings = ["W{}", "w{} "]
    rows = [
        side_by_side(f"{who}-{n}", "a", spellings[n % 2].format(who)) for who in range(3000) for n in range(who % 7)
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    result = release_with(b"k", path, tmp_path / "out", epsilon=2, annotator_column="worker", max_per_annotator=4)
    kept = Counter(int(row["prompt"][1:].split("-")[0]) for row in released(tmp_path / "out"))
    assert all(kept[who] == min(4, who % 7) for who in range(3000))
    assert (result["unit"], result["epsilon"]) == ("annotator-votes", 2)
    assert_rate(sum(flips(tmp_path / "out")), kept.total(), 1 / (1 + math.exp(0.5)))


def test_a_vote_with_no_annotator_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [side_by_side(1, "a", "w"), side_by_side(2, "a", " ")])
    with pytest.raises(privray.InputError, match="line 2: 'worker' is blank"):
        privray.release(path, epsilon=1, annotator_column="worker", out=tmp_path / "out")


@pytest.mark.parametrize("placeholder", ["#N/A", "#REF!", "NA", " n/a", "NaN", "nan", "None", "NULL", "\\N"])
def test_a_placeholder_is_not_one_more_annotator(tmp_path, placeholder):
    path = write_jsonl(tmp_path / "a.jsonl", [side_by_side(1, "a", "Nan"), side_by_side(2, "a", placeholder)])
    with pytest.raises(privray.InputError, match="line 2: 'worker' marks a missing value"):
        privray.release(path, epsilon=1, annotator_column="worker", out=tmp_path / "out")


def test_a_derived_release_has_its_own_rate_and_is_free(tmp_path):
    parent = release_with(b"k", write_jsonl(tmp_path / "a.jsonl", numbered(20_000)), tmp_path / "two", epsilon=2)
    child = release_with(b"j", tmp_path / "two", tmp_path / "half", epsilon=0.5)
    before, after = np.array(flips(tmp_path / "two")), np.array(flips(tmp_path / "half"))
    assert_rate(after.sum(), 20_000, 1 / (1 + math.exp(0.5)))
    # The second flip must not depend on the first, or the two releases together would say more than ε = 2.
    for group in (before, ~before):
        assert_rate((before != after)[group].sum(), group.sum(), (0.37754 - 0.11920) / (1 - 2 * 0.11920))
    assert (child["epsilon"], child["totals"][0]["epsilon"]) == (0.5, 2)
    assert privray.budget.show(parent["account"])["spent_epsilon"] == 2
    digest = json.loads((tmp_path / "two/receipt.json").read_text())["files"]["pairs/part-00000.parquet"]
    assert digest not in (tmp_path / "half/receipt.json").read_text()
    with pytest.raises(privray.InputError, match="paid in full"):
        privray.release(tmp_path / "half", epsilon=1, out=tmp_path / "more")


def test_each_release_draws_a_fresh_key(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(300))
    for name in "ab":
        random.seed(0)
        np.random.seed(0)
        privray.release(path, epsilon=1, fresh_coins=True, out=tmp_path / name)
    assert flips(tmp_path / "a") != flips(tmp_path / "b")


def test_quoted_winners_are_counted_and_are_left_out(tmp_path):
    def row(*history):
        return {"chosen": chat(*history, "win"), "rejected": chat(*history, "lose")}

    rows = [row("a"), row("a", "win", "b"), row("a", "win", "b", "lose", "c"), row("z", "win", "y")]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    found = privray.inspect(path)
    assert (found["exposed_votes"], found["misread_votes"], found["quoted_rows"]) == (1, 1, 2)
    unguarded = privray.release(path, epsilon=1, drop_quoting_rows=False, out=tmp_path / "all")
    assert unguarded["parameters"]["quoted_rows"] == 2
    safe = privray.release(path, epsilon=1, fresh_coins=True, out=tmp_path / "safe")
    assert safe["parameters"]["quoted_rows"] == 0
    assert sorted(r["prompt"][0]["content"] for r in released(tmp_path / "safe")) == ["a", "z"]


def test_the_real_transcripts_give_away_hundreds_of_votes():
    files = real_data("preferences/hh_*")
    found = privray.inspect(files)
    assert (found["pairs"], found["exposed_votes"], found["misread_votes"]) == (6204, 408, 90)
    assert privray.inspect(files, drop_quoting_rows=True)["quoted_rows"] == 0


def test_an_index_that_is_written_in_parts_has_the_same_rows(tmp_path, monkeypatch, home):
    # Each repeat is left out, so the slots of the rows after it are numbered anew.
    rows = [row for n, row in enumerate(sentences(200)) for _ in range(1 + (n % 11 == 0))]
    data, indexes = write_jsonl(tmp_path / "a.jsonl", rows), []
    for size in (7, 10**6):
        monkeypatch.setattr(extension, "_ROWS_A_PART", size)
        result = release_with(b"k", data, tmp_path / str(size), epsilon=1, repeats="once", fresh_coins=True)
        with np.load(home / "owner/charges" / result["charge_id"] / "index/00000.npz") as stored:
            indexes.append({name: stored[name].tolist() for name in ("second_won", "needles")})
            assert len(np.unique(stored["rows"]["text"])) == 200
            assert set(stored["needles"]["slot"].tolist()) == set(range(400))
            indexes[-1]["rows"] = stored["rows"].tobytes()
    assert indexes[0] == indexes[1]


@pytest.mark.ray
def test_ray_gives_the_release_that_one_process_does(tmp_path, monkeypatch):
    for module, name, value in ((sources, "SHARD_BYTES", 40_000), (pair_files, "_PART_CHARACTERS", 20_000)):
        monkeypatch.setattr(module, name, value)
    path = write_jsonl(tmp_path / "a.jsonl", numbered(2000) + numbered(50))
    release_with(b"k", path, tmp_path / "direct", epsilon=1, repeats="separate")
    monkeypatch.setattr(scanning, "DIRECT_BYTES", 0)
    release_with(b"k", path, tmp_path / "sharded", epsilon=1, repeats="separate", fresh_coins=True)
    assert released(tmp_path / "sharded") == released(tmp_path / "direct")
    assert Counter(row["prompt"] for row in released(tmp_path / "sharded")) == Counter(
        row["prompt"] for row in numbered(2000) + numbered(50)
    )

    import ray

    path.write_text(path.read_text() + '{"prompt": ["SECRET"], "chosen": "a", "rejected": "b"}\n')
    with pytest.raises(privray.InputError, match="line 2051"):
        privray.inspect(path)
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    texts = [log.read_bytes() for log in logs.rglob("*") if log.is_file()]
    assert texts
    assert not any(b"SECRET" in text or b"question 1" in text for text in texts)
