"""The receipt of a model that PrivRay did not train. It rests on the word of whoever asks for it."""

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import inherited_limits, inherited_receipts
from privray.models.source import ModelSource
from privray.privacy.facts import Facts, ModelName
from privray.privacy.receipt import TRAINED_ELSEWHERE, UNNAMED_BASE, Claim, Receipt


def vouched_receipt(
    source: Receipt, model: ModelSource | None, base: ModelSource | None, voucher: str, ledger: str | None
) -> Receipt:
    """Training on what `source` covers is post-processing, so the guarantee and the charge are the source's.

    What the model's own files say of their past counts too, whichever `base` the trainer names.
    """
    inherited: list[Receipt] = []
    for ancestor in filter(None, (model, base)):
        inherited += [receipt for receipt in inherited_receipts(ancestor) if receipt not in inherited]
    require_nobody_forgotten("what the model was trained from", [source, *inherited], ledger)
    word = (
        "Any other data that the training saw: PrivRay did not run it, and takes the trainer's word. "
        f"That word was given by {voucher}."
    )
    limits = [word, *source.not_protected, *inherited_limits(inherited, "base model", base)]
    if base is None:
        limits.append("Whatever the model knew before this training, since its base was not named.")
    claim = Claim(TRAINED_ELSEWHERE, source.guarantee, Facts(vouched_by=voucher), source.protected, limits)
    name = ModelName(name=base.name, revision=base.revision) if base else UNNAMED_BASE
    return Receipt.making(claim, source.paid, [source.as_parent(), *inherited], name)
