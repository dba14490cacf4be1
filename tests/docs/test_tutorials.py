"""The README and the tutorials, as written. tests/test_install.py follows the first tutorial."""

import re

import pytest

from scripts.follow_page import NOT_RUN, follow, steps
from tests.docs.following import README, TUTORIALS, accuracies, followed
from tests.helpers import ROOT


@pytest.mark.parametrize("page", [README, *sorted(TUTORIALS.glob("*.md"))], ids=lambda page: page.stem)
def test_no_block_escapes_being_run(page):
    blocks = [step[part] for step in steps(page) for part in ("code", "shown") if step[part] is not None]
    assert blocks and all(blocks) and page.read_text().count("```") == 2 * len(blocks)
    assert NOT_RUN in (ROOT / ".ci/run").read_text()


@pytest.mark.long
def test_a_page_gets_its_real_output_and_a_failing_block_is_caught(tmp_path):
    page = tmp_path / "page.md"
    text = '```sh\nexport N=6\n```\n\n```python\nimport os\nprint(7 * int(os.environ["N"]))\n```\n\n```text\n41\n```\n'
    page.write_text(text)
    follow(page, tmp_path).write()
    assert page.read_text() == text.replace("41", "42")
    page.write_text("```sh\nfalse\ntrue\n```\n")
    with pytest.raises(RuntimeError, match="exited with 1"):
        follow(page, tmp_path)


@pytest.mark.slow
def test_the_readme(tmp_path):
    printed = followed(README, tmp_path)
    assert "The ledger holds the charge" in printed
    assert [accuracy > 0.6 for accuracy in accuracies(tmp_path)] == [True, True]


@pytest.mark.slow
def test_secret_text(tmp_path):
    printed = followed(TUTORIALS / "secret-text.md", tmp_path)
    assert min(accuracies(tmp_path)) > 0.6
    assert "Rows with an order number: 0" in printed and "spent ε = 4," in printed


@pytest.mark.slow
def test_each_person(tmp_path):
    printed = followed(TUTORIALS / "each-person.md", tmp_path)
    assert printed.count("Charged") == 1 and "Removed 3 rows" in printed
    assert int(re.search(r"run writes .* it wins (\d+)%", printed)[1]) > 50
    assert "still holds someone" in printed and "The charge was NOT checked" in printed
