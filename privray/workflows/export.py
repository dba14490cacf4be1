"""`privray export` and `privray seal`: copy a model into a folder of its own, under a receipt that names its source."""

import getpass
from pathlib import Path
from typing import Any

from privray.artifacts.charging import writing
from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import require_own_base, vouched_receipt
from privray.artifacts.publishing import publish, signer_after
from privray.artifacts.releases import summary
from privray.models.source import ModelSource, find_model
from privray.privacy.facts import Export, Facts
from privray.privacy.receipt import Kind, Receipt, has_receipt, read_receipt
from privray.reports.pages import write_model_card, write_vouched_card
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.locations import copy_file, locate, written_here
from privray.runtime.storage import copy_folder, files_under, output_path, require_free
from privray.training.progress import read_metrics
from privray.workflows import verify
from privray.workflows.command_options import ExportOptions, SealOptions


def export(options: ExportOptions) -> dict[str, Any]:
    folder, out = locate(options.run), output_path(options.out)
    parent = read_receipt(folder)
    if parent.base_model is None:
        raise InputError(f"{folder} holds no finished model; give the --out of `privray align` or `fit-reward`")
    if folder in out.parents:
        raise InputError(f"--out {out} is inside the run, whose receipt covers its files; name a folder beside it")
    with writing(out):
        verify.require_verified(folder, "it is not exported", options.ledger)
        require_nobody_forgotten(folder, [parent], options.ledger)
        require_own_base(source := find_model(str(folder)), parent, folder)
        # Servers load a model in bf16, and rounding to the nearest would undo most of a short run.
        precision = options.precision or "bf16"
        about = Export(run=str(folder), revision=source.revision, precision=precision, kept_in_bf16=None)
        done = read_receipt(out).facts.export if has_receipt(out) else None
        if done and done.model_copy(update={"kept_in_bf16": None}) == about:
            say(f"The export in {out} is finished already.")
        else:
            require_free(out)
            _publish(folder, source, about, out, options.ledger)
    receipt = read_receipt(out)
    kept = receipt.facts.export and receipt.facts.export.kept_in_bf16
    return summary(out, receipt) | {"model": str(out / "model"), "parent": str(folder), "kept_in_bf16": kept}


def _publish(folder: Path, source: ModelSource, about: Export, out: Path, ledger: str | None) -> None:
    parent, sign = read_receipt(folder), signer_after(folder, ledger, out)
    metrics = read_metrics(folder / "metrics.jsonl") if "metrics.jsonl" in parent.files else []

    def write(stage: Path) -> Receipt:
        with written_here(stage / "model") as model:
            export = about.model_copy(update={"kept_in_bf16": _write_model(source, about.precision, model)})
            # Merging is post-processing, so the claim is the run's. Its method's checks read the first parents.
            claim = parent.claim._replace(facts=parent.facts | Facts(export=export))
            receipt = Receipt.making(claim, parent.paid, [*parent.parents, parent.as_parent()], parent.base_model)
            # The card takes a model with no steps for the reference.
            steps = metrics or ([] if source.place.name == "reference" else [{}])
            write_model_card(model, receipt, steps, source.weights.name, source.licence)
        # `evaluate` and `serve` measure a reward against it.
        if any(name.startswith("reference/") for name in parent.files):
            copy_folder(folder / "reference", stage / "reference")
        receipt.seal(stage / "model", sign=sign)
        return receipt

    publish(out, write, sign)


def _write_model(source: ModelSource, precision: str, folder: Path) -> float | None:
    folder.mkdir(exist_ok=True)
    # Importing torch takes seconds, so it waits until the quick checks have passed.
    from privray.models.merging import merge, round_to_bf16

    if source.base is not None:
        return round(merge(source, precision, folder), 3)
    copy_folder(source.folder, folder)
    if precision == "bf16":
        round_to_bf16(folder)
    return None


def seal(options: SealOptions) -> dict[str, Any]:
    folder, out, model = locate(options.from_), output_path(options.out), find_model(options.model)
    if (source := read_receipt(folder)).kind in (Kind.ERASURE, Kind.UNFINISHED_RUN, Kind.FEDERATED_RUN):
        raise InputError(f"--from should be a release, a synthetic set or a finished run, and {folder} is none of them")
    if has_receipt(model.folder):
        raise InputError(f"{model.name} has a receipt already, which a new one would hide")
    if {folder, model.folder} & set(out.parents):
        raise InputError(f"--out {out} is inside the model or --from; name a folder beside them")
    base = find_model(options.base) if options.base else model.base
    with writing(out):
        verify.require_verified(folder, "nothing is sealed", options.ledger)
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
