"""What each format version wrote must open in every release. Never regenerate a folder in `stored/`; add one."""

import hashlib
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

import privray
from privray.artifacts.publishing import private_questions
from privray.data.prompts import store_prompts
from privray.federated.rounds import Rounds
from privray.federated.routes import application
from privray.federated.silo import Silo
from privray.ledger.store import Ledger
from privray.workflows.align import resuming
from privray.workflows.public_prompts import require_public
from tests.helpers import ROOT, numbered, read_jsonl, released, sentences


def is_unfinished(out):
    return (out / "shards").exists() or ((out / "metrics.jsonl").exists() and not (out / "model").exists())


def relocate(folder, written_at, now_at):
    """A fixture names the folder that it was written in."""
    # A finished output's receipt covers its config.
    configs = [path for path in folder.glob("*/config.yaml") if is_unfinished(path.parent)]
    for path in (*configs, *folder.glob("home/owner/charges/*/source.json")):
        path.write_text(path.read_text().replace(written_at, str(now_at)))
    with closing(sqlite3.connect(folder / "home/ledger.sqlite")) as db, db:
        db.execute("UPDATE privray_charges SET output = replace(output, ?, ?)", (written_at, str(now_at)))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored/1", tmp_path / "stored")
    monkeypatch.setenv("PRIVRAY_HOME", str(folder / "home"))
    relocate(folder, "/tmp/stored-1", folder)
    return folder


def test_the_ledger_release_spec_and_owners_record_open(stored):
    assert privray.budget.show("team")["spent_epsilon"] == 2
    verified = privray.verify(stored / "release")
    assert (verified["ok"], verified["charge_checked"], verified["epsilon"]) == (True, True, 2)
    assert privray.release(stored / "release", epsilon=1, out=stored / "less")["pairs"] == 8
    assert privray.submit(stored / "release/config.yaml", set=["epsilon=1", f"out={stored}/again"])["pairs"] == 8
    with pytest.raises(privray.BudgetError):
        privray.release(stored / "votes.jsonl", epsilon=1.1, account="team", fresh_coins=True, out=stored / "over")


def test_the_ledger_still_knows_its_data(stored):
    privray.release(stored / "votes.jsonl", epsilon=2, out=stored / "again")
    assert released(stored / "again") == released(stored / "release")
    assert privray.budget.show("team")["spent_epsilon"] == 2


def test_a_ledger_with_no_table_of_steps_pays_for_dp_sgd(stored, without_ray):
    options = {"model": stored / "base", "method": "dp-sgd", "epsilon": 1, "max_steps": 1, "out": stored / "run"}
    with pytest.raises(privray.BudgetError, match="'team' has spent"):
        privray.align(stored / "votes.jsonl", **options)
    privray.budget.create("records", unit="record", epsilon=1)
    privray.align(sentences(8), account="records", **options)
    assert privray.verify(stored / "run")["charge_checked"] and privray.verify(stored / "release")["charge_checked"]


def test_a_checkpoint_resumes(stored, without_ray):
    out = stored / "unfinished"
    first_step = read_jsonl(out / "metrics.jsonl")[0]
    privray.align(stored / "release", model=stored / "base", out=out, resume=True)
    steps = read_jsonl(out / "metrics.jsonl")
    assert (steps[0], len(steps)) == (first_step, 3)
    assert privray.verify(out)["ok"]


@pytest.fixture
def records(stored, monkeypatch):
    """A DP-SGD run and a synthesis, both cut short, on the data and the model of `stored/1`."""
    folder = shutil.copytree(ROOT / "tests/stored/1-records", stored / "records")
    monkeypatch.setenv("PRIVRAY_HOME", str(folder / "home"))
    relocate(folder, "/tmp/stored-1", stored)
    return folder


def test_a_dp_sgd_run_resumes_within_its_steps(records, stored, without_ray):
    result = privray.align(stored / "votes.jsonl", model=stored / "base", out=records / "dp-sgd", resume=True)
    assert [row["step"] for row in read_jsonl(records / "dp-sgd/metrics.jsonl")] == [2, 3]
    assert result["parameters"]["training"]["lost_steps"] == 1
    assert privray.verify(records / "dp-sgd")["ok"] and privray.budget.show("team")["spent_epsilon"] == 5


def test_rewards_score_as_they_did_and_a_synthesis_goes_on_from_its_shards(records, stored, without_pools):
    given = {"prompts": records / "prompts.txt", "generator": stored / "base", "encoder": records / "encoder"}
    outcomes = read_jsonl(records / "synth/shards/shard-00000000.json")[0]["outcomes"]
    reward = privray.rewards(records / "synth", encoder=given["encoder"])
    for pair in outcomes:
        better, worse = reward([pair["prompt"][0][1]] * 2, [pair["chosen"], pair["rejected"]])
        assert better - worse == pytest.approx(pair["gap"], rel=1e-3)
    assert privray.synth(stored / "votes.jsonl", out=records / "synth", **given)["pairs"] == 10
    assert [row["chosen"][0]["content"] for row in released(records / "synth")[:8]] == [o["chosen"] for o in outcomes]
    assert privray.verify(records / "synth")["ok"]


def test_a_ledger_of_version_2_keeps_its_key_tokens_and_history(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored/2", tmp_path / "stored")
    assert privray.verify(folder / "release", public_key=folder / "ledger.pub")["signature_checked"]
    monkeypatch.setenv("PRIVRAY_LEDGER", str(folder / "ledger.sqlite"))
    assert privray.budget.key()["public_key"] == (folder / "ledger.pub").read_text().strip()
    assert Ledger().identify((folder / "token.txt").read_text().strip()).accounts == ["team"]
    assert [event["event"] for event in privray.budget.history(account="team")["events"]] == [
        "opened",
        "reserved",
        "committed",
        "signed",
    ]
    privray.release(folder / "release", epsilon=1, out=tmp_path / "less")
    assert privray.verify(tmp_path / "less", public_key=folder / "ledger.pub")["ok"]
    assert privray.budget.show("team")["spent_epsilon"] == 2


@pytest.fixture
def editions(stored, monkeypatch):
    """A release that was extended and then lost a person, a sweep of it, and a federation in mid-round."""
    folder = shutil.copytree(ROOT / "tests/stored/1-editions", stored, dirs_exist_ok=True)
    monkeypatch.setenv("PRIVRAY_HOME", str(folder / "home"))
    return folder


def test_an_index_knows_its_rows_its_cap_and_who_was_forgotten(editions):
    rows = [row | {"id": n, "who": f"p{n // 2 % 12}"} for n, row in enumerate(numbered(30))]
    assert privray.release(rows, extend=editions / "first", out=editions / "next")["parameters"]["new_pairs"] == 0
    assert released(editions / "next") == released(editions / "third") and privray.verify(editions / "third")["ok"]


def test_a_release_from_before_there_were_indexes_can_be_extended(stored):
    rows = [*read_jsonl(stored / "votes.jsonl"), {"prompt": "new", "chosen": "x", "rejected": "y"}]
    privray.release(rows, extend=stored / "release", out=stored / "next")
    assert [row for row in released(stored / "next") if row["prompt"] != "new"] == released(stored / "release")


def test_a_sweep_goes_on(editions):
    record = editions / "sweep/sweep.json"
    record.write_text(record.read_text().replace("/tmp/stored-3", str(editions)))
    given = {"model": editions / "base", "epsilons": 0.01, "max_steps": 1, "parallel": 1, "out": record.parent}
    with pytest.raises(privray.InputError, match="began with max_steps=1"):
        privray.sweep(editions / "third", **given | {"max_steps": 2})
    assert privray.sweep(editions / "third", **given)["ok"]


def test_a_federation_ends_its_round_from_the_stored_updates(editions):
    folder = editions / "federation"
    rounds = Rounds(folder, 60)
    with TestClient(application(rounds, None)) as http, ThreadPoolExecutor() as pool:
        silos = [
            pool.submit(Silo(http, name).take_part, f'{{"charge_id": "{name}"}}'.encode(), None, folder / name)
            for name in "ab"
        ]
    assert [silo.result() for silo in silos] == [None] * 2 and rounds.adapter().tolist() == [2] * 3


@pytest.fixture
def interrupted(stored, monkeypatch):
    """Commands that were killed: `stopped-*` at a checkpoint, and `paid-*` between the charge and the output.

    Their accounts are spent to the cap. There is also a release that was extended and then lost a person.
    """
    return beside_the_base(stored, "2-interrupted", "/tmp/stored-2")


def beside_the_base(stored, name, written_at):
    shutil.rmtree(stored / "home")
    folder = shutil.copytree(ROOT / "tests/stored" / name, stored, dirs_exist_ok=True)
    relocate(folder, written_at, folder)
    # A run's state is filed under a hash of its --out.
    for state in folder.glob("states/*"):
        name = hashlib.sha256(bytes(folder / state.name)).hexdigest()[:32]
        shutil.copytree(state, folder / "home/owner/runs" / name)
    return folder


def spending():
    accounts = privray.budget.list()["accounts"]
    return {account["name"]: (account["totals"], [one["id"] for one in account["charges"]]) for account in accounts}


def assert_finished_for_free(out, before):
    assert spending() == before
    verified = privray.verify(out)
    assert verified["ok"] and verified["charge_checked"], verified["problems"]


@pytest.mark.parametrize("method", ["privdpo", "duchi", "dp-sgd", "dpo"])
def test_a_run_stopped_halfway_goes_on_from_its_checkpoint_for_free(method, interrupted, without_ray):
    out, before = interrupted / f"stopped-{method}", spending()
    first_half = read_jsonl(out / "metrics.jsonl")
    privray.align(interrupted / "votes.jsonl", model=interrupted / "base", out=out, resume=True)
    steps = read_jsonl(out / "metrics.jsonl")
    assert (steps[:2], [row["step"] for row in steps]) == (first_half, [1, 2, 3, 4])
    assert (out / "model/model.safetensors").exists()
    assert_finished_for_free(out, before)


VOTES, RECORDS = {"epsilon": 1, "account": "votes"}, {"epsilon": 1, "delta": 0.001, "account": "records"}


def test_a_release_killed_after_its_charge_finishes_for_free(interrupted):
    out, before = interrupted / "paid-release", spending()
    assert privray.release(interrupted / "votes.jsonl", out=out, **VOTES)["pairs"] == 8
    assert_finished_for_free(out, before)


@pytest.mark.parametrize(("method", "cost"), [("duchi", VOTES), ("dp-sgd", RECORDS)], ids=["duchi", "dp-sgd"])
def test_a_run_killed_after_its_charge_finishes_for_free(method, cost, interrupted, without_ray):
    out, before = interrupted / f"paid-{method}", spending()
    training = {"model": interrupted / "base", "batch_size": 2, "max_steps": 4, "checkpoint_every": 2}
    privray.align(interrupted / "votes.jsonl", method=method, out=out, **training, **cost)
    assert [row["step"] for row in read_jsonl(out / "metrics.jsonl")] == [1, 2, 3, 4]
    assert_finished_for_free(out, before)


def test_a_synthesis_killed_after_its_charge_finishes_for_free(interrupted, without_pools):
    out, before, records = interrupted / "paid-synth", spending(), ROOT / "tests/stored/1-records"
    given = {"prompts": records / "prompts.txt", "generator": interrupted / "base", "encoder": records / "encoder"}
    assert privray.synth(interrupted / "votes.jsonl", out=out, clusters=2, max_new_tokens=6, **given, **RECORDS)[
        "pairs"
    ]
    assert_finished_for_free(out, before)


@pytest.mark.parametrize("edition", ["first", "third"])
def test_an_index_of_ids_with_capitals_and_padded_annotators_still_matches(edition, interrupted):
    rows, out = read_jsonl(interrupted / "export.jsonl"), interrupted / "next"
    forgotten = {row["prompt"] for row in rows if row["who"] == "00042"}
    assert forgotten <= {row["prompt"] for row in released(interrupted / "second")}
    # The forgotten person has voted since.
    rows.append({"prompt": "new", "chosen": "x", "rejected": "y", "id": "Row-E18", "who": "00042"})
    assert privray.release(rows, extend=interrupted / edition, out=out)["parameters"]["new_pairs"] == 0
    assert released(out) == released(interrupted / "third")
    assert len(released(out)) == 15 and not forgotten & {row["prompt"] for row in released(out)}
    assert privray.verify(out)["ok"] and privray.budget.show("weekly")["spent_epsilon"] == 2


@pytest.fixture
def unguarded(stored):
    """Outputs from before text was trimmed and people were found. Their data has end tags, repeats and a `worker`."""
    return beside_the_base(stored, "3-unguarded", "/tmp/stored-5")


def winning_words(folder):
    return {row["chosen"].split()[0].lower() for row in released(folder)}


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(("data", "latest"), [("tagged", "tagged"), ("grown", "grown-more")], ids=["no index", "index"])
def test_a_release_of_untrimmed_text_is_extended_and_no_vote_is_tossed_twice(data, latest, is_named, unguarded):
    rows, out, before = read_jsonl(unguarded / f"{data}.jsonl"), unguarded / "next", spending()
    rows = [row | {"prompt": row["prompt"].replace("'", "’").upper()} for row in rows]
    if not is_named:
        # The ledger knows these rows only as they were spelt then.
        rows = read_jsonl(unguarded / f"{data}.jsonl")
        with pytest.raises(privray.InputError, match="protect='row'"):
            privray.release(rows, epsilon=0.01, out=out)
    elif latest != data:
        # The ledger has the later edition at the place where it was written, so its text is not at hand.
        with pytest.raises(privray.InputError, match="10 more are known only as they were spelt"):
            privray.release(rows, extend=unguarded / data, out=out)
    options = {"extend": unguarded / latest} if is_named else {"epsilon": 0.01, "protect": "row"}
    assert privray.release(rows, out=out, **options)["parameters"]["new_pairs"] == 10
    assert winning_words(unguarded / latest) < winning_words(out) and "</s>" not in str(released(out))
    assert [totals for totals, _ in spending().values()] == [totals for totals, _ in before.values()]


def assert_same_course(out, finished):
    """`finished` has the metrics that the fixture's release went on to. Its teacher shrank its weights otherwise."""
    for ours, theirs in zip(read_jsonl(out / "metrics.jsonl"), read_jsonl(finished), strict=True):
        for name in {"loss", "gradient_norm", "validation_pairs", "validation_reward_margin"} & set(theirs):
            assert ours[name] == pytest.approx(theirs[name], rel=0.02 if name in ("loss", "validation_pairs") else 0.2)


@pytest.mark.parametrize("method", ["privdpo", "duchi"])
def test_a_run_from_before_the_split_by_prompt_resumes_on_its_own_rows(method, unguarded, without_ray):
    out, before = unguarded / f"stopped-{method}", spending()
    assert privray.align(unguarded / "shared.jsonl", model=unguarded / "base", out=out, resume=True)["pairs"] == 26
    assert_finished_for_free(out, before)
    if method == "privdpo":
        assert_same_course(out, unguarded / "privdpo-finished.jsonl")


def test_a_central_release_a_reward_run_and_an_export_open(unguarded, without_ray):
    for name in ("central", "reward", "export"):
        assert_finished_for_free(unguarded / name, spending())
    assert len(privray.rewards(unguarded / "export")(["Hello"], ["Sorry."])) == 1
    run = privray.align(unguarded / "central", model=unguarded / "base", max_steps=1, out=unguarded / "run")
    assert (run["mechanism"], run["pairs"]) == ("central", 12)


@pytest.fixture
def guarded(stored):
    """Version 4 of the ledger, 3 of the index and of a config, and 2 of a sweep."""
    return beside_the_base(stored, "4", "/tmp/stored-6")


def test_a_ledger_of_version_4_and_its_index_know_each_row_each_person_and_each_response(guarded):
    rows = read_jsonl(guarded / "export.jsonl")
    for number in (3, 4, 20):
        with pytest.raises(privray.BudgetError, match="'team'"):
            privray.release([rows[number] | {"worker": "new"}], epsilon=1, fresh_coins=True, out=guarded / "refused")
    second_vote, quoting = sentences(2, seed=9)
    quoting["prompt"] += f" You said: {rows[0]['chosen']}"
    rows = [*rows[1:], second_vote | {"id": 90, "worker": "w1"}, quoting | {"id": 91, "worker": "new"}]
    assert privray.release(rows, epsilon=0.01, out=guarded / "next")["parameters"]["new_pairs"] == 0
    later, earlier = (released(guarded / name) for name in ("next", "third"))
    assert len(later) == 22 and all(row in earlier for row in later)


def test_a_run_with_a_config_of_version_3_resumes_and_a_sweep_of_version_2_goes_on(guarded, without_ray):
    before, given = spending(), {"model": guarded / "base", "lora": True, "lora_rank": 2}
    privray.align(guarded / "short.jsonl", out=guarded / "stopped", resume=True, **given)
    assert_same_course(guarded / "stopped", guarded / "finished.jsonl")
    record = guarded / "sweep/sweep.json"
    record.write_text(record.read_text().replace("/tmp/stored-6", str(guarded)))
    found = privray.sweep(guarded / "short.jsonl", epsilons=0.5, max_steps=1, parallel=1, out=record.parent, **given)
    assert [run["epsilon"] for run in found["runs"]] == [0.5]
    assert [totals for totals, _ in spending().values()] == [totals for totals, _ in before.values()]


def test_a_charge_for_records_still_knows_its_private_prompts(guarded):
    [file] = guarded.glob("home/owner/charges/*/questions.npy")
    (public := guarded / "public.txt").write_text(read_jsonl(guarded / "secret.jsonl")[2]["prompt"])
    with pytest.raises(privray.InputError, match="in the private data too"):
        require_public(store_prompts(str(public), None, guarded), private_questions(file.parent.name), is_allowed=False)


@pytest.fixture
def edited(stored):
    """Version 2 of rewards and of a pending payment, and the first central editions, rounds and sealed model."""
    folder = beside_the_base(stored, "5", "/tmp/stored-7")
    shutil.copytree(ROOT / "tests/stored/1-records/encoder", folder / "encoder")
    for path in folder.glob("rounds/rounds/*/model/adapter_config.json"):
        path.write_text(path.read_text().replace("/tmp/stored-7", str(folder)))
    return folder


def test_a_central_release_with_editions_scores_as_it_did_and_forgets(edited):
    reward = privray.rewards(edited / "central", encoder=edited / "encoder")
    expected = json.loads((edited / "scores.json").read_text())
    assert reward(["Hello"] * 2, ["Sorry.", "No way"]) == pytest.approx(expected, abs=1e-4)
    assert privray.verify(edited / "sealed")["problems"] == []
    rows = [*read_jsonl(edited / "votes.jsonl"), sentences(1, seed=8)[0] | {"id": 99, "worker": "w3"}]
    privray.release(rows, extend=edited / "central", encoder=edited / "encoder", out=edited / "second")
    assert privray.forget(edited / "second", annotator="w3", out=edited / "third")["pairs"] == 22


def test_stopped_rounds_resume_and_a_pending_payment_finishes_for_free(edited, monkeypatch):
    # The fixture's encoder has moved with it.
    monkeypatch.setattr(resuming, "FREE_ON_RESUME", {*resuming.FREE_ON_RESUME, "encoder"})
    before = spending()
    found = privray.align(edited / "central", model=edited / "base", out=edited / "rounds", resume=True)
    assert [one["round"] for one in found["rounds"]] == [1, 2]
    privray.release(edited / "other.jsonl", epsilon=1, out=edited / "pending")
    for name in ("rounds", "pending"):
        assert_finished_for_free(edited / name, before)
