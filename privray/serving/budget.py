"""The budget service's routes: the ledger's own methods, behind roles."""

import base64
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, ConfigDict, Field, model_validator

from privray.ledger.accounts import UNSEEN_ACCOUNT, Charge, MissingError
from privray.ledger.balances import cap_of
from privray.ledger.datasets import SAMPLE_SIZE, Contents, DataSample
from privray.ledger.history import as_csv
from privray.ledger.names import Name, Purpose, printable, require_accounts_suit
from privray.ledger.store import UNKNOWN_DATA, Ledger
from privray.ledger.tokens import Role, Token
from privray.privacy.accounting import Gaussian
from privray.privacy.guarantee import Unit
from privray.privacy.receipt import FEDERATED, Cost, Receipt
from privray.runtime.errors import InputError
from privray.serving.web import ANYONE, ERRORS, READER, Admin, Anyone, ApiError, Spender

router = APIRouter(prefix="/budget", tags=["budget"], responses=ERRORS)
Json = dict[str, Any]
Digest = Annotated[str, Field(pattern="^([0-9a-f]{2}){1,64}$", description="of the data's text; stored only keyed")]
# PostgreSQL's text cannot hold a NUL.
Place = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]
Steps = Annotated[int, Field(ge=0, lt=2**31)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NewAccount(_Body):
    name: Name
    unit: Literal["vote", "record", "annotator-votes", "annotator-records"]
    epsilon: float = Field(gt=0, le=1e6, strict=True, description="the cap, which is final")
    delta: float | None = Field(None, ge=0, lt=1, strict=True, description="default: 0, or 0.0001 for records")
    composition: Literal["sum", "renyi"] = Field("sum", description="plain sums of ε and δ, or a Rényi filter")
    purpose: Purpose | None = None


class Sample(_Body):
    """The smallest hashes of the data's rows, by which data that was not listed is known again. Stored only keyed."""

    size: Steps
    hashes: list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]] = Field(max_length=SAMPLE_SIZE)


def _sample(given: Sample | None) -> DataSample | None:
    return DataSample(given.size, given.hashes) if given else None


class Event(_Body):
    """`steps` sums, each over a Poisson sample, with Gaussian noise of `noise_multiplier` times their sensitivity."""

    noise_multiplier: float = Field(gt=0, le=1e9, strict=True)
    sampling_rate: float = Field(1.0, ge=1e-12, le=1, strict=True)
    steps: Steps = Field(1, gt=0, strict=True)


class NewCharge(_Body):
    unit: Unit
    epsilon: float | None = Field(gt=0, le=1e6, strict=True, description="null under the unit none")
    delta: float | None = Field(0, ge=0, lt=1, strict=True)
    idempotency_key: Name = Field(description="repeating it gives the same charge")
    extends: Name | None = Field(None, description="a committed charge for votes, which this one adds nothing to")
    mechanism: Name = "external"
    out: Place = ""
    steps: Steps | None = Field(None, description="how many steps may be leased")
    text_digest: Digest | None = None
    sample: Sample | None = None
    events: list[Event] = Field([], max_length=16, description="must give ε and δ; a Rényi account needs them if δ > 0")

    @model_validator(mode="after")
    def _private_charges_have_an_epsilon(self) -> Self:
        if self.epsilon is None and self.unit != Unit.NONE:
            raise ValueError("epsilon is null only under the unit none")
        return self


class Lease(_Body):
    idempotency_key: Name
    up_to: Steps = 2**31 - 1


Hashes = Annotated[
    str,
    Field(
        pattern="^([A-Za-z0-9+/]{32})*([A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==)?$",
        description="64-bit hashes, end to end, in base64; stored only keyed",
    ),
]


class _WithContents(_Body):
    rows: Hashes = ""
    people: Hashes = ""

    def contents(self) -> Contents:
        return Contents(*(np.frombuffer(base64.b64decode(hashes), "<u8") for hashes in (self.rows, self.people)))


class Data(_WithContents):
    text_digest: Digest | None = None
    extends: Name | None = Field(None, description="in place of a digest, the charge whose extension read these")


class Search(_WithContents):
    text_digest: Digest
    sample: Sample | None = None
    any_row: bool = Field(False, description="list the charges of accounts that the token cannot see too")
    latest: bool = Field(False, description="give only the last charge of each account and mechanism on each data set")


class ToSign(_Body):
    receipt: Json
    out: Place


class NewToken(_Body):
    name: Name
    role: Role
    accounts: list[Name] = Field([], max_length=1000)

    @model_validator(mode="after")
    def _only_spenders_have_accounts(self) -> Self:
        require_accounts_suit(self.role, self.accounts)
        return self


async def _ledger(request: Request) -> Ledger:
    return request.app.state.ledger.acting_as(request.scope["token"])


Books = Annotated[Ledger, Depends(_ledger)]
Named = Annotated[Name, Path()]


def _require(allowed: bool, token: Token, what: str) -> None:
    if not allowed:
        raise ApiError(403, "forbidden", f"token {token.name!r} may not {what}")


def _charge(ledger: Ledger, token: Token, charge_id: str, *, to_change: bool = False) -> Charge:
    charge = ledger.charge(charge_id)
    if charge is None or not (to_change or token.sees(charge.account)):
        raise MissingError(f"the ledger has no charge {charge_id}")
    _require(not to_change or token.may_spend(charge.account), token, "spend on this charge's account")
    return charge


@router.get("/accounts")
def list_accounts(token: Anyone, ledger: Books) -> Json:
    """List the accounts that the token may see, with their charges."""
    return {"accounts": [account.as_json() for account in ledger.accounts() if token.sees(account.name)]}


@router.post("/accounts", status_code=201)
def create_account(_: Admin, body: NewAccount, ledger: Books) -> Json:
    """Open an account. Its cap can never be raised."""
    cap = cap_of(body.unit, body.epsilon, body.delta)
    return ledger.create_account(body.name, cap, body.composition, body.purpose).as_json()


@router.get("/balances")
def list_balances(token: Anyone, ledger: Books) -> Json:
    """List each account's terms and running totals, as exact decimal strings, without its charges."""
    return {"balances": [balance.as_json() for balance in ledger.balances() if token.sees(balance.name)]}


@router.get("/balances/{name:path}")
def show_balance(token: Anyone, name: Named, ledger: Books) -> Json:
    """Show one account's terms and running totals."""
    _require(token.sees(name), token, f"see account {name!r}")
    return ledger.balance(name).as_json()


@router.get("/accounts/{name:path}")
def show_account(token: Anyone, name: Named, ledger: Books) -> Json:
    """Show one account, with its charges."""
    _require(token.sees(name), token, f"see account {name!r}")
    return ledger.account(name).as_json()


@router.post("/accounts/{name:path}/charges", status_code=201)
def reserve(token: Spender, name: Named, body: NewCharge, ledger: Books) -> Json:
    """Reserve an amount against the cap, or answer 409 if it does not fit. Commit it before drawing noise."""
    _require(token.may_spend(name), token, f"spend on account {name!r}")
    return _reserve(ledger, name, body)


@router.post("/charges", status_code=201)
def reserve_uncapped(_: Admin, body: NewCharge, ledger: Books) -> Json:
    """Reserve an amount on the account that has paid for any of this data, or else on a new one with no cap."""
    if body.text_digest is None:
        raise ApiError(400, "invalid_request", "text_digest: a charge with no account needs one", "text_digest")
    return _reserve(ledger, None, body)


def _reserve(ledger: Ledger, account: str | None, body: NewCharge) -> Json:
    is_private = body.unit != Unit.NONE
    cost = Cost(unit=body.unit, epsilon=body.epsilon if is_private else None, delta=body.delta if is_private else None)
    digest = bytes.fromhex(body.text_digest) if body.text_digest else UNKNOWN_DATA
    settings = body.model_dump(include={"idempotency_key", "mechanism", "steps", "extends"})
    settings["sample"] = _sample(body.sample) if body.text_digest else None
    settings["events"] = [Gaussian(**event.model_dump()) for event in body.events]
    return ledger.reserve(cost.guarantee, account=account, text_digest=digest, output=body.out, **settings).as_json()


@router.get("/charges/{id}")
def show_charge(token: Anyone, id: Named, ledger: Books) -> Json:
    """Show one charge, with the number of steps that it paid for."""
    return _charge(ledger, token, id).as_json() | {"steps": ledger.steps_paid(id)}


@router.get("/charges/{id}/extensions")
def list_extensions(token: Anyone, id: Named, ledger: Books) -> Json:
    """List the free charges that extend this one."""
    return {"charges": [charge.as_json() for charge in ledger.extensions(_charge(ledger, token, id).id)]}


@router.post("/charges/{id}/commit")
def commit(token: Spender, id: Named, ledger: Books) -> Json:
    """Commit a reservation. This cannot be undone."""
    return ledger.commit(_charge(ledger, token, id, to_change=True).id).as_json()


@router.post("/charges/{id}/cancel")
def cancel(token: Spender, id: Named, ledger: Books) -> Json:
    """Free a reservation, or answer 409 if it was committed."""
    return ledger.cancel(_charge(ledger, token, id, to_change=True).id).as_json()


@router.post("/charges/{id}/leases")
def lease_step(token: Spender, id: Named, body: Lease, ledger: Books) -> Json:
    """Spend a committed charge's next step. `step` is its number, or null if none is left."""
    return {"step": ledger.lease_step(_charge(ledger, token, id, to_change=True).id, body.up_to, body.idempotency_key)}


@router.post("/data")
def list_data(token: Spender, body: Data, ledger: Books) -> Json:
    """Note some rows and people of the data that is about to be paid for. Repeat it for more."""
    if (body.text_digest is None) == (body.extends is None):
        raise ApiError(400, "invalid_request", "text_digest: give either this or extends", "text_digest")
    if body.extends:
        _charge(ledger, token, body.extends, to_change=True)
    ledger.list_data(body.contents(), text_digest=bytes.fromhex(body.text_digest or ""), extends=body.extends)
    return {}


@router.post("/searches")
def find_charges(token: Spender, body: Search, ledger: Books) -> Json:
    """Find committed charges on data that shares a row or a person, among the token's accounts.

    With `any_row`, charges on other accounts are listed too, without their names.
    """
    digest = bytes.fromhex(body.text_digest)
    found = ledger.charges_on(digest, _sample(body.sample), body.contents(), latest=body.latest)
    return _unnamed_unless_seen([charge for charge in found if body.any_row or token.sees(charge.account)], token)


@router.get("/charges/{id}/beside")
def list_charges_beside(token: Anyone, id: Named, ledger: Books) -> Json:
    """List the charges that share a row with this one, or a person and its account. Together they are its total."""
    return _unnamed_unless_seen(ledger.charges_beside(_charge(ledger, token, id).id), token)


def _unnamed_unless_seen(charges: list[Charge], token: Token) -> Json:
    unnamed: Json = {"id": "", "account": UNSEEN_ACCOUNT, "output": "", "extends": None}
    return {"charges": [(one if token.sees(one.account) else replace(one, **unnamed)).as_json() for one in charges]}


@router.post("/signatures")
def sign_receipt(token: Spender, body: ToSign, ledger: Books) -> Json:
    """Sign a receipt that states its charge as the ledger has it or, for an admin, a federated model's."""
    try:
        receipt = Receipt.model_validate(body.receipt)
        printable(receipt.charge_id + receipt.mechanism)
        receipt.model_dump_json()
    except ValueError:
        raise InputError("receipt: this is not a valid receipt") from None
    if receipt.mechanism == FEDERATED:
        _require(token.may_spend(None), token, "have a federated model signed")
    else:
        _charge(ledger, token, receipt.charge_id, to_change=True)
    return asdict(ledger.sign(body.receipt, body.out))


@router.get("/receipts")
def list_receipts(token: Anyone, ledger: Books, charge: Annotated[Name | None, Query()] = None) -> Json:
    """List the signed receipts that draw on an account that the token may see, without their files' digests."""
    every = ledger.receipts(charge=charge) if charge else ledger.receipts()
    signed = (one for one in every if any(token.sees(entry.account) for entry in one[2].lineage()))
    return {"receipts": [{"number": n, "out": out, "receipt": r.model_dump(mode="json")} for n, out, r in signed]}


@router.get("/erasures")
def list_erasures(token: Anyone, ledger: Books) -> Json:
    """List the erasures on accounts that the token may see. `holders` names the releases that held the person."""
    seen = ((charge, holders) for charge, holders in ledger.erasures() if token.sees(charge.account))
    return {"erasures": [charge.as_json() | {"holders": holders} for charge, holders in seen]}


@router.get("/federated-places", dependencies=[READER])
def federated_places(ledger: Books) -> Json:
    """List the folders of the federated models that the ledger signed."""
    return {"places": ledger.federated_places()}


@router.get("/public-key", dependencies=[ANYONE])
def public_key(ledger: Books) -> Json:
    """Give the public key that checks this ledger's receipts."""
    return {"public_key": ledger.public_key()}


@router.get("/history", dependencies=[READER], responses={200: {"content": {"text/csv": {}}}})
def history(
    ledger: Books, account: Annotated[Name | None, Query()] = None, format: Literal["json", "csv"] = "json"
) -> Response:
    """List every event, oldest first. Amounts are exact decimal strings."""
    events = ledger.history(account)
    if format == "json":
        return JSONResponse({"events": events})
    return Response(as_csv(events).encode("utf-8-sig"), media_type="text/csv")


@router.get("/me")
async def own_token(token: Anyone) -> Token:
    """Show the name, role and accounts of the caller's token."""
    return token


@router.get("/tokens")
def list_tokens(_: Admin, ledger: Books) -> Json:
    """List the tokens, without their secrets."""
    return {"tokens": [asdict(token) for token in ledger.tokens()]}


@router.post("/tokens", status_code=201)
def create_token(_: Admin, body: NewToken, ledger: Books) -> Json:
    """Make a token. Its secret, under `token`, cannot be shown again."""
    token, secret = ledger.create_token(body.name, body.role, body.accounts)
    return asdict(token) | {"token": secret}


@router.delete("/tokens/{name:path}")
def revoke_token(_: Admin, name: Named, ledger: Books) -> Token:
    """Refuse a token from now on."""
    return ledger.revoke_token(name)
