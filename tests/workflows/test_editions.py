"""Editions of a noisy sum, and the method that `align` chooses where each person is protected."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import privray
from privray import InputError
from privray.artifacts import publishing
from privray.ledger.store import Ledger
from privray.methods.checks import lineage_problems
from privray.privacy import risk
from privray.privacy.coins import Coins
from privray.privacy.noise import Noise
from privray.privacy.receipt import read_receipt
from privray.runtime.errors import ChoiceError
from privray.workflows.release import forget
from privray.workflows.release.options import ForgetOptions
from tests import oracles
from tests.helpers import crashing, files_holding, release_with, released, sentence, spent, write_jsonl

pytestmark = pytest.mark.coarse_epsilon


def week(number, count=60, voters=20):
    rng = random.Random(number)
    return [
        {
            "id": f"{number}-{n}",
            "worker": f"person-{n % voters}",
            "prompt": sentence(rng),
            "response_a": sentence(rng, 9),
            "response_b": sentence(rng, 6),
            "winner": rng.choice("aaab"),
        }
        for n in range(count)
    ]


@pytest.fixture
def first(tmp_path, tiny_encoder):
    def release(rows=None, **options):
        options = {"method": "central", "epsilon": 4, "editions": 3, "encoder": tiny_encoder} | options
        return privray.release(rows or week(1), protect="person", out=tmp_path / "first", **options)["out"]

    return release


@pytest.mark.exact_epsilon
@pytest.mark.parametrize("composition", ["sum", "renyi"])
def test_each_edition_takes_every_vote_with_its_own_noise_and_all_cost_one_epsilon(
    composition, first, tmp_path, monkeypatch
):
    noises, real = [], Noise.noised

    def noised(self, total, std):
        noises.append((std, (result := real(self, total, std)) - total))
        return result

    monkeypatch.setattr(Noise, "noised", noised)
    privray.budget.create("team", unit="annotator-votes", epsilon=5, delta=1e-5, composition=composition)
    out, rows = first(account="team"), week(1)
    for number in (2, 3):
        rows += week(number)
        found = privray.release(rows, extend=out, out=(out := tmp_path / str(number)))
        facts = read_receipt(out).facts
        assert (facts.pairs, facts.new_pairs, facts.edition_number) == (60 * number, 60, number)
        assert (found["epsilon"], found["totals"][0]["epsilon"]) == (4, 4) and privray.verify(out)["ok"]
    assert 3.96 < oracles.pld_epsilon([(std / 2, 1.0, 1) for std, _ in noises], 1e-5) <= 4 + 1e-6
    assert len({round(noise[0], 3) for _, noise in noises}) == 3

    before = privray.budget.show("team")
    with pytest.raises(InputError, match="all 3 of its editions are used"):
        privray.release(rows + week(4), extend=out, out=tmp_path / "4")
    assert privray.budget.show("team") == before and len(noises) == 3
    assert [charge["extends"] is None for charge in before["charges"]] == [True, False, False]


def test_the_plain_command_extends_and_the_same_rows_again_use_no_edition(first, tiny_encoder, tmp_path):
    options = {"method": "central", "epsilon": 4, "protect": "person"}
    out = first()
    same = privray.release(week(1)[::-1], out=tmp_path / "same", **options)
    later = privray.release(week(2), out=tmp_path / "later", **options)
    again = privray.release(week(2), extend=out, out=tmp_path / "again")
    assert released(same["out"]) == released(out) and released(again["out"]) == released(later["out"])
    assert later["parameters"]["edition_number"] == 2 and spent() == 4
    for changes in ({"epsilon": 2}, {"protect": "row"}, {"editions": 5}):
        with pytest.raises(ChoiceError, match="which an edition cannot change"):
            privray.release(week(3), out=tmp_path / "refused", **options | changes)


def test_a_later_edition_leaves_out_rows_that_quote_an_earlier_one(first, tmp_path):
    quoting = week(2)
    quoting[0]["prompt"] += f" You said: {week(1)[0]['response_a']}"
    assert privray.release(quoting, extend=first(), out=tmp_path / "next")["pairs"] == 59


def test_an_edition_that_a_crash_cuts_short_stays_used(first, tmp_path):
    out = first()
    with crashing(publishing, "seal", after=False):
        privray.release(week(2), extend=out, out=tmp_path / "next")
    found = privray.release(week(2), extend=out, out=tmp_path / "next")
    assert found["parameters"]["edition_number"] == 3 and Ledger().lease_step(found["charge_id"], 99) is None


def test_an_older_copy_of_the_owners_folder_wins_no_edition_back(first, home, tmp_path):
    out = first(editions=2)
    shutil.copytree(home / "owner", tmp_path / "backup")
    privray.release(week(2), extend=out, out=tmp_path / "second")
    shutil.rmtree(home / "owner")
    shutil.copytree(tmp_path / "backup", home / "owner")
    with pytest.raises(InputError, match="out of date"):
        privray.release(week(3), extend=out, out=tmp_path / "third")


def test_verify_knows_how_many_editions_were_paid_for(first):
    receipt = read_receipt(Path(first()))
    for change in ({"edition_number": 4}, {"editions": 4}):
        assert lineage_problems(receipt.model_copy(update={"parameters": receipt.parameters | change}))


def test_an_edition_after_forget_is_the_same_whatever_that_person_voted(tiny_encoder, tmp_path, monkeypatch):
    def forgotten(name, voter, side):
        monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / name / "home"))
        rows = [row | {"winner": side} if row["worker"] == voter else row for row in week(1)]
        options = {"method": "central", "epsilon": 4, "editions": 2, "encoder": tiny_encoder, "protect": "person"}
        data, first = write_jsonl(tmp_path / f"{name}.jsonl", rows), tmp_path / name / "first"
        release_with(name.encode(), data, first, **options)
        options = ForgetOptions.parse(release=first, annotator="person-3", out=tmp_path / name / "second")
        found = forget.run(options, Coins(b"k"))
        assert (found["removed"], found["pairs"], [one["out"] for one in found["held_by"]]) == (3, 57, [str(first)])
        files = read_receipt(tmp_path / name / "second").files
        return {name: digest for name, digest in files.items() if not name.endswith((".md", ".html"))}

    assert forgotten("a", "person-3", "a") == forgotten("b", "person-3", "b") != forgotten("c", "person-4", "b")


def test_forget_gives_an_edition_that_can_be_used_and_keeps_none_of_their_votes(first, home, tmp_path):
    out, gone = first(editions=3), [row for row in week(1) if row["worker"] == "person-3"]
    found = privray.forget(out, annotator="person-3", out=tmp_path / "second")
    assert privray.forget(out, annotator="person-3", out=tmp_path / "second") == found
    verified = privray.verify(found["out"])
    assert verified["ok"] and not verified["warnings"] and found["parameters"]["edition_number"] == 2
    assert f"The newest edition without them is {found['out']}" in privray.verify(out)["warnings"][0]
    assert not {row["prompt"] for row in gone} & {row["prompt"] for row in released(found["out"])}
    assert sorted(int((np.load(path) != 2).sum()) for path in home.rglob("votes.npy")) == [57, 57]
    assert not files_holding(tmp_path / "second", "person-") and not list((tmp_path / "second").rglob("votes.npy"))

    last = privray.release(week(1) + week(2), extend=found["out"], out=tmp_path / "third")
    assert last["pairs"] == 114
    # With no edition left, the erasure still counts.
    assert privray.forget(last["out"], annotator="person-5", out=tmp_path / "fourth")["pairs"] == 0
    assert "still holds" in privray.verify(last["out"])["warnings"][0]


@pytest.mark.parametrize(
    ("votes", "people", "epsilon", "editions"),
    [
        (84_370, 3815, 1, 12),
        (805, 231, 1, 4),
        (6000, 120, 1, 1),
        (6000, 80, 1, 0),
        (900, 900, 2, 0),
        (10**6, 10**5, 1, 0),
    ],
)
def test_a_sum_is_chosen_where_flips_would_leave_little(votes, people, epsilon, editions):
    assert risk.best_editions(votes, people, epsilon) == editions


@pytest.fixture
def train(tiny_model, tiny_encoder, tmp_path, without_ray, monkeypatch):
    monkeypatch.setenv("PRIVRAY_ENCODER", str(tiny_encoder))
    options = {"model": tiny_model, "max_steps": 1, "epsilon": 4}
    return lambda rows, name="run", **more: privray.align(rows, out=tmp_path / name, **options | more)


def test_align_keeps_every_vote_unasked_says_why_and_goes_on_next_week(train, capsys):
    runs = [train(week(1, 2000, 500), epsilon=2), train(week(2, 100, 50), "next", epsilon=2)]
    assert [(run["mechanism"], run["pairs"]) for run in runs] == [("central", 2000), ("central", 100)]
    assert runs[1]["parameters"]["edition_number"] == 2 and spent() == 2 and privray.verify(runs[1]["out"])["ok"]
    assert "Using --method central, because one flipped vote from each of 500 people" in capsys.readouterr().err


@pytest.mark.parametrize("reason", ["row", "method", "loss", "delta", "released", "offline"])
def test_align_keeps_to_flips_where_a_sum_is_not_open_to_it(reason, train, tmp_path, monkeypatch):
    monkeypatch.setattr(risk, "best_editions", lambda *_: 12)
    options = {"row": {"protect": "row"}, "method": {"method": "privdpo"}, "loss": {"loss": "unbiased"}}.get(reason, {})
    if reason == "delta":
        options["account"] = privray.budget.create("pure", unit="annotator-votes", epsilon=5)["name"]
    elif reason == "released":
        privray.release(week(1, 60, 30), epsilon=4, out=tmp_path / "flipped")
    elif reason == "offline":
        monkeypatch.setenv("PRIVRAY_ENCODER", "./not-here")
    assert train(week(1, 60, 30), **options)["mechanism"] == "privdpo" and spent() == 4


def test_the_teacher_reads_the_usual_encoder_and_the_receipt_names_it(train, tiny_encoder):
    runs = [train(week(1), name, protect="row", max_steps=4, encoder=own) for name, own in (("a", None), ("b", "none"))]
    assert [run["parameters"]["training"]["encoder"] for run in runs] == [str(tiny_encoder), "none"]
    assert runs[0]["validation"]["reward_margin"] != runs[1]["validation"]["reward_margin"] and spent() == 4
