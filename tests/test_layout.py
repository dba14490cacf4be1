import ast
import re
from collections import Counter
from pkgutil import resolve_name

import pytest

from tests.helpers import ROOT


def test_no_folder_of_the_source_has_over_25_files():
    files = (path for path in (ROOT / "privray").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    folder, count = Counter(path.parent for path in files).most_common(1)[0]
    assert count <= 25, f"split {folder}"


def test_only_artifacts_and_privacy_read_a_receipts_parameters():
    reads = re.compile(r"\.parameters\b(?!\()|\[.parameters.\]")
    sources = {path.relative_to(ROOT / "privray"): path.read_text() for path in (ROOT / "privray").rglob("*.py")}
    # Models and functions have parameters too.
    readers = {
        path for path, text in sources.items() if reads.search(re.sub(r"(self|size|forward\))\.parameters", "", text))
    }
    assert {path.parts[0] for path in readers} - {"artifacts"} == {"privacy"}


@pytest.mark.long
def test_the_benchmarks_and_jobs_import_only_names_that_exist():
    trees = (ast.parse(path.read_text()) for folder in ("benchmarks", "jobs") for path in (ROOT / folder).rglob("*.py"))
    imports = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    wanted = {f"{one.module}.{name.name}" for one in imports for name in one.names if one.module.startswith("privray")}
    assert len([resolve_name(name) for name in wanted]) > 50
