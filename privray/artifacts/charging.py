"""Pay for a run on private data: once, before any noise is drawn, however often the run is restarted."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from privray.artifacts.signing import signer
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Mask, Snapshot, distinct
from privray.ledger.accounts import Charge, State
from privray.ledger.balances import Spending
from privray.ledger.datasets import SAMPLE_SIZE, Contents, DataSample
from privray.ledger.opening import AnyLedger
from privray.privacy.accounting import events_of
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

_PENDING = "pending.json"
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


def _read(pending: Path) -> dict[str, str]:
    """A damaged record cannot be replayed, so the run pays again."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(pending.read_bytes())
    return {}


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
        return signer(self.ledger, self.out)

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
        """Whether a run for this very output paid one of these charges, and was killed before it published."""
        return self._pending.exists() and any(charge.output == str(self.out) for charge in charges)

    def is_finishing(
        self, charges: list[Charge], pairs: PrivatePairs, cost: Guarantee, mechanism: str, plan: object
    ) -> bool:
        """As `may_be_finishing`, and `paying` would replay that run's coins."""
        return self.may_be_finishing(charges) and (
            _read(self._pending).get("binding") == self._binding(pairs, cost, mechanism, plan)
        )

    def _binding(self, pairs: PrivatePairs, cost: Guarantee, mechanism: str, plan: object) -> str:
        return hashlib.sha256(repr((data_digest(pairs), cost, mechanism, plan, self.account)).encode()).hexdigest()

    @contextmanager
    def paying(
        self,
        pairs: PrivatePairs,
        cost: Guarantee,
        mechanism: str,
        plan: object,
        coins: Coins | None = None,
        *,
        steps: int | None = None,
    ) -> Iterator[tuple[Charge, Coins]]:
        """Commit a charge and hand out its coins. The block must publish the output.

        Until it has, the key stays in the owner's folder. A rerun replays it, free, only for the very
        same votes and plan, and so writes the very same output. Anything else gets a new key and pays.
        """
        binding, pending = self._binding(pairs, cost, mechanism, plan), _read(self._pending)
        if pending.get("binding") != binding:
            pending = self._begin(binding, coins)
        text_digest, sample = pairs.snapshot.text_digest, sample_of(pairs.snapshot)
        self.ledger.list_data(contents_of(pairs.snapshot), text_digest=text_digest)

        def reserve() -> Charge:
            return self.ledger.reserve(
                cost,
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
                pending = self._begin(binding, coins)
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
        self._pending.unlink(missing_ok=True)

    def _begin(self, binding: str, coins: Coins | None) -> dict[str, str]:
        key = (coins or Coins()).key.hex()
        pending = {"binding": binding, "idempotency_key": secrets.token_hex(16), "key": key, "out": str(self.out)}
        write_atomically(self._pending, json.dumps({"format_version": 1, **pending}))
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
