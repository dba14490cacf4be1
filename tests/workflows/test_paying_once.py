"""With no flag but ε, a vote meets the coins once, and no account gets past the cap on its rows."""

import shutil
import subprocess

import pytest

import privray
from privray import BudgetError, InputError
from privray.privacy.facts import Facts
from privray.privacy.receipt import Receipt
from tests.helpers import command, crashing, numbered, released, sentences, spent, swapped, winners, write_jsonl

pytestmark = pytest.mark.coarse_epsilon

# A second flip then changes a vote every other time, so it cannot go unseen for long.
NOISY = 1e-3


def release(rows, out, epsilon=NOISY, **options):
    return privray.release(rows, epsilon=epsilon, out=out, **options)


def votes(folder):
    return {row["prompt"].split()[-1]: "good" in row["chosen"].lower() for row in released(folder)}


def test_the_same_command_again_is_free_even_once_the_first_folder_is_gone(tmp_path):
    first, before = release(numbered(60), tmp_path / "a"), released(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    for out in "abc":
        assert release(list(map(swapped, numbered(60))), tmp_path / out)["charge_id"] == first["charge_id"]
        assert released(tmp_path / out) == before and privray.verify(tmp_path / out)["ok"]
    [account] = privray.budget.list()["accounts"]
    assert (account["spent_epsilon"], len(account["charges"])) == (NOISY, 1)


def test_learning_rates_are_tried_on_one_set_of_votes(tiny_model, without_ray, tmp_path):
    privray.budget.create("team", unit="vote", epsilon=1)
    for rate in (1e-4, 1e-3):
        options = {"model": tiny_model, "max_steps": 1, "learning_rate": rate, "account": "team"}
        privray.align(numbered(60), epsilon=1, out=tmp_path / str(rate), **options)
    assert released(tmp_path / "0.0001") == released(tmp_path / "0.001") and spent() == 1
    found = privray.sweep(numbered(60), model=tiny_model, epsilons="1,0.5", dry_run=True, out=tmp_path / "sweep")
    assert found["still_to_pay"] == []


def test_runs_that_start_together_pay_once(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", numbered(3000))
    runs = [subprocess.Popen(command("release", data, "--epsilon", 1, "--out", tmp_path / out)) for out in "abc"]
    assert [run.wait() for run in runs] == [0] * 3 and spent() == 1
    assert released(tmp_path / "a") == released(tmp_path / "b") == released(tmp_path / "c")


def test_a_smaller_epsilon_is_derived_from_the_released_votes(tmp_path):
    release(numbered(400), tmp_path / "a", epsilon=50)
    found = release(list(map(swapped, numbered(400))), tmp_path / "b", epsilon=3)
    assert (found["epsilon"], found["charged"]["epsilon"], spent()) == (3, 50, 50)
    assert 360 < sum(votes(tmp_path / "b").values()) < 400 and privray.verify(tmp_path / "b")["ok"]


@pytest.mark.parametrize("size", [1, 61, 3000])
def test_a_file_that_shares_any_row_is_an_extension(size, tmp_path):
    first = release(numbered(60), tmp_path / "a")
    second = release(numbered(size)[::-1], tmp_path / "b")
    assert (second["account"], second["pairs"], spent()) == (first["account"], size, NOISY)
    assert all(votes(tmp_path / "a").get(row, vote) == vote for row, vote in votes(tmp_path / "b").items())


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("'", "’").replace('"', "“", 1).replace('"', "”"),
        str.upper,
        lambda text: text.replace(" ", "\u00a0 ").replace("'", ""),
        lambda text: text.replace("é", "e\u0301").replace("good", "ｇｏｏｄ"),
    ],
)
def test_respelt_rows_keep_their_votes(respell, is_named, tmp_path):
    rows = [{name: f'It\'s "é" {text}' for name, text in row.items()} for row in numbered(60)]
    release(rows, tmp_path / "a")
    again = [{name: respell(text) for name, text in row.items()} for row in rows]
    found = release(again, tmp_path / "b", extend=tmp_path / "a" if is_named else None)
    assert found["parameters"]["new_pairs"] == 0
    assert {row["prompt"].split()[-1]: "bad" not in row["chosen"].lower() for row in released(tmp_path / "b")} == votes(
        tmp_path / "a"
    )


def test_rows_whose_prompts_were_edited_keep_their_votes_by_id_and_else_stop_the_run(tmp_path, monkeypatch):
    rows = sentences(40)
    edited = [row | {"prompt": f"Be brief. {row['prompt']}"} for row in rows]
    release(rows, tmp_path / "a")
    with pytest.raises(InputError, match="new prompts"):
        release(edited, tmp_path / "b")

    monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / "with-ids"))
    for out, own in (("c", rows), ("d", edited)):
        release([row | {"id": n} for n, row in enumerate(own)], tmp_path / out)
    assert set(winners(tmp_path / "c").values()) == set(winners(tmp_path / "d").values())


def test_exports_that_each_hold_the_last_are_one_set_of_votes(tmp_path):
    rows = [row | {"ID": f"r{n}", "exported": "today"} for n, row in enumerate(numbered(50))]
    (tmp_path / "weeks").mkdir()
    for week in (30, 40, 50):
        write_jsonl(tmp_path / f"weeks/{week}.jsonl", rows[:week])
    assert release(tmp_path / "weeks", tmp_path / "a")["pairs"] == 50


@pytest.mark.parametrize(
    ("mark", "kept"), [({}, 40), ({"id": 1}, 43), ({"created_at": 1}, 43), ({"worker": 1}, 43)], ids=str
)
def test_a_repeat_is_kept_once_unless_something_tells_it_apart(mark, kept, tmp_path):
    rows = numbered(40) + [swapped(row) | {"prompt": row["prompt"].upper()} for row in numbered(3)]
    rows = [row | dict.fromkeys(mark, n + 1) for n, row in enumerate(rows)]
    assert release(rows, tmp_path / "a")["pairs"] == kept
    assert release(rows[::-1], tmp_path / "b")["parameters"]["new_pairs"] == 0
    assert released(tmp_path / "b") == released(tmp_path / "a") or not mark


def test_many_repeats_stop_the_run(tmp_path):
    with pytest.raises(InputError, match=r"40 of 80 rows repeat(.|\n)*repeats='once'(.|\n)*repeats='separate'"):
        release(numbered(40) * 2, tmp_path / "a")
    assert release(numbered(40) * 2, tmp_path / "a", repeats="separate")["pairs"] == 80
    assert release(numbered(40) * 2, tmp_path / "b")["pairs"] == 80 and spent() == NOISY


def test_an_id_that_is_a_pairs_and_not_a_votes_stops_the_run(tmp_path):
    rows = [row | {"id": n} for n, row in enumerate(numbered(40))]
    with pytest.raises(InputError, match="id_column='none', repeats='separate'"):
        release(rows + list(map(swapped, rows)), tmp_path / "a")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"vote_values": "a=0,b=1"}, {"vote_values": "a=1,b=0"}),
        ({"vote_values": "a=0,b=1"}, {"vote_values": "a=0,b=1", "columns": "a=response_b,b=response_a"}),
        ({"vote_values": "a=0,b=1"}, {"vote_values": "a=0,b=1", "columns": "prompt=context+prompt,a=response_a"}),
        ({"vote_values": "a=0,b=1", "ties": "drop"}, {"vote_values": "a=0,b=1"}),
        ({"vote_values": "a=0,b=1", "protect": "row"}, {"vote_values": "a=0,b=1"}),
        ({"vote_values": "a=0,b=1"}, {"vote_values": "a=0,b=1", "epsilon": 2}),
    ],
)
def test_other_options_stop_the_run_until_fresh_coins_are_asked_for(before, now, tmp_path):
    rows = [
        {"prompt": row["prompt"], "response_a": row["chosen"], "response_b": row["rejected"], "winner": 0}
        | {"context": "Be kind.", "worker": n}
        for n, row in enumerate(sentences(30))
    ]
    release(rows, tmp_path / "a", epsilon=1, **before)
    with pytest.raises(InputError, match=r"released before(.|\n)*Free(.|\n)*fresh_coins=True"):
        release(rows, tmp_path / "b", **{"epsilon": 1} | now)
    assert spent() == 1

    found = release(rows, tmp_path / "b", **{"epsilon": 1} | now, fresh_coins=True)
    total = 1 + found["epsilon"]
    assert spent() == total and any(f"comes to ε = {total:g}" in limit for limit in found["not_protected"])
    for out in "ab":
        assert privray.sign_off(tmp_path / out, out=tmp_path / f"{out}.html")["total"]["epsilon"] == total
        headline = (tmp_path / f"{out}.html").read_text().partition('<div class="risk">')[2].partition("</div>")[0]
        assert f"<b>ε = {total:g} " in headline and "at most 73" not in headline


def test_a_release_that_was_killed_is_not_paid_for_again_by_accident(tmp_path):
    with crashing(Receipt, "seal", after=False):
        release(numbered(20), tmp_path / "a")
    with pytest.raises(InputError, match=f"never finished(.|\n)*out='{tmp_path / 'a'}'"):
        release(numbered(20), tmp_path / "b")
    release(numbered(20), tmp_path / "a")
    assert release(numbered(20), tmp_path / "b") and released(tmp_path / "b") == released(tmp_path / "a")
    assert spent() == NOISY


def test_the_page_says_that_an_account_limits_runs_only_if_it_has_a_cap(tmp_path):
    privray.budget.create("team", unit="vote", epsilon=1)
    for out, rows, account in (("a", numbered(9), None), ("b", sentences(9), "team")):
        release(rows, tmp_path / out, account=account)
        privray.sign_off(tmp_path / out, out=tmp_path / f"{out}.html")
        assert ("limits repeated runs" in (tmp_path / f"{out}.html").read_text()) == bool(account)


@pytest.fixture(params=["privdpo", "central", "dp-sgd"])
def capped(request, tiny_encoder, tiny_model, without_ray, tmp_path):
    """Rows whose cap is spent."""
    rows, method = numbered(200 if request.param == "central" else 5000), request.param
    privray.budget.create("capped", unit="record" if method == "dp-sgd" else "vote", epsilon=1, delta=1e-5)
    options = {"method": method, "epsilon": 1, "account": "capped", "out": tmp_path / "first"}
    if method == "dp-sgd":
        privray.align(rows, model=tiny_model, max_steps=1, batch_size=100, **options)
    else:
        privray.release(rows, **options, **{"encoder": tiny_encoder} if method == "central" else {})
    return rows


def test_no_other_account_gets_past_a_cap(capped, tmp_path):
    privray.budget.create("other", unit="vote", epsilon=100)
    release(others := sentences(60), tmp_path / "others", epsilon=5)
    with pytest.raises(InputError, match="on account capped"):
        privray.release(others + capped[7:8], extend=tmp_path / "others", out=tmp_path / "a")

    for rows in (capped, capped[100:103], sentences(500, seed=1) + capped[150:151]):
        for account in (None, "other"):
            with pytest.raises(BudgetError, match="'capped'"):
                release(rows, tmp_path / "a", epsilon=1, account=account, fresh_coins=True)
    assert privray.budget.show("other")["spent_epsilon"] == 0 and not (tmp_path / "a").exists()


def test_a_central_release_is_used_again_and_another_one_is_asked_about(tiny_encoder, tmp_path):
    options = {"method": "central", "encoder": tiny_encoder}
    first, second = (release(numbered(100), tmp_path / out, epsilon=1, **options) for out in "ab")
    assert first["charge_id"] == second["charge_id"] and released(tmp_path / "a") == released(tmp_path / "b")
    for rows, epsilon in ((numbered(101), 1), (numbered(100), 0.5)):
        with pytest.raises(InputError, match="fresh_coins=True"):
            release(rows, tmp_path / "c", epsilon=epsilon, **options)
    assert spent() == 1


def test_a_killed_central_release_is_finished_for_free_though_its_features_would_now_differ(
    tiny_encoder, tmp_path, monkeypatch
):
    from privray.reward.basis import Basis

    options = {"method": "central", "encoder": tiny_encoder, "epsilon": 1}
    with crashing(Receipt, "seal", after=False):
        release(numbered(100), tmp_path / "a", **options)
    # Another number of threads adds the same numbers up in another order.
    exact = Basis.features
    monkeypatch.setattr(Basis, "features", lambda *given: exact(*given) * (1 - 1e-12))
    assert release(numbered(100), tmp_path / "a", **options) and spent() == 1


@pytest.mark.parametrize("method", ["central", "dp-sgd"])
def test_a_delta_that_could_publish_someone_is_refused(method, tiny_encoder, tiny_model, tmp_path):
    encoder = {"encoder": tiny_encoder} if method == "central" else {}
    with pytest.raises(InputError, match=r"delta=0\.01 is at least 1/100"):
        privray.align(
            numbered(100), model=tiny_model, method=method, epsilon=1, delta=0.01, out=tmp_path / "a", **encoder
        )
    assert spent() == 0


def test_a_dp_sgd_run_in_bf16_that_packed_its_pairs_fails_verify(tiny_model, without_ray, tmp_path, monkeypatch):
    options = {"model": tiny_model, "method": "dp-sgd", "epsilon": 1, "max_steps": 1, "precision": "bf16"}
    privray.align(numbered(30), out=tmp_path / "new", **options)
    # Earlier releases charged such a run without these notes.
    monkeypatch.setattr("privray.methods.dp_sgd.DpSgd.notes", lambda _, plan, pairs: (Facts(), plan.not_protected()))
    privray.align(numbered(30), out=tmp_path / "old", **options)
    [problem] = privray.verify(tmp_path / "old")["problems"]
    assert "The true ε may be larger" in problem and privray.verify(tmp_path / "new")["ok"]
