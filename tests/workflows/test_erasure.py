"""A forgotten person stays out, and nothing is made from, or serves, what still holds them."""

import asyncio
import shutil

import pytest

import privray
from privray import InputError
from privray.ledger.store import Ledger
from privray.serving.models.gateway import Gateway
from privray.serving.web import ApiError
from privray.training import loop
from tests.helpers import crashing, numbered, people, wait_until, winners, write_prompts
from tests.server import free_port
from tests.serving.in_process import Listed

pytestmark = pytest.mark.coarse_epsilon

ROWS = people(12, 2)
THEIRS = {"question 6", "question 7"}


@pytest.fixture
def erased(tmp_path):
    privray.budget.create("team", unit="vote", epsilon=9, delta=0.1)
    privray.release(ROWS, epsilon=1, protect="row", account="team", out=tmp_path / "a")
    return lambda: privray.forget(tmp_path / "a", annotator="p3", out=tmp_path / "less")


@pytest.mark.parametrize(
    "options",
    [
        {"account": "team", "max_per_annotator": 2, "fresh_coins": True},
        {"account": "team", "protect": "row", "fresh_coins": True},
        {"annotator_column": "none", "fresh_coins": True},
        {"protect": "row"},
    ],
    ids=str,
)
def test_a_later_release_leaves_them_out(options, erased, tmp_path):
    erased()
    privray.release(people(14, 2), epsilon=1, out=tmp_path / "b", **options)
    assert set(winners(tmp_path / "b")) == {f"question {n}" for n in range(14)} - THEIRS


def test_without_their_column_they_are_known_by_what_they_voted_on(erased, tmp_path):
    erased()
    privray.release(numbered(12), epsilon=1, fresh_coins=True, out=tmp_path / "b")
    assert set(winners(tmp_path / "a")) - set(winners(tmp_path / "b")) == THEIRS & set(winners(tmp_path / "a"))


def test_another_release_of_the_account_does_not_gain_them_by_extension(erased, tmp_path):
    later = [row | {"who": f"p{row['id'] % 6}"} for row in people(32)[20:]]
    privray.release(later[:1], epsilon=1, protect="row", account="team", out=tmp_path / "b")
    erased()
    privray.release(later, extend=tmp_path / "b", out=tmp_path / "c")
    assert set(winners(tmp_path / "c")) == {row["prompt"] for row in later if row["who"] != "p3"}


def test_training_on_true_votes_leaves_them_out_and_resumes(erased, tiny_model, tmp_path, without_ray):
    erased()
    options = {"model": tiny_model, "method": "duchi", "epsilon": 1, "max_steps": 2, "out": tmp_path / "run"}
    options["protect"] = "row"
    with crashing(loop.StageRun, "_step"):
        privray.align(ROWS, **options)
    assert (
        privray.align(ROWS, resume=True, **options)["pairs"] == 10 and not privray.verify(tmp_path / "run")["warnings"]
    )


def test_a_machine_that_does_not_know_who_was_forgotten_spends_nothing(erased, tmp_path, home):
    erased()
    shutil.rmtree(home / "owner")
    with pytest.raises(InputError, match="has forgotten people"):
        privray.release(ROWS, epsilon=1, account="team", out=tmp_path / "b")


def test_what_still_holds_them_is_listed_and_says_so(erased, tiny_model, tmp_path, without_ray):
    small = {"model": tiny_model, "max_steps": 1}
    privray.budget.create("other", unit="vote", epsilon=9)
    privray.align(tmp_path / "a", out=tmp_path / "run", **small)
    privray.align(
        numbered(99)[90:], epsilon=1, account="other", out=tmp_path / "child", **small | {"model": tmp_path / "run"}
    )
    copied = shutil.copytree(tmp_path / "a/pairs", tmp_path / "copied")
    privray.release(copied, epsilon=1, fresh_coins=True, out=tmp_path / "from-the-pairs")
    privray.release(ROWS, epsilon=1, protect="row", fresh_coins=True, out=tmp_path / "from-the-data")
    privray.release(numbered(60)[50:], epsilon=1, account="other", out=tmp_path / "unrelated")
    found = erased()
    held, unsure = ({one["out"].rpartition("/")[2] for one in found[name]} for name in ("held_by", "may_be_held_by"))
    assert (held, unsure) == ({"a", "run", "child", "from-the-data"}, {"from-the-pairs"})
    for name in (*held, *unsure, "run/model", "less", "unrelated"):
        verified = privray.verify(tmp_path / name)
        assert verified["ok"] and ("forgotten" in str(verified["warnings"])) == (name not in ("less", "unrelated")), (
            name
        )


def test_nothing_is_made_from_what_holds_them_and_the_refusal_names_the_newest_clean_edition(
    erased, tiny_model, tmp_path, without_ray, without_pools, server
):
    old, run, reward, out = (tmp_path / name for name in ("a", "run", "reward", "refused"))
    privray.align(old, model=tiny_model, max_steps=1, lora=True, out=run)
    privray.fit_reward(old, model=tiny_model, max_steps=1, out=reward)
    with crashing(loop.StageRun, "_step"):
        privray.align(old, model=tiny_model, max_steps=2, out=tmp_path / "stopped")
    erased()
    privray.forget(tmp_path / "less", annotator="p4", out=tmp_path / "fewer")
    privray.release(people(14, 2), extend=old, out=(newest := tmp_path / "newest"))

    prompts = write_prompts(tmp_path / "prompts.txt", 4)
    for attempt in (
        lambda: privray.release(old, epsilon=0.5, out=out),
        lambda: privray.align(old, model=tiny_model, out=out),
        lambda: privray.align(tmp_path / "less", model=tiny_model, out=out),
        lambda: privray.align(newest, model=run, out=out),
        lambda: privray.align(old, model=tiny_model, resume=True, out=tmp_path / "stopped"),
        lambda: privray.fit_reward(old, model=tiny_model, out=out),
        lambda: privray.sweep(old, model=tiny_model, epsilons=0.5, out=out),
        lambda: privray.synth(reward, prompts=prompts, generator=server.url, out=out),
        lambda: privray.rewards(reward),
        lambda: privray.export(run, out=out),
        lambda: privray.serve(run, port=free_port()),
    ):
        with pytest.raises(InputError, match=f"still holds someone .* without them is {newest}"):
            attempt()
        assert not out.exists()

    for folder in (old, run, newest):
        signed = privray.sign_off(folder, out=tmp_path / f"{folder.name}.html")
        assert signed["ok"] == (folder == newest) == (str(newest) not in str(signed["problems"]))
    assert privray.align(newest, model=tiny_model, max_steps=1, out=out)["pairs"] == 10


def test_a_model_that_is_being_served_is_withdrawn(erased, tiny_model, tmp_path, without_ray):
    privray.align(tmp_path / "a", model=tiny_model, max_steps=1, out=tmp_path / "run")
    gateway = Gateway(asyncio.run(Listed([tmp_path / "run"]).served()), {}, Ledger())
    assert asyncio.run(gateway.usable("run")).name == "run"
    erased()
    with pytest.raises(ApiError, match=f"without them is {tmp_path / 'less'}"):
        wait_until(lambda: not asyncio.run(gateway.usable("run")), 10)


def test_a_second_erasure_from_another_release_brings_nobody_back(erased, tmp_path):
    privray.release(ROWS, epsilon=1, protect="row", fresh_coins=True, out=tmp_path / "b")
    erased()
    privray.forget(tmp_path / "b", annotator="p5", out=tmp_path / "last")
    assert set(winners(tmp_path / "last")) == {f"question {n}" for n in range(10)} - THEIRS
    assert privray.sign_off(tmp_path / "last", out=tmp_path / "last.html")["ok"]
    assert not privray.sign_off(tmp_path / "less", out=tmp_path / "less.html")["ok"]


@pytest.mark.parametrize("method", ["central", "dp-sgd"])
def test_where_no_edition_can_be_made_the_erasure_is_recorded_for_later_runs(
    method, tiny_encoder, tiny_model, without_ray, tmp_path, capsys
):
    def pay(out, **more):
        options = {"method": method, "epsilon": 8, "out": tmp_path / out, **more}
        if method == "central":
            return privray.release(people(60, 2), encoder=tiny_encoder, **options)
        return privray.align(people(60, 2), model=tiny_model, max_steps=1, **options)

    pay("a")
    found = privray.forget(tmp_path / "a", annotator="p3", out=tmp_path / "record")
    assert [one["out"] for one in found["held_by"]] == [str(tmp_path / "a")]
    assert privray.verify(tmp_path / "record")["ok"]
    assert "No edition without them" in privray.sign_off(tmp_path / "a", out=tmp_path / "a.html")["problems"][0]
    pay("b", fresh_coins=True)
    assert "Left out 2 because the annotator was forgotten" in capsys.readouterr().err
    assert privray.sign_off(tmp_path / "b", out=tmp_path / "b.html")["ok"]
