"""The ledger behind the budget service. Without a clear answer a call fails, and its job draws no noise."""

import base64
import secrets
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from privray.ledger.accounts import Account, Charge, ConflictError, MissingError
from privray.ledger.balances import Balance
from privray.ledger.datasets import Contents, DataSample
from privray.ledger.tokens import Role, Token
from privray.privacy.facts import Holders
from privray.privacy.guarantee import Guarantee
from privray.privacy.receipt import Cost, Receipt, Signature
from privray.runtime.errors import BudgetError, InputError, PrivRayError, first_line

# Long enough for a replica, or the whole service, to start again.
PATIENCE_SECONDS = 120
_HASHES_A_CALL = 90_000


class UnavailableError(PrivRayError):
    """The call may or may not have taken effect. Repeating it is safe."""


class TokenError(InputError):
    """The service does not know the token."""


class RemoteLedger:
    """It has `Ledger`'s methods. A service that has never answered fails at once; one that has is waited for."""

    def __init__(self, location: str, token: str | None, *, patient: bool = False) -> None:
        self.location, self.token, self._patient = location.rstrip("/").removesuffix("/budget"), token, patient
        try:
            self._http = httpx.Client(base_url=f"{self.location}/budget/", timeout=httpx.Timeout(90, connect=10))
        except httpx.InvalidURL as error:
            raise InputError(f"--ledger is not a valid URL: {first_line(error)}") from None
        if self._http.base_url.userinfo:
            raise InputError("the budget service's URL takes no user or password; set PRIVRAY_TOKEN")

    def create_account(
        self, name: str, cap: Guarantee, composition: str = "sum", purpose: str | None = None
    ) -> Account:
        body = {"name": name, **Cost.of(cap).model_dump(mode="json"), "composition": composition, "purpose": purpose}
        return Account.from_json(self._send("POST", "accounts", json=body))

    def balance(self, name: str) -> Balance:
        return Balance.from_json(self._call("GET", f"balances/{_segment(name)}"))

    def balances(self) -> list[Balance]:
        return [Balance.from_json(balance) for balance in self._call("GET", "balances")["balances"]]

    def account(self, name: str) -> Account:
        return Account.from_json(self._call("GET", f"accounts/{_segment(name)}"))

    def accounts(self) -> list[Account]:
        return [Account.from_json(account) for account in self._call("GET", "accounts")["accounts"]]

    def charge(self, charge_id: str) -> Charge | None:
        try:
            return Charge.from_json(self._call("GET", f"charges/{_segment(charge_id)}"))
        except MissingError:
            return None

    def extensions(self, charge_id: str) -> list[Charge]:
        found = self._call("GET", f"charges/{_segment(charge_id)}/extensions")
        return [Charge.from_json(charge) for charge in found["charges"]]

    def list_data(self, contents: Contents, *, text_digest: bytes = b"", extends: str | None = None) -> None:
        name = {"extends": extends} if extends else {"text_digest": text_digest.hex()}
        for part in _in_parts(contents):
            self._call("POST", "data", json=name | part)

    def charges_on(
        self,
        text_digest: bytes,
        sample: DataSample | None = None,
        contents: Contents | None = None,
        *,
        latest: bool = False,
    ) -> list[Charge]:
        body = {"text_digest": text_digest.hex(), "sample": sample and vars(sample), "any_row": True, "latest": latest}
        answers = (self._call("POST", "searches", json=body | part) for part in _in_parts(contents or Contents()))
        found = {charge["number"]: charge for answer in answers for charge in answer["charges"]}
        return [Charge.from_json(found[number]) for number in sorted(found)]

    def charges_beside(self, charge_id: str) -> list[Charge]:
        found = self._call("GET", f"charges/{_segment(charge_id)}/beside")
        return [Charge.from_json(charge) for charge in found["charges"]]

    def reserve(self, cost: Guarantee, *, account: str | None, text_digest: bytes, output: str, **more: Any) -> Charge:
        body = Cost.of(cost).model_dump(mode="json") | {"text_digest": text_digest.hex(), "out": output, **more}
        body["sample"] = body.get("sample") and vars(body["sample"])
        body["events"] = [event._asdict() for event in more.get("events", ())]
        path = f"accounts/{_segment(account)}/charges" if account else "charges"
        return Charge.from_json(self._call("POST", path, json=body))

    def commit(self, charge_id: str) -> Charge:
        return Charge.from_json(self._call("POST", f"charges/{_segment(charge_id)}/commit"))

    def cancel(self, charge_id: str) -> Charge:
        return Charge.from_json(self._call("POST", f"charges/{_segment(charge_id)}/cancel"))

    def lease_step(self, charge_id: str, up_to: int, idempotency_key: str | None = None) -> int | None:
        body = {"up_to": up_to, "idempotency_key": idempotency_key or secrets.token_hex(16)}
        return self._call("POST", f"charges/{_segment(charge_id)}/leases", json=body)["step"]

    def steps_paid(self, charge_id: str) -> int | None:
        return self._call("GET", f"charges/{_segment(charge_id)}")["steps"]

    def public_key(self) -> str:
        return self._call("GET", "public-key")["public_key"]

    def may_spend(self, account: str | None) -> bool:
        return Token(**self._call("GET", "me")).may_spend(account)

    def sign(self, document: dict[str, Any], output: str) -> Signature:
        return Signature(**self._call("POST", "signatures", json={"receipt": document, "out": output}))

    def erasures(self) -> list[tuple[Charge, Holders | None]]:
        return [(Charge.from_json(one), one["holders"]) for one in self._call("GET", "erasures")["erasures"]]

    def receipts(self, **where: str) -> list[tuple[int, str, Receipt]]:
        found = self._call("GET", "receipts", params=where)["receipts"]
        return [(one["number"], one["out"], Receipt.model_validate(one["receipt"])) for one in found]

    def history(self, account: str | None = None) -> list[dict[str, Any]]:
        return self._call("GET", "history", params={"account": account} if account else {})["events"]

    def federated_places(self) -> list[str]:
        return self._call("GET", "federated-places")["places"]

    def create_token(self, name: str, role: Role, accounts: list[str]) -> tuple[Token, str]:
        made = self._send("POST", "tokens", json={"name": name, "role": role, "accounts": accounts})
        secret = made.pop("token")
        return Token(**made), secret

    def revoke_token(self, name: str) -> Token:
        return Token(**self._call("DELETE", f"tokens/{_segment(name)}"))

    def tokens(self) -> list[Token]:
        return [Token(**token) for token in self._call("GET", "tokens")["tokens"]]

    def identify(self, secret: str) -> Token | None:
        try:
            return Token(**self._send("GET", "me", secret))
        except TokenError:
            return None

    def _call(self, method: str, path: str, **request: Any) -> Any:
        """Call the service. The call may be repeated, so it must be idempotent."""
        retrying = Retrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_delay(PATIENCE_SECONDS if self._patient else 0),
            wait=wait_random_exponential(0.1, max=5),
            reraise=True,
        )
        return retrying(self._send, method, path, **request)

    def _send(self, method: str, path: str, token: str | None = None, **request: Any) -> Any:
        service, token = f"the budget service at {self.location}", token or self.token
        if not (token and token.isascii() and token.isprintable()):
            raise TokenError(f"{service} needs a token in PRIVRAY_TOKEN")
        try:
            answer = self._http.request(method, path, headers={"Authorization": f"Bearer {token}"}, **request)
        except httpx.TransportError as error:
            raise UnavailableError(f"{service} does not answer: {first_line(error)}") from None
        # While Serve starts, its proxy answers 404 in plain text.
        if answer.is_server_error or not answer.headers.get("content-type", "").startswith("application/json"):
            raise UnavailableError(f"{service} gave no usable answer (HTTP {answer.status_code})")
        self._patient, body = True, answer.json()
        if answer.is_success:
            return body
        problem = body.get("error") if isinstance(body, dict) else None
        if not isinstance(problem, dict) or problem.get("code") == "unknown_route":
            raise InputError(f"{self.location} is not a PrivRay budget service (HTTP {answer.status_code})")
        if answer.status_code in (401, 403):
            kind = TokenError if answer.status_code == 401 else InputError
            raise kind(f"{service} refuses PRIVRAY_TOKEN: {problem['message']}")
        kinds = {"budget_exceeded": BudgetError, "not_found": MissingError, "conflict": ConflictError}
        raise kinds.get(problem["code"], InputError)(problem["message"])


def _in_parts(contents: Contents) -> Iterator[dict[str, str]]:
    """Cut the hashes to fit the service's limit on a body."""
    for start in range(0, max(1, len(contents.rows), len(contents.people)), _HASHES_A_CALL):
        yield {
            kind: base64.b64encode(hashes[start : start + _HASHES_A_CALL].astype("<u8").tobytes()).decode()
            for kind, hashes in vars(contents).items()
        }


def _segment(name: str) -> str:
    # Dots too, or an account named ".." would leave the path.
    return quote(name, safe="").replace(".", "%2E")
