"""The one way in which anything is published: pay if it is private, write it out of sight, seal it, and show it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from privray.artifacts.charging import Payer, Plan, Purchase
from privray.artifacts.specs import record_source
from privray.artifacts.vote_index import IndexSettings, index_people
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Keys
from privray.ledger.accounts import Charge
from privray.ledger.opening import open_ledger
from privray.privacy.coins import Coins
from privray.privacy.facts import Facts
from privray.privacy.receipt import Claim, Paid, Receipt, Sign, read_receipt, signing_key
from privray.runtime.arrays import load_array, save_array
from privray.runtime.console import say
from privray.runtime.errors import PrivRayError
from privray.runtime.home import charge_folder, owner_folder
from privray.runtime.storage import files_under, replaced, staged
from privray.synthesis.output import SHARDS

_QUESTIONS = "questions.npy"
# It is given what stands for the private data in a config, then the folder and its receipt.
Describe = Callable[[str, Path, Receipt], None]


@dataclass(frozen=True)
class PrivateInput:
    """Pairs, and how they were read. `digest` is their `inputs_digest`, if the output can be used again."""

    pairs: PrivatePairs
    locations: list[str]
    index_settings: IndexSettings
    has_names: bool
    digest: str | None = None

    def names_kept(self, folder: Path) -> AbstractContextManager[Path | None]:
        """Give the private folder for an edition's row ids and annotators, if the data has either."""
        return replaced(folder) if self.has_names else nullcontext()


class Payment(NamedTuple):
    """A committed charge, its coins, and the folder in which to write what they give."""

    charge: Charge
    coins: Coins
    stage: Path


class Draft(NamedTuple):
    """What a method has ready before the charge. `write` draws the noise, and gives what the receipt adds to the plan.

    That is its other facts, and what it does not protect. `bound_to` and `steps` are as in a `Purchase`.
    """

    write: Callable[[Payment], tuple[Facts, list[str]]]
    bound_to: str = ""
    steps: int | None = None


def publish(
    out: Path,
    write: Callable[[Path], Receipt],
    sign: Sign | None,
    describe: Callable[[Path, Receipt], None] | None = None,
) -> Receipt:
    """Make `out` appear whole, or not at all. `write` fills a folder, and `describe` adds its config and pages."""
    with staged(out) as stage:
        receipt = write(stage).with_totals()
        if describe:
            describe(stage, receipt)
        return seal(stage, receipt, sign)


def pay_and_publish(
    payer: Payer,
    source: PrivateInput,
    mechanism: str,
    plan: Plan,
    draft: Draft,
    coins: Coins | None,
    describe: Describe,
) -> Receipt:
    """Commit the charge, note in the owner's folder whom it holds, and publish what the draft then writes."""
    pairs = source.pairs
    with payer.paying(Purchase(mechanism, plan, pairs, draft.bound_to, draft.steps), coins) as (charge, coins):

        def write(stage: Path) -> Receipt:
            facts, limits = draft.write(Payment(charge, coins, stage))
            index_people(charge.id, pairs, source.index_settings)
            if pairs.rules.by_record:
                # Its rewards can rank responses to prompts that are then published.
                save_array(owner_folder("charges", charge.id) / _QUESTIONS, pairs.snapshot.question_keys)
            facts, limits = facts | Facts.read(plan.parameters()), limits + payer.other_charges(charge)
            claim = Claim(mechanism, plan.guarantee, facts, plan.protected(), limits)
            return Receipt.making(claim, Paid(charge.account, charge.id, charge.cost))

        reference = record_source(charge.id, source.locations, pairs, source.digest)
        return publish(payer.out, write, payer.sign, partial(describe, reference))


def private_questions(charge_id: str) -> Keys:
    """Give the hashes of the questions that a charge for records protects."""
    path = charge_folder(charge_id) / _QUESTIONS
    return load_array(path) if path.exists() else np.empty(0, np.uint64)


def seal(folder: Path, receipt: Receipt, sign: Sign | None) -> Receipt:
    """The receipt covers every file, but for the shards of a synthesis, which are work in progress."""
    return receipt.seal(folder, [name for name in files_under(folder) if not name.startswith(f"{SHARDS}/")], sign)


def signer_after(source: Path, location: str | None, out: Path) -> Sign | None:
    """Have the ledger sign what is made from `source`, if it signed that. Using a release needs no ledger."""
    key = signing_key(source)
    try:
        ledger = open_ledger(location, create=False)
        if key is None:
            reason = f"{source} bears no valid signature"
        elif key != ledger.public_key():
            reason = f"another ledger signed {source}"
        elif not ledger.may_spend(read_receipt(source).account):
            reason = "PRIVRAY_TOKEN may not spend on its account"
        else:
            return partial(ledger.sign, output=str(out))
    except PrivRayError as error:
        reason = str(error)
    say(f"The receipt is not signed: {reason}.")
    return None
