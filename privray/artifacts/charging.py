"""Pay for a run on private data: once, before any noise is drawn, however often the run is restarted."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from privray.data.selection import PrivatePairs
from privray.data.snapshot import Mask, Snapshot, distinct
from privray.ledger.accounts import Charge, State
from privray.ledger.balances import Spending
from privray.ledger.datasets import SAMPLE_SIZE, Contents, DataSample
from privray.ledger.opening import AnyLedger
from privray.privacy.accounting import Gaussian, events_of
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Sign, has_receipt
from privray.privacy.risk import joint_total
from privray.runtime.console import say
from privray.runtime.errors import BudgetError, InputError
from privray.runtime.home import claim, owner_folder
from privray.runtime.locations import locate
from privray.runtime.locks import in_turn
from privray.runtime.storage import write_atomically

_PENDING, _PENDING_VERSION = "pending.json", 2
_ALL = slice(None)


def data_digest(pairs: PrivatePairs) -> str:
    """Covers each position's text and true vote, so it never leaves the owner's folder."""
    digest = hashlib.sha256(pairs.snapshot.index.view("u1").data)
    digest.update(pairs.kept.tobytes())
    return digest.hexdigest()


def sample_of(snapshot: Snapshot, rows: Mask | slice = _ALL) -> DataSample:
    keys = distinct(snapshot.sample_keys[rows])
    return DataSample(len(keys), [f"{key:016x}" for key in keys[:SAMPLE_SIZE].tolist()])


def contents_of(snapshot: Snapshot, rows: Mask | slice = _ALL) -> Contents:
    people = distinct(snapshot.keys["person"][rows])
    return Contents(distinct(snapshot.keys["responses"][rows]), people[people != 0])


def earlier_charges(
    ledger: AnyLedger, snapshot: Snapshot, rows: Mask | None = None, *, with_people: bool = False, latest: bool = True
) -> list[Charge]:
    """Find the charges that paid for any of the snapshot's rows, or of these `rows` of it."""
    contents = contents_of(snapshot, _ALL if rows is None else rows)
    digest = snapshot.text_digest if rows is None else b"some rows"
    sample = sample_of(snapshot, _ALL if rows is None else rows)
    return ledger.charges_on(digest, sample, contents if with_people else Contents(contents.rows), latest=latest)


@contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Hold `out` against other runs, and yield its private folder.

    A key and its release together give the true votes. So this first deletes any key that a kill left behind.
    """
    with claim(out) as state:
        for pending in owner_folder("runs").glob(f"*/{_PENDING}"):
            with suppress(OSError, InputError):
                if (place := out if pending.parent == state else _read(pending).get("out")) and has_receipt(
                    locate(str(place))
                ):
                    pending.unlink()
        yield state


def data_in_turn(snapshot: Snapshot) -> AbstractContextManager[None]:
    """Have runs on the same data take turns, so that the later ones find what the first has paid for."""
    return in_turn(owner_folder("locks") / hashlib.sha256(snapshot.text_digest).hexdigest()[:32])


def _read(pending: Path) -> dict[str, Any]:
    """A damaged record cannot be replayed, so the run pays again."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(pending.read_bytes())
    return {}


class Plan(Protocol):
    """The one frozen description that both a mechanism's noise and its receipt are made from.

    If it draws Gaussian noise, it lists that as `events` too. `parameters` must hold all that the noise depends on.
    """

    @property
    def guarantee(self) -> Guarantee: ...

    def parameters(self) -> dict[str, Any]: ...

    def protected(self) -> str: ...


class Purchase(NamedTuple):
    """What a charge is for. `bound_to` names any input of the noisy step that neither the plan nor the pairs fix."""

    mechanism: str
    plan: Plan
    pairs: PrivatePairs
    bound_to: str = ""
    steps: int | None = None


# Version 1 of `pending.json` bound a charge to this spelling of its plan.
_VOTES = "VotePlan(epsilon={epsilon}, max_per_annotator={max_per_annotator}, ties={ties!r}, by_collector={collected})"
_COEFFICIENTS = f"CoefficientPlan(mechanism={{mechanism!r}}, votes={_VOTES}, visits={{visits}}, steps={{steps}})"
_FIRST_SPELLINGS = {
    "randomized-response": _VOTES,
    "duchi": _COEFFICIENTS,
    "piecewise": _COEFFICIENTS,
    "dp-sgd": "DpSgdPlan(epsilon={epsilon}, delta={delta}, noise_multiplier={noise_multiplier}, sampling_rate="
    "{sampling_rate}, steps={steps}, clip_norm={clip_norm}, records={records}, by_annotator={by_annotator})",
    "dpprefsyn": "(SynthesisPlan(epsilon={epsilon}, delta={delta}, recipe={recipe!r}, clusters={clusters}, "
    "records={records}, by_annotator={by_annotator}, sums={sums}), {bound_to!r})",
}


def _binding(purchase: Purchase, account: str | None, version: int = _PENDING_VERSION) -> str:
    mechanism, plan, pairs, bound_to, _ = purchase
    cost, values = plan.guarantee, plan.parameters()
    text = json.dumps(
        [data_digest(pairs), mechanism, vars(cost), values, bound_to, account], sort_keys=True, default=str
    )
    if version == 1:
        values |= {"epsilon": float(cost.epsilon), "delta": float(cost.delta), "collected": "randomized_by" in values}
        values["sums"] = {name: Gaussian(**event) for name, event in values.get("sums", {}).items()}
        spelt = _FIRST_SPELLINGS.get(mechanism, "None").format(mechanism=mechanism, bound_to=bound_to, **values)
        text = f"({data_digest(pairs)!r}, {cost!r}, {mechanism!r}, {spelt}, {account!r})"
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Payer:
    """`state` is the private folder of the run that writes `out`."""

    ledger: AnyLedger
    account: str | None
    out: Path
    state: Path

    @property
    def _pending(self) -> Path:
        return self.state / _PENDING

    @property
    def sign(self) -> Sign:
        return partial(self.ledger.sign, output=str(self.out))

    def require_room(self, cost: Guarantee, plan: object = None) -> None:
        """Refuse before the slow work. An interrupted run may have paid already, so it is let through.

        Without its `plan`, a run's noise is not known yet, and `cost` is the least that it can be.
        """
        if self.account is None or self._pending.exists():
            return
        balance = self.ledger.balance(self.account)
        if plan is None:
            balance.require_chance(cost)
        else:
            balance.after(Spending(cost, events_of(plan)))

    def precheck(self, cost: Guarantee, *, may_be_free: bool) -> None:
        """Refuse before the data is read. A run that `may_be_free` needs no room, if its account has paid for any."""
        if not self.ledger.may_spend(self.account):
            wanted = f"account {self.account!r}" if self.account else "an uncapped account; name an --account"
            raise InputError(f"PRIVRAY_TOKEN may not spend on {wanted}")
        has_paid = self.account is not None and self.ledger.balance(self.account).tally.committed
        if not (may_be_free and has_paid):
            self.require_room(cost)

    def may_be_finishing(self, charges: list[Charge]) -> bool:
        """Say whether a run for this very output paid one of these charges, and was killed before it published."""
        return self._pending.exists() and any(charge.output == str(self.out) for charge in charges)

    def would_replay(self, purchase: Purchase) -> bool:
        """Say whether an interrupted run left its key for this very purchase."""
        pending = _read(self._pending)
        return bool(pending) and pending.get("binding") == _binding(purchase, self.account, pending["format_version"])

    @contextmanager
    def paying(self, purchase: Purchase, coins: Coins | None = None) -> Iterator[tuple[Charge, Coins]]:
        """Commit a charge and hand out its coins. The block must publish the output.

        Until it has, the key stays in the owner's folder. A rerun replays it, free, only for the very
        same votes and plan, and so writes the very same output. Anything else gets a new key and pays.
        """
        mechanism, plan, pairs, _, steps = purchase
        pending = _read(self._pending) if self.would_replay(purchase) else self._begin(purchase, coins)
        text_digest, sample = pairs.snapshot.text_digest, sample_of(pairs.snapshot)
        self.ledger.list_data(contents_of(pairs.snapshot), text_digest=text_digest)

        def reserve() -> Charge:
            return self.ledger.reserve(
                plan.guarantee,
                account=self.account,
                text_digest=text_digest,
                idempotency_key=pending["idempotency_key"],
                mechanism=mechanism,
                output=str(self.out),
                steps=steps,
                sample=sample,
                events=events_of(plan),
            )

        try:
            charge = reserve()
            if charge.state == State.CANCELLED:
                pending = self._begin(purchase, coins)
                charge = reserve()
        except BudgetError as error:
            self._pending.unlink()
            raise error if self.account else BudgetError(f"this data is known to the ledger, and {error}") from None
        if charge.state == State.COMMITTED:
            say("An interrupted run paid for this output already; finishing it at no new cost.")
        else:
            charge = self.ledger.commit(charge.id)
        self._announce(charge)
        yield charge, Coins(bytes.fromhex(pending["key"]))
        # A method may have kept its features beside the key, for a rerun to replay the noise on.
        for path in (self._pending, *self.state.glob("features-*")):
            path.unlink(missing_ok=True)

    def _begin(self, purchase: Purchase, coins: Coins | None) -> dict[str, str]:
        key, binding = (coins or Coins()).key.hex(), _binding(purchase, self.account)
        pending = {"binding": binding, "idempotency_key": secrets.token_hex(16), "key": key, "out": str(self.out)}
        write_atomically(self._pending, json.dumps({"format_version": _PENDING_VERSION, **pending}))
        return pending

    def other_charges(self, charge: Charge) -> list[str]:
        """Say, for a receipt's limits, what else has been paid for on some of the same data."""
        beside = [one.cost for one in self.ledger.charges_beside(charge.id) if one.number != charge.number]
        private = [cost for cost in beside if cost.unit != Unit.NONE]
        if not private or charge.cost.unit == Unit.NONE:
            return []
        total = joint_total([charge.cost, *private], charge.cost.unit) or charge.cost
        say(f"Some of this data was paid for before. With this run, it stands at {total} in all.")
        return [f"What earlier runs on the same data gave away. Together with them, this comes to {total}."]

    def _announce(self, charge: Charge) -> None:
        balance = self.ledger.balance(charge.account)
        verb = "Recorded a run with" if charge.cost.unit == Unit.NONE else "Charged"
        room = f" {balance.room_for(charge.spending):,} more like it would fit." if balance.terms.order else ""
        say(f"{verb} {charge.cost}. Account {balance.name!r} now stands at {balance}.{room}")
