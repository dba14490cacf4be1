import re

import pytest

from privray.api.commands import COMMANDS
from privray.cli.main import main
from privray.workflows.options import flag


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_each_flags_help_says_what_it_does_and_its_default(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main([*command.name.split(), "--help"])
    usage, _, rest = capsys.readouterr().out.partition("\n")
    entries = {entry.split()[0].rstrip(","): " ".join(entry.split()) for entry in re.split(r"\n  (?=\S)", rest)[1:]}
    for key, field in command.fields().items():
        name = key.upper() if key == command.first else flag(key)
        assert len(field.description.split()) > 2 and field.description in entries[name]
        assert ("(default: " in entries[name]) != field.is_required(), name
        assert name in usage or not field.is_required()
    # "None" is Python's default, and does not tell a user what happens.
    silent = [key for key, field in command.fields().items() if field.default in (None, [])]
    assert [key for key in silent if "(default: " not in command.fields()[key].description] == []


def test_the_overview_lists_each_command_once_and_leads_with_the_usual_ones(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = re.findall(r"^  ([a-z][a-z-]+) ", capsys.readouterr().out, re.M)
    assert sorted(listed) == sorted({name.split()[0] for name in COMMANDS})
    assert listed[:3] == ["inspect", "plan", "align"]
