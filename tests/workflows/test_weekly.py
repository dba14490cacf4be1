"""Extending and forgetting. The true cost is found by watching which votes meet the coins."""

import json
import math
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from gzip import decompress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import privray
from privray import InputError
from privray.artifacts import vote_index
from tests.helpers import chat, files_holding, numbered, people, real_data, released, spent, swapped, winners

# A second flip then changes a vote every other time, so it cannot go unseen for long.
NOISY = 1e-3


def by_id(folder):
    """The released winner and the annotator of each row, as the owner can look them up."""
    receipt = json.loads((folder / "receipt.json").read_text())
    ids = vote_index.rows_folder(receipt["charge_id"], receipt["parameters"].get("edition", receipt["charge_id"]))
    names = [row for part in sorted(ids.iterdir()) for row in pq.read_table(part).to_pylist()]
    return {n["row_id"]: (row["chosen"], n["annotator"]) for n, row in zip(names, released(folder), strict=True)}


@pytest.mark.slow
def test_a_quarter_of_real_votes_costs_one_epsilon(tmp_path):
    lines = decompress(real_data("preferences/ukp*")[0].read_bytes()).splitlines()
    rng = random.Random(0)
    votes = [json.loads(line) | {"id": n} for n, line in rng.sample(list(enumerate(lines)), 6500)]
    privray.budget.create("ukp", unit="annotator-votes", epsilon=1)
    given = {"epsilon": 1, "account": "ukp", "id_column": "id", "annotator_column": "worker", "max_per_annotator": 3}
    ever, gone, latest, added = {}, set(), None, 0
    for week in range(1, 14):
        for vote in rng.sample(votes, 600):
            vote["winner"] = rng.choice(["a", "b", "tie"])
        # A few rows miss each export, and come back in the next.
        export = rng.sample(votes[: 500 * week], 490 * week)
        result = privray.release(export, out=tmp_path / f"{week}", **({"extend": latest} if latest else given))
        added, latest = added + result["parameters"].get("new_pairs", result["pairs"]), tmp_path / f"{week}"
        now = by_id(latest)
        assert all(ever.setdefault(name, row) == row for name, row in now.items()) and added == len(ever)
        assert {str(v["id"]) for v in export if v["worker"] not in gone} & ever.keys() == now.keys()
        if week in (5, 9):
            gone.add(person := Counter(who for _, who in now.values()).most_common(1)[0][0])
            erased = privray.forget(latest, annotator=person.upper(), out=(latest := tmp_path / f"{week}-less"))
            assert by_id(latest) == {name: row for name, row in now.items() if row[1] != person}
            assert erased["removed"] == 3 and str(tmp_path / f"{week}") in [one["out"] for one in erased["held_by"]]
            assert not files_holding(latest, person)
    assert max(Counter(who for _, who in ever.values()).values()) == 3 and len(ever) > 2000
    verified = privray.verify(latest)
    assert spent() == 1 and verified["ok"] and verified["signature_checked"] and verified["totals"][0]["epsilon"] == 1
    assert sum(e["event"] == "committed" and "erasure" in e["detail"] for e in privray.budget.history()["events"]) == 2


def test_new_rows_are_flipped_at_the_rate_and_old_ones_keep_their_vote_in_any_spacing(tmp_path):
    rows = numbered(4000)
    privray.release(rows[:1000], epsilon=1, out=tmp_path / "a")
    respaced = [
        {"prompt": f"{r['prompt']}\r\n", "chosen": r["rejected"], "rejected": f" {r['chosen']}"} for r in rows[:1000]
    ]
    privray.release(respaced + rows[1000:], extend=tmp_path / "a", out=tmp_path / "b")
    before, after = winners(tmp_path / "a"), winners(tmp_path / "b")
    assert before.items() <= after.items() and spent() == 1
    flipped = sum(chosen.startswith("bad") for prompt, chosen in after.items() if prompt not in before)
    assert flipped / 3000 == pytest.approx(1 / (1 + math.e), abs=0.04)
    assert privray.release(tmp_path / "b", epsilon=0.5, out=tmp_path / "c")["totals"][0]["epsilon"] == 1
    assert privray.verify(tmp_path / "c")["ok"]
    limits = [" ".join(privray.verify(tmp_path / name)["not_protected"]) for name in "abc"]
    assert ["randomized again" in said for said in limits] == [False, True, True]


@pytest.mark.parametrize(
    ("first", "export", "options", "cause"),
    [
        (
            {"id_column": "id"},
            lambda rows: [rows[0] | {"chosen": "edited"}, *rows[1:]],
            {},
            "another text or annotator",
        ),
        ({"protect": "row"}, list, {"annotator_column": "who"}, "without annotator_column"),
        ({}, list, {"epsilon": 2}, "cannot change"),
        ({}, list, {"already_randomized": True}, "cannot change"),
    ],
)
def test_rows_that_cannot_be_matched_for_sure_are_refused(first, export, options, cause, tmp_path):
    privray.release(people(6), epsilon=1, out=tmp_path / "a", **first)
    with pytest.raises(InputError, match=cause):
        privray.release(export(people(6)), extend=tmp_path / "a", out=tmp_path / "b", **options)
    assert len(privray.budget.list()["accounts"][0]["charges"]) == 1 and not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("first", "export", "options"),
    [
        ({}, lambda rows: [*rows, rows[0] | {"prompt": "edited"}], {}),
        ({}, lambda rows: [row | {"id": 29 - row["id"]} for row in rows], {}),
        ({}, lambda rows: [row | {"id": 99 + row["id"]} for row in rows], {}),
        ({"id_column": "none"}, lambda rows: [*rows, swapped(rows[0])], {}),
        ({"id_column": "none"}, list, {"id_column": "id"}),
    ],
    ids=["an edited copy", "shuffled ids", "new ids", "a repeat", "ids at last"],
)
def test_rows_that_can_be_matched_get_no_new_coins(first, export, options, tmp_path):
    privray.release(people(30), epsilon=NOISY, protect="row", out=tmp_path / "a", **first)
    found = privray.release(export(people(30)), extend=tmp_path / "a", out=tmp_path / "b", **options)
    assert found["parameters"]["new_pairs"] == 0 and len(released(tmp_path / "b")) == 30
    assert set(winners(tmp_path / "b").values()) == set(winners(tmp_path / "a").values())


def test_only_the_root_of_a_chain_is_extended(tmp_path):
    privray.release(numbered(5), epsilon=1, out=tmp_path / "a")
    privray.release(tmp_path / "a", epsilon=0.5, out=tmp_path / "derived")
    with pytest.raises(InputError, match="is derived"):
        privray.release(numbered(9), extend=tmp_path / "derived", out=tmp_path / "b")


def test_quotes_are_followed_across_weeks(tmp_path, monkeypatch):
    def row(*turns):
        return {"prompt": chat(*turns), "chosen": f"yes {turns[-1]}", "rejected": f"no {turns[-1]}"}

    first, later = [row("x"), row("y", "yes y", "more y")], [row("x", "yes x", "more x"), row("y"), row("z")]
    # The first release shows the vote on "y", even if that row is never released.
    for drop, expected in ((True, (1, 1)), (False, (3, 2))):
        monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / f"home-{drop}"))
        privray.release(first, epsilon=1, drop_quoting_rows=drop, out=tmp_path / f"a{drop}")
        found = privray.release(later, extend=tmp_path / f"a{drop}", out=tmp_path / f"b{drop}")["parameters"]
        assert (found["pairs"], found["quoted_rows"]) == expected


def test_an_index_can_move_and_a_copy_that_is_behind_or_loses_a_race_is_refused(tmp_path, home, monkeypatch):
    monkeypatch.setenv("PRIVRAY_LEDGER", str(tmp_path / "ledger.sqlite"))
    charge = privray.release(numbered(10), epsilon=NOISY, out=tmp_path / "a")["charge_id"]
    privray.release(numbered(20), extend=tmp_path / "a", out=tmp_path / "b")
    shutil.copytree(home / "owner/charges" / charge, tmp_path / "other/owner/charges" / charge)
    add = vote_index.VoteIndex.add

    def overtaken(index, *arguments):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(vote_index.VoteIndex, "add", add)
            elsewhere.setenv("PRIVRAY_HOME", str(tmp_path / "other"))
            privray.release(numbered(60), extend=tmp_path / "b", out=tmp_path / "winner")
        return add(index, *arguments)

    with monkeypatch.context() as racing, pytest.raises(InputError, match="out of date"):
        racing.setattr(vote_index.VoteIndex, "add", overtaken)
        privray.release(numbered(60), extend=tmp_path / "b", out=tmp_path / "loser")
    with pytest.raises(InputError, match="out of date"):
        privray.release(numbered(60), extend=tmp_path / "a", out=tmp_path / "loser")
    shutil.copytree(tmp_path / "other/owner/charges" / charge, home / "owner/charges" / charge, dirs_exist_ok=True)

    def extend(name):
        with suppress(InputError):
            privray.release(numbered(120), extend=tmp_path / "a", out=tmp_path / name)
            return winners(tmp_path / name)

    with ThreadPoolExecutor(4) as pool:
        made = [*filter(None, pool.map(extend, "wxyz")), extend("last")]
    assert (
        len(made) > 1 and all(one == made[0] for one in made) and winners(tmp_path / "winner").items() < made[0].items()
    )


def test_forgetting_lists_the_models_that_hold_the_person(tiny_model, tmp_path, without_ray):
    privray.budget.create("team", unit="vote", epsilon=9)
    rows, small = people(12), {"model": tiny_model, "max_steps": 1}
    privray.align(rows[:6], epsilon=1, annotator_column="who", account="team", out=tmp_path / "early", **small)
    privray.release(rows, extend=tmp_path / "early", out=tmp_path / "late")
    privray.align(tmp_path / "late", epsilon=0.5, out=tmp_path / "model", **small)
    privray.align(tmp_path / "early", **small | {"model": tmp_path / "model"}, out=tmp_path / "child")
    privray.release(numbered(12), epsilon=1, account="team", fresh_coins=True, out=tmp_path / "unlisted")
    with pytest.raises(InputError, match="no row in anything"):
        privray.forget(tmp_path / "late", annotator="p99", out=tmp_path / "less")
    found = privray.forget(tmp_path / "late", annotator="p9", out=tmp_path / "less")
    held, unknown = ({Path(one["out"]).name for one in found[name]} for name in ("held_by", "may_be_held_by"))
    assert (held, unknown) == ({"late", "model", "child"}, {"unlisted"})
    assert privray.verify(tmp_path / "child")["totals"][0]["epsilon"] == 1
