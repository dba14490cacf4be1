"""The receipt: what a folder's guarantee is, what was paid for it, and which files it covers.

This is a stored format. A field never changes meaning, and a new one is optional.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from privray.privacy.facts import Facts, Holders, ModelName, Training
from privray.privacy.guarantee import Guarantee, Unit, as_typed, totals_by_unit
from privray.runtime.errors import InputError, require_readable
from privray.runtime.storage import file_digests, files_under, is_partial, write_atomically

_PREFIX = "ed25519:"
PUBLIC_KEY = re.compile(_PREFIX + "[0-9a-f]{64}")


@dataclass(frozen=True)
class Signature:
    public_key: str
    value: str

    def covers(self, receipt: dict[str, Any]) -> bool:
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.public_key.removeprefix(_PREFIX)))
            key.verify(bytes.fromhex(self.value), _message(receipt))
        except (InvalidSignature, ValueError):
            return False
        return True


class SigningKey:
    def __init__(self, secret: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
        self.public = _PREFIX + self._key.public_key().public_bytes_raw().hex()

    def sign(self, receipt: dict[str, Any]) -> Signature:
        return Signature(self.public, self._key.sign(_message(receipt)).hex())


def _message(receipt: dict[str, Any]) -> bytes:
    signed = {name: value for name, value in receipt.items() if name != "signature"}
    return b"privray receipt\n" + json.dumps(signed, sort_keys=True, separators=(",", ":")).encode()


FORMAT_VERSION = 1
RECEIPT = "receipt.json"
# The mechanism of a model whose charges are in its silos' ledgers.
FEDERATED = "federated"
# The mechanism of a release of votes.
RANDOMIZED_RESPONSE = "randomized-response"
# The mechanisms of rewards: DPPrefSyn's, and a reward model's scores of public text.
DPPREFSYN, BY_REWARD_MODEL = "dpprefsyn", "reward-model"
# The mechanism of a model that someone else's trainer made from what PrivRay published.
TRAINED_ELSEWHERE = "trained-elsewhere"
UNNAMED_BASE = ModelName(name="a model that was not named", revision="unknown")
# These add no rows and no noise to their first parent's.
POST_PROCESSING = (BY_REWARD_MODEL, TRAINED_ELSEWHERE)
Plan = TypeVar("Plan")


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Cost(_Record):
    """A guarantee as JSON. Under unit `none` there is no ε."""

    unit: Unit
    epsilon: float | None
    delta: float | None

    @staticmethod
    def of(guarantee: Guarantee) -> "Cost":
        if guarantee.unit == Unit.NONE:
            return Cost(unit=Unit.NONE, epsilon=None, delta=None)
        return Cost(unit=guarantee.unit, epsilon=float(guarantee.epsilon), delta=float(guarantee.delta))

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(self.unit, as_typed(self.epsilon or 0), as_typed(self.delta or 0))


class Kind(Enum):
    """What a receipt is for. No stored field says so, so `Receipt.kind` works it out, and nothing else does."""

    VOTES = auto()
    MIXTURE = auto()
    # The data's own pairs, with votes that a private mechanism predicts, as under `central`.
    PREDICTED = auto()
    REWARDS = auto()
    SYNTHETIC = auto()
    UNFINISHED_RUN = auto()
    RUN = auto()
    FEDERATED_RUN = auto()
    ERASURE = auto()


class Paid(NamedTuple):
    """The charge that a receipt rests on."""

    account: str
    charge_id: str
    cost: Guarantee


class Claim(NamedTuple):
    mechanism: str
    guarantee: Guarantee
    facts: Facts
    protected: str
    not_protected: list[str]


class Receipt(Cost):
    format_version: int = FORMAT_VERSION
    created: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    mechanism: str
    account: str
    charge_id: str
    charged: Cost
    parameters: dict[str, Any]
    base_model: ModelName | None = None
    protected: str
    not_protected: list[str]
    parents: list["Receipt"] = []
    totals: list[Cost] = []
    files: dict[str, str] = {}
    signature: Signature | None = None

    @staticmethod
    def making(
        claim: Claim, paid: Paid, parents: Sequence["Receipt"] = (), base_model: ModelName | None = None
    ) -> "Receipt":
        return Receipt(
            **Cost.of(claim.guarantee).model_dump(),
            mechanism=claim.mechanism,
            account=paid.account,
            charge_id=paid.charge_id,
            charged=Cost.of(paid.cost),
            parameters=claim.facts.stored(),
            base_model=base_model,
            protected=claim.protected,
            not_protected=claim.not_protected,
            parents=list(parents),
        ).with_totals()

    @property
    def claim(self) -> Claim:
        return Claim(self.mechanism, self.guarantee, self.facts, self.protected, self.not_protected)

    @property
    def paid(self) -> Paid:
        return Paid(self.account, self.charge_id, self.charged.guarantee)

    @property
    def facts(self) -> Facts:
        return Facts.read(self.parameters)

    def with_facts(self, facts: Facts) -> "Receipt":
        return self.model_copy(update={"parameters": facts.stored()})

    def plan(self, plan_class: type[Plan]) -> Plan:
        """Read a mechanism's plan: a dataclass whose fields are `epsilon`, `delta` and some of the parameters."""
        return TypeAdapter(plan_class).validate_python(self.parameters | {"epsilon": self.epsilon, "delta": self.delta})

    @property
    def training(self) -> Training:
        if (training := self.facts.training) is None:
            raise InputError("this receipt is not that of a finished run")
        return training

    # A ledger holds receipts that others wrote, so the next five never fail on a parameter of the wrong type.
    @property
    def kind(self) -> Kind:
        if self.mechanism == FEDERATED:
            return Kind.FEDERATED_RUN
        if "erasure" in self.parameters and not self.parameters.get("pairs"):
            return Kind.ERASURE
        if self.base_model:
            return Kind.RUN
        if self.mechanism in (DPPREFSYN, BY_REWARD_MODEL):
            return Kind.SYNTHETIC if "synthesis" in self.parameters else Kind.REWARDS
        if self.mechanism == RANDOMIZED_RESPONSE:
            return Kind.MIXTURE if "releases" in self.parameters else Kind.VOTES
        return Kind.UNFINISHED_RUN if "steps" in self.parameters or self.unit == Unit.NONE else Kind.PREDICTED

    @property
    def edition(self) -> str:
        """The id of the charge that fixed its rows: an extension, or else the one that paid."""
        return str(self.parameters.get("edition") or self.charge_id)

    @property
    def erasure(self) -> Holders | None:
        return record if isinstance(record := self.parameters.get("erasure"), dict) else None

    @property
    def erasure_entry(self) -> str:
        """The ledger's id for its `erasure`. An edition of a noisy sum has an entry of its own beside that."""
        return str(self.parameters.get("erasure_entry") or self.edition)

    def own_entries(self) -> Iterator["Receipt"]:
        """Yield the receipts of its lineage that stand for rows. A mixture has none, nor has a reward's output."""
        own = (one for one in self.lineage() if one.mechanism not in POST_PROCESSING)
        return (one for one in own if not {"releases", "silos"} & set(one.parameters))

    def lineage(self) -> Iterator["Receipt"]:
        yield self
        for parent in self.parents:
            yield from parent.lineage()

    def lineage_totals(self) -> list[Cost]:
        """The sum of the lineage's charges, each counted once and each unit apart."""
        charges = {receipt.charge_id: receipt.charged.guarantee for receipt in self.lineage()}
        return [Cost.of(total) for total in totals_by_unit(list(charges.values()))]

    def as_parent(self) -> "Receipt":
        # A parent's digests stay behind, and so does the signature over them. With either, whoever holds
        # a derived release could test guesses at the parent's less noisy votes.
        return self.model_copy(update={"files": {}, "signature": None})

    @property
    def is_edition(self) -> bool:
        """Whether it is for flipped votes as they were paid for, and not derived from those or mixed with others."""
        return self.mechanism == RANDOMIZED_RESPONSE and not self.parents

    @property
    def is_private(self) -> bool:
        return all(entry.unit != Unit.NONE for entry in self.lineage())

    def with_totals(self) -> "Receipt":
        return self.model_copy(update={"totals": self.lineage_totals()})

    def seal(
        self,
        folder: Path,
        only: list[str] | None = None,
        sign: "Sign | None" = None,
        known: dict[str, str] | None = None,
    ) -> "Receipt":
        """Write this receipt into a folder, covering `only` those files, or else all that it holds.

        `known` has the digests of files that were read a moment ago, for a receipt in a folder inside this one.
        """
        names = [name for name in (files_under(folder) if only is None else only) if name != RECEIPT]
        digests = (known or {}) | file_digests(folder, [name for name in names if name not in (known or {})])
        files = {name: digests[name] for name in names}
        sealed = self.with_totals().model_copy(update={"files": files, "signature": None})
        if sign:
            sealed = sealed.model_copy(update={"signature": sign(json.loads(sealed.model_dump_json()))})
        else:
            # The ledger knows what it signed by its time, in seconds, so this cannot be taken for a signed twin.
            sealed = sealed.model_copy(update={"created": datetime.now(UTC).isoformat(timespec="microseconds")})
        write_atomically(folder / RECEIPT, sealed.model_dump_json(indent=2) + "\n")
        return sealed

    def file_problems(self, folder: Path, under: str = "") -> list[str]:
        """How the files whose names start with `under` differ from what was sealed."""
        problems = []
        present = set(files_under(folder))
        found = file_digests(folder, [name for name in self.files if name.startswith(under) and name in present])
        for name, digest in self.files.items():
            if not name.startswith(under):
                continue
            if name not in present:
                problems.append(f"{name} is missing")
            elif found[name] != digest:
                problems.append(f"{name} has changed")
        # Loaders take whatever these folders hold, so a file added there changes the artifact.
        loaded = ("pairs/", "model/", "reference/")
        covered = tuple(part for part in loaded if any(name.startswith(part) for name in self.files))
        for name in sorted(present - set(self.files) - {RECEIPT}):
            is_loaded = name.startswith(covered) or ("/" not in name and name.endswith(".safetensors"))
            if name.startswith(under) and is_loaded:
                problems.append(f"{name} is not on the receipt")
        return problems


Sign = Callable[[dict[str, Any]], Signature]


def has_receipt(folder: Path) -> bool:
    return (folder / RECEIPT).exists() and not is_partial(folder)


def read_receipt(folder: Path) -> Receipt:
    path = folder / RECEIPT
    if not has_receipt(folder):
        raise InputError(f"{folder} has no {RECEIPT}, so it is not a PrivRay release or run")
    try:
        receipt = Receipt.model_validate_json(path.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the file"
        raise InputError(f"{path} is not a valid receipt: {place}: {problem['msg']}") from None
    require_readable(path, receipt.format_version, FORMAT_VERSION)
    return receipt


def signing_key(folder: Path) -> str | None:
    """The public key whose signature the folder's receipt bears, or None if it is unsigned or was edited."""
    signature = read_receipt(folder).signature
    # The file as it stands, so that fields which this release does not know are covered too.
    is_intact = signature and signature.covers(json.loads((folder / RECEIPT).read_bytes()))
    return signature.public_key if signature and is_intact else None


def require_unedited(folder: Path) -> None:
    if read_receipt(folder).signature and not signing_key(folder):
        raise InputError(f"{folder} has a receipt that was changed after it was signed")
