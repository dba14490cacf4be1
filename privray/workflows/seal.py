"""`privray seal`: give a receipt to a model that was trained elsewhere, on something that PrivRay published."""

import getpass
from pathlib import Path
from typing import Any

from privray.artifacts.charging import writing
from privray.artifacts.elsewhere import vouched_receipt
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import summary
from privray.models.source import find_model
from privray.privacy.receipt import Kind, Receipt, has_receipt, read_receipt
from privray.reports.pages import write_vouched_card
from privray.runtime.errors import InputError
from privray.runtime.locations import copy_file, locate, written_here
from privray.runtime.storage import files_under, output_path, require_free
from privray.workflows import verify
from privray.workflows.command_options import SealOptions, VerifyOptions


def run(options: SealOptions) -> dict[str, Any]:
    folder, out, model = locate(options.from_), output_path(options.out), find_model(options.model)
    if (source := read_receipt(folder)).kind in (Kind.ERASURE, Kind.UNFINISHED_RUN, Kind.FEDERATED_RUN):
        raise InputError(f"--from should be a release, a synthetic set or a finished run, and {folder} is none of them")
    if has_receipt(model.folder):
        raise InputError(f"{model.name} has a receipt already, which a new one would hide")
    if {folder, model.folder} & set(out.parents):
        raise InputError(f"--out {out} is inside the model or --from; name a folder beside them")
    base = find_model(options.base) if options.base else model.base
    with writing(out):
        if problems := verify.run(VerifyOptions.parse(folder=str(folder), ledger=options.ledger))["problems"]:
            raise InputError(f"{folder} fails `privray verify`, so nothing is sealed: {problems[0]}")
        receipt = vouched_receipt(source, model, base, options.by or getpass.getuser(), options.ledger)
        require_free(out)
        sign = signer_after(folder, options.ledger, out)

        def write(stage: Path) -> Receipt:
            with written_here(stage / "model") as copy:
                copy.mkdir(exist_ok=True)
                # A trainer leaves checkpoints and logs in folders beside the weights, and those may hold anything.
                for name in (name for name in files_under(model.folder) if "/" not in name):
                    copy_file(model.folder / name, copy / name)
                write_vouched_card(copy, receipt)
            receipt.seal(stage / "model", sign=sign)
            return receipt

        publish(out, write, sign)
    return summary(out, read_receipt(out)) | {"model": str(out / "model"), "parent": str(folder)}
