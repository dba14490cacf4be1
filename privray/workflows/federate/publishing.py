"""The coordinator's checks of the silos' receipts, and the model that it publishes under them."""

import json
from pathlib import Path
from typing import Any

from privray.artifacts.lineage import inherited_limits, inherited_receipts
from privray.artifacts.publishing import publish
from privray.artifacts.releases import summary
from privray.federated.rounds import Rounds
from privray.methods.checks import lineage_problems
from privray.models.source import ModelSource
from privray.privacy.facts import Facts, Silo, Training
from privray.privacy.guarantee import Unit, weakest
from privray.privacy.receipt import FEDERATED, Claim, ModelName, Receipt, Sign
from privray.reports.pages import write_model_card, write_run_pages
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.locations import make_folder, written_here

_PROTECTED = (
    "Each silo's data, as that silo's own receipt says, even if the coordinator and all the other silos collude. "
    "This ε is the weakest of theirs."
)
_LIMITS = [
    "A person, or a record, in several silos: they pay in each, so the silos' ε add up. The totals give that sum.",
    "Anything in a silo that did not train as its receipt says. Each silo's own ledger vouches for that.",
    "How long each silo's rounds took, which the coordinator and the network saw.",
]


def require_sound(document: Any) -> None:
    try:
        receipt = Receipt.model_validate(document)
    except ValueError:
        raise InputError("this is not a receipt") from None
    if problems := lineage_problems(receipt):
        raise InputError(f"this silo's receipt is not sound: {problems[0]}")
    if receipt.signature and not receipt.signature.covers(document):
        raise InputError("this silo's receipt was changed after it was signed")


def publish_model(rounds: Rounds, base: ModelSource, out: Path, sign: Sign) -> dict[str, Any]:
    from privray.federated.adapters import new_adapter, set_vector
    from privray.models.tokenizing import load_tokenizer

    if not any(rounds.state["history"]):
        raise PrivRayError("every round was given up, so there is no model; begin again with a new --out")
    receipt, (model, weights) = _receipt(rounds, base), new_adapter(base, rounds.terms.lora_rank)
    set_vector(weights, rounds.adapter())

    def write(stage: Path) -> Receipt:
        with written_here(stage / "model") as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
            load_tokenizer(base).save_pretrained(folder)
        for silo in receipt.facts.silos or ():
            make_folder(stage / "silos")
            (stage / "silos" / f"{silo}.json").write_text(json.dumps(rounds.state["receipts"][silo], indent=2) + "\n")
        steps = (
            {"step": n, "stage": "round", "silos": silos} for n, silos in enumerate(rounds.state["history"], start=1)
        )
        (stage / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
        write_model_card(stage / "model", receipt, [{}], base.name, base.licence)
        receipt.seal(stage / "model", sign=sign)
        write_run_pages(stage, receipt, [])
        return receipt

    return summary(out, publish(out, write, sign)) | {"model": str(out / "model"), "report": str(out / "report.html")}


def _receipt(rounds: Rounds, base: ModelSource) -> Receipt:
    terms, history, inherited = rounds.terms, rounds.state["history"], inherited_receipts(base)
    names = sorted({silo for silos in history for silo in silos})
    silos = [Receipt.model_validate(rounds.state["receipts"][name]).as_parent() for name in names]
    guarantee = weakest([silo.guarantee for silo in silos])
    about = {
        name: Silo(
            weight=terms.weights[name], rounds=sum(name in own for own in history), guarantee=str(silo.guarantee)
        )
        for name, silo in zip(names, silos, strict=True)
    }
    agreed = terms.model_dump(include={"lora_rank", "beta", "max_length", "rounds", "local_steps", "threshold"})
    facts = Facts(silos=about, training=Training(**agreed, sft=False, lora=True, precision="fp32"))
    protected = "Only the data of silos whose own receipts say so." if guarantee.unit == Unit.NONE else _PROTECTED
    limits = [*_LIMITS, *_by_silo(names, silos), *inherited_limits(inherited, "base model", base)]
    # There is no charge for the whole, so this names the first silo's.
    claim, model = (
        Claim(FEDERATED, guarantee, facts, protected, limits),
        ModelName(name=base.name, revision=base.revision),
    )
    return Receipt.making(claim, silos[0].paid, silos + inherited, model)


def _by_silo(names: list[str], silos: list[Receipt]) -> list[str]:
    limits: dict[str, list[str]] = {}
    for name, silo in zip(names, silos, strict=True):
        for limit in silo.not_protected:
            limits.setdefault(limit, []).append(name)
    return [f"In {', '.join(where)}: {limit}" for limit, where in limits.items()]
