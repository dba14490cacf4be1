import re
from collections import Counter

from tests.helpers import ROOT


def test_no_folder_of_the_source_has_over_25_files():
    files = (path for path in (ROOT / "privray").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    folder, count = Counter(path.parent for path in files).most_common(1)[0]
    assert count <= 25, f"split {folder}"


def test_only_artifacts_and_privacy_read_a_receipts_parameters():
    reads = re.compile(r"\.parameters\b(?!\()|\[.parameters.\]")
    sources = {path.relative_to(ROOT / "privray"): path.read_text() for path in (ROOT / "privray").rglob("*.py")}
    # A model's size has a count of parameters too.
    readers = {path for path, text in sources.items() if reads.search(re.sub(r"(self|size)\.parameters", "", text))}
    assert {path.parts[0] for path in readers} - {"artifacts"} == {"privacy"}
