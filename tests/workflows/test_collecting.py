import math
import runpy
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import privray
from privray import InputError, randomize_vote
from tests.helpers import ROOT, read_jsonl, released

BALLOT = {"epsilon": 1, "key": bytes(32), "prompt": "q", "response_a": "x", "response_b": "y"}


@pytest.mark.parametrize(("vote", "share_of_a"), [("a", math.e / (1 + math.e)), ("B", 1 / (1 + math.e)), ("tie", 0.5)])
@pytest.mark.parametrize("varied", ["voter", "prompt", "key"])
def test_votes_are_flipped_at_the_rate(vote, share_of_a, varied):
    values = (n.to_bytes(32) if varied == "key" else str(n) for n in range(10_000))
    answers = [randomize_vote(vote, **BALLOT | {"voter": "v", varied: value}) for value in values]
    assert answers.count("a") / 10_000 == pytest.approx(share_of_a, abs=0.017)


@given(st.sampled_from(["a", "b", "tie"]), st.integers())
def test_a_vote_cast_again_gets_the_same_answer_on_either_side(vote, voter):
    other = {"a": "b", "b": "a", "tie": "tie"}
    again = randomize_vote(other[vote], voter=f" V{voter}", **BALLOT | {"response_a": "y ", "response_b": "x"})
    assert randomize_vote(vote, voter=f"v{voter}", **BALLOT) == other[again]


@pytest.mark.parametrize("change", [{"vote": 1}, {"key": b"short"}, {"epsilon": math.nan}, {"voter": " "}])
def test_a_ballot_that_would_be_unsafe_is_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        randomize_vote(**BALLOT | {"vote": "a", "voter": "v"} | change)


def test_it_imports_nothing_but_the_standard_library():
    code = "import sys; a = set(sys.modules); from privray import randomize_vote; print(*set(sys.modules) - a)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"privray"}


def test_the_endpoints_votes_are_released_as_they_are_on_the_collectors_word(tmp_path, monkeypatch):
    monkeypatch.setenv("VOTE_KEY", "ab" * 32)
    monkeypatch.setenv("VOTE_DATABASE", str(tmp_path / "votes.sqlite"))
    example, file = runpy.run_path(str(ROOT / "examples/voting_endpoint.py")), tmp_path / "votes.jsonl"
    client, given = TestClient(example["app"]), {"already_randomized": True, "epsilon": 1, "protect": "row"}
    for week, count in enumerate((30, 60)):
        for n in range(count):
            ballot = {
                "prompt": f"q{n}",
                "response_a": "good",
                "response_b": "bad",
                "vote": "b" if n < 30 * week else "a",
            }
            client.post("/votes", json=ballot, headers={"X-User": "u"}).raise_for_status()
        example["export"](file)
        result = privray.release(file, out=tmp_path / f"{week}", **({"extend": tmp_path / "0"} if week else given))
    stored = {row["prompt"]: row[f"response_{row['winner']}"] for row in read_jsonl(file)}
    assert stored == {row["prompt"]: row["chosen"] for row in released(tmp_path / "1")}
    assert 8 <= list(stored.values()).count("bad") <= 24
    derived = privray.release(tmp_path / "1", epsilon=0.5, out=tmp_path / "less")
    assert all("collector's word" in "".join(one["not_protected"]) for one in (result, derived))
    assert privray.verify(tmp_path / "less")["ok"]
    with pytest.raises(InputError, match="has ties"):
        privray.release([read_jsonl(file)[0] | {"winner": "tie"}], out=tmp_path / "tied", **given)
