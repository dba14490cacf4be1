"""`privray verify` redoes a receipt's sums and checks its files and charges. `privray sign-off` puts that on a page."""

from pathlib import Path
from typing import Any

from privray.ledger.opening import AnyLedger, open_ledger
from privray.methods.checks import check_receipt
from privray.privacy.receipt import PUBLIC_KEY, Cost, read_receipt, signing_key
from privray.privacy.risk import best_guess
from privray.reports import sign_off
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.locations import is_remote, locate
from privray.runtime.storage import output_path, write_atomically
from privray.workflows.command_options import SignOffOptions, VerifyOptions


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


def require_verified(folder: Path, refusal: str, ledger: str | None, public_key: str | None = None) -> list[str]:
    """Refuse a folder that fails, and give the warnings of one that passes."""
    found = run(VerifyOptions.parse(folder=str(folder), ledger=ledger, public_key=public_key))
    if problems := found["problems"]:
        raise InputError(f"{folder} fails `privray verify`, so {refusal}: {problems[0]}")
    return found["warnings"]


def _public_key(given: str) -> str:
    """The key itself, or a file that holds it, as `privray budget key` prints it."""
    path = Path(given).expanduser()
    if found := PUBLIC_KEY.search(path.read_text(errors="replace").lower() if path.is_file() else given.lower()):
        return found[0]
    raise InputError("--public-key should be what `privray budget key` prints, or a file that holds that")


def write_sign_off(options: SignOffOptions) -> dict[str, Any]:
    folder, out = locate(options.folder), output_path(options.out)
    if out.suffix.lower() not in (".html", ".htm") or out.exists() or not (is_remote(out) or out.parent.is_dir()):
        raise InputError("--out should be a new .html file, in a folder that exists")
    if any(place in out.parents for run in (folder, folder.parent) for place in _loaded_whole(run)):
        raise InputError("--out would add a file to those that the receipt covers; write the page beside the folder")
    found, receipt = run(options), read_receipt(folder)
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
