"""`privray sign-off`: verify a folder, and write the page that a privacy officer signs."""

from pathlib import Path
from typing import Any

from privray.ledger.opening import AnyLedger, open_ledger
from privray.privacy.receipt import Cost, read_receipt, signing_key
from privray.privacy.risk import best_guess
from privray.reports import sign_off
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.locations import is_remote, locate
from privray.runtime.storage import output_path, write_atomically
from privray.workflows import verify
from privray.workflows.command_options import SignOffOptions


def run(options: SignOffOptions) -> dict[str, Any]:
    folder, out = locate(options.folder), output_path(options.out)
    if out.suffix.lower() not in (".html", ".htm") or out.exists() or not (is_remote(out) or out.parent.is_dir()):
        raise InputError("--out should be a new .html file, in a folder that exists")
    if any(place in out.parents for run in (folder, folder.parent) for place in _loaded_whole(run)):
        raise InputError("--out would add a file to those that the receipt covers; write the page beside the folder")
    found, receipt = verify.run(options), read_receipt(folder)
    problems = found["problems"] + sign_off.audit_problems(sign_off.audits_of(str(folder), receipt)) + found["warnings"]
    checks = sign_off.Checks(signing_key(folder), found["signature_checked"], found["files_checked"], found["problems"])
    ledger = _ledger_at_hand(options.ledger)
    write_atomically(out, sign_off.page(receipt, str(folder), checks, ledger))

    total = sign_off.data_total(receipt, ledger)
    return {
        "out": str(out),
        "ok": not problems,
        "problems": problems,
        "warnings": [],
        "total": total and Cost.of(total).model_dump(mode="json"),
        "best_guess": total and best_guess(total),
    }


def _loaded_whole(run: Path) -> list[Path]:
    return [run / name for name in ("pairs", "model", "reference")]


def _ledger_at_hand(location: str | None) -> "AnyLedger | None":
    """The page says what could not be checked without one. `verify` has refused a named one that does not answer."""
    try:
        ledger = open_ledger(location, create=False)
        ledger.public_key()
    except PrivRayError:
        return None
    return ledger
