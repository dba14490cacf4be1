"""Pay for a run on private data: once, before any noise is drawn, however often the run is restarted."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from privray.data.selection import PrivatePairs
from privray.ledger.accounts import Charge, State
from privray.ledger.opening import AnyLedger
from privray.mechanisms.votes import MECHANISM
from privray.privacy.coins import Coins
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Sign
from privray.runtime.console import say
from privray.runtime.errors import BudgetError, InputError
from privray.runtime.storage import write_atomically
from privray.workflows.signing import signer


def data_digest(pairs: PrivatePairs) -> str:
    """Covers each position's text and true vote, so it never leaves the owner's folder."""
    digest = hashlib.sha256(pairs.snapshot.index.view("u1").data)
    digest.update(pairs.kept.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Payer:
    """`state` is the private folder of the run that writes `out`."""

    ledger: AnyLedger
    account: str | None
    out: Path
    state: Path

    @property
    def _pending(self) -> Path:
        return self.state / "pending.json"

    @property
    def sign(self) -> Sign:
        return signer(self.ledger, self.out)

    def precheck(self, cost: Guarantee) -> None:
        """Refuse before the data is read. An interrupted run may have paid already, so it is let through."""
        if not self.ledger.may_spend(self.account):
            wanted = f"account {self.account!r}" if self.account else "an uncapped account; name an --account"
            raise InputError(f"PRIVRAY_TOKEN may not spend on {wanted}")
        if self.account is not None:
            account = self.ledger.account(self.account)
            if not self._pending.exists():
                account.require_room(cost)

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
        binding = hashlib.sha256(repr((data_digest(pairs), cost, mechanism, plan, self.account)).encode())
        pending = json.loads(self._pending.read_text()) if self._pending.exists() else {}
        if pending.get("binding") != binding.hexdigest():
            pending = self._begin(binding.hexdigest(), coins)
        text_digest = pairs.snapshot.text_digest()

        def reserve() -> Charge:
            return self.ledger.reserve(
                cost,
                account=self.account,
                text_digest=text_digest,
                idempotency_key=pending["idempotency_key"],
                mechanism=mechanism,
                output=str(self.out),
                steps=steps,
            )

        try:
            charge = reserve()
            if charge.state == State.CANCELLED:
                pending = self._begin(binding.hexdigest(), coins)
                charge = reserve()
        except BudgetError:
            self._pending.unlink()
            raise
        if charge.state == State.COMMITTED:
            say("An interrupted run paid for this output already; finishing it at no new cost.")
        else:
            self._mention_earlier_release(text_digest)
            charge = self.ledger.commit(charge.id)
        self._announce(charge)
        yield charge, Coins(bytes.fromhex(pending["key"]))
        self._pending.unlink()

    def _begin(self, binding: str, coins: Coins | None) -> dict[str, str]:
        key = (coins or Coins()).key.hex()
        pending = {"binding": binding, "idempotency_key": secrets.token_hex(16), "key": key}
        write_atomically(self._pending, json.dumps({"format_version": 1, **pending}))
        return pending

    def _mention_earlier_release(self, text_digest: bytes) -> None:
        if releases := [c for c in self.ledger.charges_on(text_digest) if c.mechanism == MECHANISM]:
            last = releases[-1]
            say(
                f"This data was released before, to {last.output} at {last.cost} on account {last.account!r}. "
                "Training on that release is free; this run is charged in full."
            )

    def _announce(self, charge: Charge) -> None:
        account = self.ledger.account(charge.account)
        totals = " and ".join(
            "a run with no privacy" if total.unit == Unit.NONE else str(total) for total in account.totals()
        )
        standing = f"{account.spent()} of its cap of {account.cap}" if account.cap else f"{totals}, with no cap"
        verb = "Recorded a run with" if charge.cost.unit == Unit.NONE else "Charged"
        say(f"{verb} {charge.cost}. Account {account.name!r} now stands at {standing}.")
