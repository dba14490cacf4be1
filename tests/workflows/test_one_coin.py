"""Honest mistakes by which one vote could meet the coins twice."""

import shutil

import pytest

import privray
from privray import InputError
from tests.helpers import numbered, people, released, swapped, winners

# A second flip then changes a vote every other time, so it cannot go unseen for long.
NOISY = 1e-3
BY_ID, BY_NAME = {"annotator_column": "none"}, {"annotator_column": "who", "id_column": "none"}


def first(rows, folder, **options):
    return privray.release(rows, epsilon=NOISY, out=folder / "a", **options)


def extend(rows, folder, earlier="a", out="b", **options):
    return privray.release(rows, extend=folder / earlier, out=folder / out, **options)["parameters"]


def test_a_row_that_is_there_twice_under_one_id_is_one_vote(tmp_path):
    rows = people(20)
    again = [swapped(row) | {"prompt": row["prompt"] + "\r\n"} for row in rows[:5]] + rows[:10]
    assert first(rows + again + [rows[0] | {"id": "another vote"}], tmp_path, **BY_ID)["pairs"] == 21
    assert extend(people(30) + again, tmp_path)["new_pairs"] == 10


@pytest.mark.parametrize("ids", [{}, {"id_column": "id"}], ids=str)
@pytest.mark.parametrize(("before", "after"), [("{:05d}", "{}"), ("{}", "{:05d}")])
def test_a_name_that_a_spreadsheet_respelt_is_the_same_person(before, after, ids, tmp_path):
    def spelt(form):
        return [row | {"who": form.format(row["id"] // 2)} for row in people(60)]

    first(spelt(before), tmp_path, **BY_NAME | ids)
    privray.forget(tmp_path / "a", annotator=after.format(7), out=tmp_path / "less")
    assert extend(spelt(after), tmp_path)["new_pairs"] == 0
    assert winners(tmp_path / "b") == winners(tmp_path / "less") and len(winners(tmp_path / "b")) == 29


def test_one_person_under_two_spellings_in_one_file_has_one_cap(tmp_path):
    rows = [row | {"who": name} for row, name in zip(numbered(5), ["42", "042", "00042", "007", "8"], strict=True)]
    assert first(rows, tmp_path, **BY_NAME)["pairs"] == 3


def test_a_name_that_cannot_be_read_back_gets_no_new_coins(tmp_path, capsys):
    rows = people(40, 2)
    first(rows, tmp_path, **BY_NAME)
    found = extend([row | {"who": "1.2E+18"} if row["who"] == "p3" else row for row in rows], tmp_path)
    assert (found["pairs"], found["new_pairs"]) == (
        19,
        0,
    ) and "Left out 2 because it may be a released vote" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "export", "change", "cause"),
    [
        (BY_NAME, people(30), {"annotator_column": "mail"}, "new prompts or annotator names"),
        (BY_NAME, people(30)[20:], {"annotator_column": "mail"}, "had annotator_column who"),
    ],
)
def test_other_names_for_the_same_rows_are_refused(options, export, change, cause, tmp_path):
    first(people(20), tmp_path, **options)
    with pytest.raises(InputError, match=cause):
        extend([row | {"mail": f"{row['who']}@example.com"} for row in export], tmp_path, **change)
    assert len(privray.budget.list()["accounts"][0]["charges"]) == 1


def test_a_column_may_be_renamed(tmp_path):
    first(people(20), tmp_path, **BY_NAME)
    renamed = [{"by" if name == "who" else name: value for name, value in row.items()} for row in people(30)]
    assert extend(renamed, tmp_path, annotator_column="by")["new_pairs"] == 10


def test_one_row_under_a_new_id_keeps_its_vote_until_the_old_id_is_back(tmp_path):
    rows = people(20)
    first(rows, tmp_path, **BY_ID)
    assert extend([rows[0] | {"id": "new"}, *rows[1:]], tmp_path)["new_pairs"] == 0
    assert extend([rows[0] | {"id": "new"}, *rows], tmp_path, out="c")["new_pairs"] == 1


def test_ids_that_differ_in_letter_case_are_two_rows_but_one_id_may_change_its_case(tmp_path):
    rows = [row | {"id": name} for row, name in zip(numbered(5), ["aB", "Ab", "AB", "F00D", "ab"], strict=True)]
    rows[1] |= {name: rows[0][name] for name in ("prompt", "chosen", "rejected")}
    first(rows[:4], tmp_path, **BY_ID)
    found = extend([*rows[1:3], rows[3] | {"id": "f00d"}, rows[4]], tmp_path)
    assert (found["pairs"], found["new_pairs"]) == (4, 1)


def test_an_edition_that_a_restored_ledger_lacks_is_refused(tmp_path, home):
    first(people(20), tmp_path, **BY_NAME)
    extend(people(40), tmp_path)
    backup = shutil.copytree(home, tmp_path / "backup")
    extend(people(60), tmp_path, "b", "c")
    shutil.rmtree(home)
    shutil.copytree(backup, home)
    with pytest.raises(InputError, match="ledger lacks edition"):
        extend(people(60), tmp_path, "c", "d")
    with pytest.raises(InputError, match="ledger lacks edition"):
        privray.forget(tmp_path / "c", annotator="p1", out=tmp_path / "d")


@pytest.mark.parametrize("size", [5, 4000])
def test_new_rows_that_another_account_released_are_refused(size, tmp_path):
    rows = numbered(3 * size)
    privray.budget.create("other team", unit="vote", epsilon=1)
    first(rows[:size], tmp_path)
    privray.release(rows[2 * size :], epsilon=1, account="other team", out=tmp_path / "other")
    with pytest.raises(InputError, match="released already, on account other team"):
        extend(rows, tmp_path)
    assert extend(rows[: 2 * size], tmp_path)["new_pairs"] == size


def test_an_export_of_this_week_alone_says_what_is_lost_and_loses_nothing_for_good(tmp_path, capsys):
    first(numbered(20), tmp_path)
    extend(numbered(30)[20:], tmp_path)
    assert "20 released rows are not in this export" in (said := capsys.readouterr().err) and "export all" in said
    assert extend(numbered(30), tmp_path, "b", "c")["new_pairs"] == 0 and len(released(tmp_path / "c")) == 30
    assert winners(tmp_path / "c") == winners(tmp_path / "a") | winners(tmp_path / "b")
