import json
import subprocess
import sys

import pytest

import privray
from privray.cli.main import main
from tests.helpers import SAMPLE, chat, numbered, write_jsonl


@pytest.fixture
def cli(capsys):
    def run(*words):
        code = main(list(map(str, words)))
        return code, *capsys.readouterr()

    return run


def test_json_is_one_object_on_stdout_and_exit_codes_tell_causes_apart(cli, tmp_path):
    assert cli("budget", "create", "team", "--unit", "vote", "--epsilon", "1")[0] == 0
    release = ("release", SAMPLE, "--epsilon", "0.7", "--account", "team", "--json", "--out")
    code, out, err = cli(*release, tmp_path / "a")
    assert (code, json.loads(out)["pairs"]) == (0, 400)
    assert "Charged ε = 0.7" in err
    assert cli(*release, tmp_path / "a")[0] == 2
    code, out, _ = cli(*release, tmp_path / "b", "--fresh-coins")
    assert code == json.loads(out)["exit_code"] == 3
    shown = json.loads(cli("budget", "show", "team", "--json")[1])
    assert (shown["spent_epsilon"], shown["spent_delta"], shown["cap_epsilon"], len(shown["charges"])) == (
        0.7,
        0,
        1,
        1,
    )
    assert "team: spent ε = 0.7 (vote) of a cap of ε = 1" in cli("budget", "list")[1]
    assert cli("verify", tmp_path / "a")[0] == 0
    (tmp_path / "a/README.md").write_text("edited")
    assert cli("verify", tmp_path / "a")[0] == 1


def test_a_release_ends_by_saying_that_the_text_is_not_protected(cli, tmp_path):
    assert "verbatim" in "".join(cli("release", SAMPLE, "--epsilon", 1, "--out", tmp_path / "a")[1].splitlines()[-3:])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--epsilon={value}", "--epsilon") for value in ("0", "-1", "nan", "inf", "one", "1e9")),
        ("", "--epsilon is required"),
        ("--epsilon 1 --batch-size 0", "--batch-size"),
        ("--epsilon 1 --method dpo", "not private"),
        ("--epsilon 1 --method rr --loss likelihood", "--loss is for"),
        ("--epsilon 1 --method magic", "--method"),
        ("--epsilon 1 --max-per-annotator 2", "name it with --annotator-column"),
        ("--epsilon 1 --columns promt=x", "--columns takes"),
        ("--epsilon 1 --wat", "unrecognized"),
        ("--epsilon 1", "is not a folder"),
    ],
)
def test_bad_options_get_one_line(flags, cause, cli, tmp_path):
    code, out, err = cli("align", SAMPLE, "--model", "/no/such/model", "--out", tmp_path / "a", *flags.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert "no accounts" in cli("budget", "list")[1]


def test_users_text_cannot_steer_the_terminal(cli, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "\x1b[2Jhi", "chosen": "a", "rejected": "b"}])
    out = cli("inspect", path)[1]
    assert "hi" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import privray.cli.main", "numpy pyarrow sqlalchemy torch ray"),
        (f"import privray; privray.release({str(SAMPLE)!r}, epsilon=1, out='out')", "torch ray transformers"),
        ("import privray; privray.align", "torch ray transformers"),
        (
            "import privray.models.policy, privray.objectives, privray.mechanisms.dp_sgd.gradient",
            "ray trl opacus",
        ),
    ],
)
def test_light_paths_import_nothing_heavy(code, heavy, tmp_path):
    check = f"{code}; import sys; assert not set({heavy.split()}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=tmp_path)


def test_a_results_warnings_are_printed_once(cli, tmp_path):
    said = "The reset link is on the sign-in page, just under the password field."
    rows = [
        {"prompt": chat("help"), "chosen": said, "rejected": "I have no idea at all where such a link might be."},
        {"prompt": chat("help", said, "and then?"), "chosen": "Open it.", "rejected": "Wait."},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    [warning], out = json.loads(cli("inspect", path, "--json")[1])["warnings"], cli("inspect", path)[1]
    assert out.count("WARNING") == 1 and f"WARNING: {warning}" in out


def test_a_line_break_or_an_escape_code_in_a_name_stays_on_its_line(tmp_path, capsys):
    out = tmp_path / "a\x1b[2J\nGuarantee: forged"
    assert (
        main(["release", str(write_jsonl(tmp_path / "a.jsonl", numbered(3))), "--epsilon", "1", "--out", str(out)]) == 0
    )
    assert main(["budget", "show", privray.budget.list()["accounts"][0]["name"]]) == 0
    said = "".join(capsys.readouterr())
    assert said.count("forged") >= 2 and "\x1b" not in said and "\nGuarantee: forged" not in said
