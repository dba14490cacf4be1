import socket
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import privray
from privray import InputError
from privray.data.pii import Detector
from privray.data.scrubbing import sign, similarity
from tests.helpers import chat, numbered, outcomes, read_jsonl, swapped

LONG = "The printer on the third floor jams when more than twenty pages are sent to it at once, and needs a restart."


@pytest.fixture(scope="module")
def detector():
    if not find_spec("en_core_web_sm"):
        pytest.skip("spaCy's en_core_web_sm is not installed")
    return Detector("en_core_web_sm")


@pytest.fixture
def scrub(detector, monkeypatch):
    monkeypatch.setattr("privray.data.scrubbing.Detector", lambda _: detector)
    return privray.scrub


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ask Ada Lovelace, at someone@example.org.", "Ask <NAME>, at <EMAIL>."),
        ("Call +1 212-555-0142 or pay with 4111 1111 1111 1111", "Call <PHONE> or pay with <CARD>"),
        ("It is GB82 WEST 1234 5698 7654 32, account number 00123456.", "It is <ACCOUNT>, account number <ACCOUNT>."),
        ("Send it to 10 Example Street, Apt 4, Springfield, IL 62704 today", "Send it to <ADDRESS> today"),
        (f"key sk-{'a1' * 12} and my password is hunter2x.", "key <SECRET> and my password is <SECRET>."),
        ("In 2019 we sold 1500 units in France, and the password is required.", None),
        ("word " * 9000 + "someone@example.org", "word " * 9000 + "<EMAIL>"),
        ("It went to 7 Example Crossing Suite 12, Port Sample, OR 97001.", "It went to <ADDRESS>."),
        ("Pay with 2223 0031 2200 3222, not 2223003122003223.", "Pay with <CARD>, not 2223003122003223."),
    ],
    ids=range(9),
)
def test_details_are_replaced_by_their_kind_without_the_network(text, expected, detector, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it reached for the network"))
    assert detector.scrub(text)[0] == (expected or text)


@given(st.integers(0, 100))
def test_minhash_estimates_the_jaccard_similarity(cut):
    texts = [LONG, LONG[:cut] + LONG[cut:][::-1]]
    a, b = ({text.casefold()[n : n + 5] for n in range(len(text) - 4)} for text in texts)
    one, other = (np.repeat(sign([text]), 3, axis=0) for text in texts)
    assert similarity(one, other) == pytest.approx(len(a & b) / len(a | b), abs=0.16)


def test_duplicates_go_whichever_way_the_votes_went(scrub, tmp_path):
    first = {"prompt": LONG, "chosen": LONG[::-1], "rejected": "No."}
    rows = [
        first,
        swapped(first),
        swapped(first) | {"prompt": LONG.upper() + "!"},
        first | {"rejected": "Buy a new one."},
    ]
    rows += [{"prompt": "Who?", "chosen": "a@example.org", "rejected": "b@example.org"}, *numbered(3)]
    kept = []
    for name, data in (("as-voted", rows), ("reversed", list(map(swapped, rows)))):
        found = scrub([row | {"id": n} for n, row in enumerate(data)], id_column="id", out=tmp_path / f"{name}.jsonl")
        assert (
            found["removed"] == {"exact_duplicates": 1, "near_duplicates": 1, "equal_responses": 1}
            and found["pairs"] == 5
        )
        kept.append(read_jsonl(tmp_path / f"{name}.jsonl"))
    assert [row | {"winner": "ab"[row["winner"] == "a"]} for row in kept[0]] == kept[1]
    assert all(row[f"response_{row['winner']}"] == rows[int(row["id"])]["chosen"] for row in kept[0])
    by_person = [row | {"who": who} for row in rows[:2] for who in ("Nan", "Null")]
    assert scrub(by_person, annotator_column="who", out=tmp_path / "people.jsonl")["pairs"] == 2
    assert privray.inspect(tmp_path / "people.jsonl", annotator_column="who")["annotators"] == 2


@pytest.mark.parametrize("name", ["clean.jsonl", "clean.parquet"])
def test_the_output_is_private_data_on_the_same_account(name, scrub, tmp_path):
    rows = [
        {"prompt": chat("Hi", "Mail someone@example.org", "Ok"), "response_a": "y", "response_b": "x", "winner": "tie"}
    ]
    rows += [{"prompt": "Hi", "response_a": "Call 212-555-0142", "response_b": "A", "winner": "a"}]
    found = scrub(rows, out=(out := tmp_path / name))
    assert found["replaced"] == {"EMAIL": 1, "PHONE": 1} and out.stat().st_mode & 0o777 == 0o600
    turns = (("user", "Hi"), ("assistant", "Mail <EMAIL>"), ("user", "Ok"))
    assert sorted(outcomes(out)) == [((("user", "Hi"),), "Call <PHONE>", "A"), (turns, "tie", {"x", "y"})]
    accounts = {
        privray.release(data, epsilon=1, fresh_coins=True, out=tmp_path / f"{n}")["account"]
        for n, data in enumerate((rows, out))
    }
    assert len(accounts) == 1 and privray.inspect(out)["unused_columns"] == []
    with pytest.raises(InputError, match="should be a new"):
        scrub(rows, out=out)


def test_scrubbing_cannot_have_a_vote_randomized_twice(scrub, tmp_path):
    rows = [{"prompt": "Hi", "chosen": "Call 212-555-0142", "rejected": "No"}]
    rows += [{"prompt": "Which way?", "chosen": "Mail someone@example.org", "rejected": "Left"}]
    for count in (1, 2):
        scrub(rows[:count], out=tmp_path / f"{count}.jsonl")
    privray.release(rows[:1], epsilon=1, out=tmp_path / "raw")
    with pytest.raises(InputError, match="began with unscrubbed data and this export is scrubbed"):
        privray.release(tmp_path / "2.jsonl", extend=tmp_path / "raw", out=tmp_path / "refused")
    privray.release(tmp_path / "1.jsonl", epsilon=1, fresh_coins=True, out=tmp_path / "clean")
    later = privray.release(tmp_path / "2.jsonl", extend=tmp_path / "clean", out=tmp_path / "later")
    assert later["parameters"]["new_pairs"] == 1
    with pytest.raises(InputError, match="began with scrubbed data and this export is not"):
        privray.release(rows, extend=tmp_path / "later", out=tmp_path / "refused")


def test_a_missing_model_is_named_and_not_downloaded(tmp_path):
    with pytest.raises(InputError, match="spacy download xx_none"):
        privray.scrub(numbered(1), spacy_model="xx_none", out=tmp_path / "out.jsonl")
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_ties_that_scrubbing_dropped_are_owned_up_to(ending, scrub, tmp_path):
    rows = [{"prompt": p, "response_a": "x", "response_b": "y", "winner": w} for p, w in (("one", "a"), ("two", "tie"))]
    privray.release(scrub(rows, out=tmp_path / f"kept.{ending}")["out"], epsilon=1, out=tmp_path / "first")
    clean = scrub(rows, ties="drop", out=tmp_path / f"clean.{ending}")["out"]
    for name, options in (("new", {"epsilon": 1}), ("extended", {"extend": tmp_path / "first"})):
        assert "Which rows were ties" in str(privray.release(clean, out=tmp_path / name, **options)["not_protected"])


def test_people_and_ids_stay_with_no_flag(scrub, tmp_path):
    rows = [
        row | {"worker": f"w{person}", "id": f"{n}-{person}"}
        for n, row in enumerate(numbered(10))
        for person in "abcde"
    ]
    assert scrub(rows, out=tmp_path / "clean.jsonl")["pairs"] == 50
    found = privray.inspect(tmp_path / "clean.jsonl")
    assert (found["annotators"], found["id_column"]) == (5, "id")
    assert {row["id"] for row in read_jsonl(tmp_path / "clean.jsonl")} == {row["id"] for row in rows}
