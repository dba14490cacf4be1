"""With no flag but ε, each person is protected wherever the data says who voted."""

import csv
import json
import shlex
from collections import Counter

import pytest

import privray
from privray.cli.main import main
from tests.helpers import numbered, released, spent, write_jsonl

pytestmark = pytest.mark.coarse_epsilon

PEOPLE = 150


def voted(count, each, row_of=lambda person: {"worker": f"w{person}"}):
    return [row | row_of(n // each) for n, row in enumerate(numbered(count * each))]


def most_rows_of_one(folder, each):
    return max(Counter(int(row["prompt"].split()[1]) // each for row in released(folder)).values())


@pytest.mark.parametrize(
    "row_of",
    [
        *(
            lambda person, name=name: {name: f"p{person}"}
            for name in ("worker", "WorkerId", "Annotator ID", "rater-name", "userId", "labeled_by", "judge", "E-Mail")
        ),
        lambda person: {"survey_respondent_id": person},
        lambda person: {"metadata": {"batch": 3, "annotator_id": person}},
        lambda person: {"user": {"id": person, "plan": "free"}},
        lambda person: {"extra": json.dumps({"worker": person})},
        lambda person: {"user_id": person, "user_email": f"{person}@example.com", "session_id": "s"},
    ],
)
def test_the_column_that_says_who_voted_is_found_however_it_is_spelt(row_of, tmp_path):
    found = privray.release(voted(PEOPLE, 3, row_of), epsilon=1, out=tmp_path / "a")
    assert (found["unit"], found["pairs"], most_rows_of_one(tmp_path / "a", 3)) == ("annotator-votes", PEOPLE, 1)


def test_it_is_found_in_a_table_and_in_an_apps_export(tmp_path):
    rows = voted(PEOPLE, 2, lambda person: {"Worker ID": f"{person:04d}"})
    with (table := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    assert privray.release(table, epsilon=1, out=tmp_path / "a")["pairs"] == PEOPLE

    def feedback(n):
        turns = {
            "a": {"role": "user", "content": f"ask {n}"},
            "b": {"role": "assistant", "content": f"say {n}", "parentId": "a"},
        }
        snapshot = {"chat": {"chat": {"history": {"messages": turns}}}}
        return {
            "id": n,
            "user_id": f"u{n // 2}",
            "data": {"rating": 1},
            "meta": {"message_id": "b"},
            "snapshot": snapshot,
        }

    found = privray.release(list(map(feedback, range(2 * PEOPLE))), epsilon=1, out=tmp_path / "b")
    assert (found["unit"], found["pairs"]) == ("annotator-votes", PEOPLE)


@pytest.mark.parametrize(
    "others",
    [{"worker": None}, {"user_agent": "Firefox", "judge_model": "m", "user_rating": 4}, {"model": {"name": "m"}}],
    ids=str,
)
def test_other_columns_name_nobody(others, tmp_path):
    assert privray.release([row | others for row in numbered(20)], epsilon=1, out=tmp_path / "a")["unit"] == "vote"


def offered(capsys, *words):
    """Run a command that must stop to ask, and give the commands that it offers."""
    assert main(list(map(str, words))) == 2
    said = capsys.readouterr().err
    assert "Nothing was charged" in said
    return said, [shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  privray ")]


def test_too_few_people_stop_the_run_and_each_choice_works_as_it_is_printed(tmp_path, capsys, monkeypatch):
    data = write_jsonl(tmp_path / "my votes.jsonl", voted(6, 40))
    said, (by_person, central, by_row) = offered(capsys, "release", data, "--epsilon", 1, "--out", tmp_path / "a")
    assert "keeps 6 votes" in said and "up to 40 for one person" in said and "central" in central
    assert not (tmp_path / "a").exists() and spent() == 0

    for words, expected in ((by_person, ("annotator-votes", 6)), (by_row, ("vote", 240))):
        monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / expected[0]))
        assert main([*words, "--out", str(tmp_path / f"{expected[0]}-out"), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (found["unit"], found["pairs"]) == expected


@pytest.mark.parametrize(
    "row_of",
    [
        lambda person: {"author": f"a{person}"},
        lambda person: {"session_id": person},
        lambda person: {"annotator": person, "reviewer": person % 7},
        lambda person: {"annotators": [person, person + 1]},
    ],
)
def test_a_column_in_doubt_stops_the_run(row_of, tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", voted(PEOPLE, 2, row_of))
    _, choices = offered(capsys, "release", data, "--epsilon", 1, "--out", tmp_path / "a")
    assert choices[0][-2:] == ["--annotator-column", next(iter(row_of(0)))] and main(choices[-1]) == 0


@pytest.mark.parametrize("nameless", [5, 1500])
def test_people_who_are_named_in_some_rows_only_stop_the_run(nameless, tmp_path):
    rows = [row | {"worker": None if n < nameless else f"w{n % 9}"} for n, row in enumerate(numbered(1600))]
    with pytest.raises(privray.InputError, match="protect='row'"):
        privray.release(rows, epsilon=1, out=tmp_path / "a")
    assert privray.release(rows, epsilon=1, protect="row", out=tmp_path / "a")["pairs"] == 1600


def test_protecting_people_needs_people(tmp_path):
    with pytest.raises(privray.InputError, match="protect='person' needs a column"):
        privray.release(numbered(5), epsilon=1, protect="person", out=tmp_path / "a")


def test_by_row_the_receipt_and_the_page_give_the_largest_epsilon_of_one_person(tmp_path):
    rows = voted(30, 2) + [row | {"worker": "busy"} for row in numbered(200)[100:]]

    def largest(rows, out, **options):
        limits = privray.release(rows, protect="row", out=tmp_path / out, **options)["not_protected"]
        return next(limit for limit in limits if "largest ε" in limit).rpartition(" ")[2]

    assert largest(rows[:98], "a", epsilon=0.5) == "19."
    # An edition that lacks rows still counts them, since they were released.
    assert largest(rows[:60] + rows[98:], "b", epsilon=0.5) == "50."
    assert largest(rows, "c", epsilon=0.1) == "10."
    privray.sign_off(tmp_path / "b", out=tmp_path / "b.html")
    assert (
        "<b>One person cast 100 of the votes, so the largest ε of any one person is 50."
        in (tmp_path / "b.html").read_text()
    )


def test_a_file_of_new_votes_by_the_same_people_gives_nobody_a_second_allowance(tmp_path):
    rows = voted(PEOPLE + 10, 2)
    first = privray.release(rows[: 2 * PEOPLE : 2], epsilon=1, out=tmp_path / "a")
    second = privray.release(rows[1::2], epsilon=1, out=tmp_path / "b")
    assert (second["account"], second["pairs"], spent()) == (first["account"], 10, 1)


def test_on_another_named_account_the_same_ids_are_other_people(tmp_path):
    rows = voted(PEOPLE, 2)
    for name, own in (("north", rows[::2]), ("south", rows[1::2])):
        privray.budget.create(name, unit="annotator-votes", epsilon=1)
        assert privray.release(own, epsilon=1, account=name, out=tmp_path / name)["pairs"] == PEOPLE


def test_dp_sgd_protects_people_too_and_dpo_keeps_every_row(tiny_model, without_ray, tmp_path):
    options = {"model": tiny_model, "max_steps": 1, "batch_size": 4}
    found = privray.align(voted(30, 2), method="dp-sgd", epsilon=12, out=tmp_path / "a", **options)
    assert (found["unit"], found["parameters"]["records"]) == ("annotator-records", 30)
    assert privray.align(voted(30, 2), method="dpo", out=tmp_path / "b", **options)["pairs"] == 60
    with pytest.raises(privray.InputError, match="only 3 people"):
        privray.align(voted(3, 20), method="dp-sgd", epsilon=8, out=tmp_path / "c", **options)


@pytest.mark.parametrize("column", ["team", "email"])
def test_an_extension_with_another_column_of_people_is_refused(column, tmp_path):
    rows = voted(PEOPLE, 2, lambda person: {"worker": person, "team": "a", "email": f"{person}@example.com"})
    privray.release(rows[::2], epsilon=1, out=tmp_path / "a")
    with pytest.raises(privray.InputError, match="new prompts or annotator names"):
        privray.release(rows, extend=tmp_path / "a", annotator_column=column, out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_held_out_votes_need_none_of_the_columns_that_were_found(tiny_model, without_ray, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [row | {"id": n} for n, row in enumerate(voted(PEOPLE, 2))])
    privray.align(data, model=tiny_model, epsilon=1, max_steps=2, out=tmp_path / "run")
    assert privray.audit.membership(tmp_path / "run", held_out=numbered(420)[400:])["non_members"] == 20
