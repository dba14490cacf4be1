"""`--method dpo`: a run on true votes, which is recorded in the ledger and claims nothing."""

from pathlib import Path

from privray.data.pair_files import PAIRS, write_pairs
from privray.data.selection import PrivatePairs
from privray.mechanisms.votes import break_ties
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Cost, Receipt
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.storage import staged
from privray.workflows import release
from privray.workflows.charging import Payer, data_digest
from privray.workflows.inputs import PrivateData
from privray.workflows.options import AlignOptions
from privray.workflows.specs import record_source, write_spec


def stage_true_votes(pairs: PrivatePairs, state: Path, temporary: Path) -> None:
    """`dpo` trains from the owner's scratch folder, so a resumed run reads the data again."""
    record, digest = state / "data.sha256", data_digest(pairs)
    if record.exists() and record.read_text() != digest:
        raise InputError("the data has changed since this run began, so it cannot be resumed")
    record.write_text(digest)
    # Nothing is claimed for these coins, and they must fall the same way on a resume.
    write_pairs(pairs, break_ties(pairs.snapshot.index["vote"], Coins(b"dpo")), temporary / PAIRS, None)


def publish_unprotected(data: PrivateData, pairs: PrivatePairs, options: AlignOptions, payer: Payer) -> None:
    release.report_selection(pairs)
    warn("--method dpo is not private: the model may give away any vote and any text.")
    cost = Guarantee(Unit.NONE)
    with payer.paying(pairs, cost, "dpo", None) as (charge, _), staged(payer.out) as stage:
        write_spec(stage, "align", options, record_source(charge.id, data, pairs))
        Receipt(
            **Cost.of(cost).model_dump(),
            mechanism="dpo",
            account=charge.account,
            charge_id=charge.id,
            charged=Cost.of(cost),
            parameters={"pairs": len(pairs)},
            protected="Nothing. This run is not private.",
            not_protected=["The votes, the prompts and the responses: the model and its metrics may reveal any."],
        ).seal(stage, sign=payer.sign)
