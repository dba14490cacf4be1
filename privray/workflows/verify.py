"""`privray verify`: redo a receipt's sums, check its files, and find its charges in the ledger."""

from pathlib import Path
from typing import Any

from privray.methods.checks import check_receipt
from privray.privacy.receipt import PUBLIC_KEY, read_receipt
from privray.runtime.errors import InputError
from privray.runtime.locations import locate
from privray.workflows.command_options import VerifyOptions


def run(options: VerifyOptions) -> dict[str, Any]:
    path, trusted = locate(options.folder), options.public_key and _public_key(options.public_key)
    receipt, found = read_receipt(path), check_receipt(path, options.ledger, trusted)
    problems = (receipt.file_problems(path) if receipt.files else ["the receipt covers no files"]) + found.problems
    return {
        "ok": not problems,
        "problems": problems,
        "warnings": found.erasures,
        "files_checked": len(receipt.files),
        "charge_checked": found.charge_unchecked_because is None,
        "charge_unchecked_because": found.charge_unchecked_because,
        "signature_checked": found.signature_checked,
        "runs_left": found.runs_left,
        **receipt.model_dump(mode="json", exclude={"format_version", "parents", "files"}),
    }


def _public_key(given: str) -> str:
    """The key itself, or a file that holds it, as `privray budget key` prints it."""
    path = Path(given).expanduser()
    if found := PUBLIC_KEY.search(path.read_text(errors="replace").lower() if path.is_file() else given.lower()):
        return found[0]
    raise InputError("--public-key should be what `privray budget key` prints, or a file that holds that")
