"""The budget service on a real server with two replicas."""

import json
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import privray
from privray import BudgetError, InputError, PrivRayError
from privray.privacy.receipt import Signature
from privray.serving.catalogue import BUDGET_APP, MODELS_APP
from tests.helpers import HELD_OUT, ROOT, files_holding, numbered, sentences
from tests.server import free_port


@pytest.fixture
def team(site):
    """A new account, whose name needs escaping, with a cap of 1; and a token of each role."""
    name = f"../a/b? #{uuid.uuid4().hex}"
    site.http.post(
        "/budget/accounts", json={"name": name, "unit": "vote", "epsilon": 1, "delta": 0.01}
    ).raise_for_status()
    tokens = {"admin": site.token}
    for role in ("read", "spend"):
        body = {"name": f"{role} {name}", "role": role, "accounts": [name] * (role == "spend")}
        tokens[role] = site.http.post("/budget/tokens", json=body).json()["token"]
    return name, tokens


def path_of(name):
    return "/budget/accounts/" + "".join(f"%{byte:02X}" for byte in name.encode())


def charge(epsilon, key=None):
    return {"unit": "vote", "epsilon": epsilon, "delta": 0, "idempotency_key": key or uuid.uuid4().hex}


def race(client, path, clients=64):
    """Each client tries for a tenth, and repeats its calls as a retry would. Gives the charges that it was told of."""

    def attempt(_):
        body = charge(0.1)
        first, again = (client.post(f"{path}/charges", json=body) for _ in range(2))
        assert first.status_code == again.status_code in (201, 409)
        if first.status_code == 409:
            return None
        assert first.json()["id"] == again.json()["id"]
        assert [client.post(f"/budget/charges/{first.json()['id']}/commit").status_code for _ in range(2)] == [200] * 2
        return first.json()["id"]

    with ThreadPoolExecutor(clients) as pool:
        return set(pool.map(attempt, range(clients))) - {None}


def test_ray_serve_has_the_models_beside_the_budget_service(site):
    # Ray Serve's own proxy answers this.
    assert site.http.get("/-/routes").json() == {"/": BUDGET_APP, "/v1": MODELS_APP}


def test_64_clients_racing_two_replicas_fill_the_cap_exactly(site, team):
    name, tokens = team
    won, account = race(site.client(tokens["spend"]), path_of(name)), site.http.get(path_of(name)).json()
    assert len(site.replicas("privray-budget")) == 2
    assert (len(won), account["spent_epsilon"]) == (10, 1) and won == {one["id"] for one in account["charges"]}
    assert site.metric("spent_epsilon", account=name) == site.metric("cap_epsilon", account=name) == 1


def test_each_route_refuses_a_missing_wrong_revoked_or_lesser_token(site, team):
    name, tokens = team
    revoked = site.http.post("/budget/tokens", json={"name": uuid.uuid4().hex, "role": "admin"}).json()
    assert site.client(revoked["token"]).get("/budget/me").status_code == 200
    site.http.delete(f"/budget/tokens/{revoked['name']}").raise_for_status()
    paths = site.client(None).get("/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods if path != "/healthz"]
    routes += [("GET", page) for page in ("/", "/account?name=x", "/receipt", "/sign-off", "/compare")]
    assert len(routes) > 25
    clients = {
        token: site.client(token) for token in (None, "wrong", revoked["token"], tokens["read"], tokens["spend"])
    }
    for method, path in routes:
        status = {
            token: one.request(method, re.sub("{.*}", "x", path), json={}).status_code for token, one in clients.items()
        }
        assert [status[token] for token in list(clients)[:3]] == [401] * 3, path
        is_admins = path.startswith("/budget/tokens") or (
            method == "POST" and path in ("/budget/accounts", "/budget/charges")
        )
        is_spending = method == "POST" and path.startswith("/budget")
        is_readers = not path.startswith("/budget") or path in ("/budget/history", "/budget/federated-places")
        assert (status[tokens["read"]] == 403) == (is_admins or is_spending), path
        is_anothers = path in ("/budget/accounts/{name}", "/budget/balances/{name}")
        assert (status[tokens["spend"]] == 403) == (is_admins or is_readers or is_anothers), path
    assert "help desk" not in site.client(None).get("/").text and name not in site.client(tokens["spend"]).get("/").text


def test_a_spender_cannot_raise_a_cap_undo_a_commit_or_touch_another_account(site, team):
    name, tokens = team
    spender, path = site.client(tokens["spend"]), path_of(name)
    paid = spender.post(f"{path}/charges", json=charge(1)).json()["id"]
    spender.post(f"/budget/charges/{paid}/commit").raise_for_status()
    assert spender.post(f"/budget/charges/{paid}/cancel").status_code == 409
    assert site.http.post("/budget/accounts", json={"name": name, "unit": "vote", "epsilon": 9}).status_code == 409
    for change, status in (
        ({"epsilon": -1}, 400),
        ({"epsilon": None}, 400),
        ({"delta": -0.1}, 400),
        ({"unit": "none"}, 409),
        ({"epsilon": 1e-300}, 409),
        ({"epsilon": 2, "extends": paid}, 409),
        ({"extends": paid}, 201),
    ):
        assert spender.post(f"{path}/charges", json=charge(1) | change).status_code == status
    assert [(one["name"], one["spent_epsilon"]) for one in spender.get("/budget/accounts").json()["accounts"]] == [
        (name, 1)
    ]
    theirs = site.http.post(f"{path_of('help desk')}/charges", json=charge(0.5)).json()["id"]
    assert spender.post(f"{path_of('help desk')}/charges", json=charge(0.1)).status_code == 403
    assert [spender.post(f"/budget/charges/{theirs}/{verb}").status_code for verb in ("commit", "cancel")] == [403] * 2
    assert spender.get(f"/budget/charges/{theirs}").status_code == 404
    site.http.post(f"/budget/charges/{theirs}/cancel").raise_for_status()


def test_jobs_pay_lease_and_are_signed_through_the_service(site, team, runs, tmp_path, home, without_ray, monkeypatch):
    name, tokens = team
    monkeypatch.setenv("PRIVRAY_LEDGER", site.url)
    monkeypatch.setenv("PRIVRAY_TOKEN", tokens["spend"])
    privray.release(rows := sentences(64, name), epsilon=0.2, account=name, out=tmp_path / "release")
    privray.align(
        rows, method="dp-sgd", epsilon=0.4, max_steps=2, account=name, model=runs / "base", out=tmp_path / "run"
    )
    with pytest.raises(BudgetError):
        privray.release(rows, epsilon=0.1, account=name, fresh_coins=True, out=tmp_path / "over")
    with pytest.raises(InputError, match="name an account"):
        privray.release(HELD_OUT, epsilon=0.1, out=tmp_path / "over")
    for folder in ("release", "run"):
        found = privray.verify(tmp_path / folder)
        assert found["ok"] and found["charge_checked"] and found["signature_checked"]
    assert privray.budget.show(name)["spent_epsilon"] == 1 and not (home / "ledger.sqlite").exists()
    assert not files_holding(tmp_path, tokens["spend"]) and not files_holding(runs, *tokens.values())
    monkeypatch.setenv("PRIVRAY_TOKEN", site.token)
    assert {event["actor"] for event in privray.budget.history(account=name)["events"][1:]} == {f"token spend {name}"}
    assert privray.release(numbered(3), epsilon=1, out=tmp_path / "uncapped")["account"].startswith("data-")
    assert privray.token.revoke(f"spend {name}")["revoked"]


def test_only_an_admin_has_a_federated_model_signed(site, team, runs, tmp_path, monkeypatch):
    spender, foreign = team[1]["spend"], json.loads((ROOT / "tests/stored/1/release/receipt.json").read_text())
    body = {"receipt": foreign | {"mechanism": "federated"}, "out": "model"}
    assert site.client(spender).post("/budget/signatures", json=body).status_code == 403
    assert Signature(**site.http.post("/budget/signatures", json=body).json()).covers(body["receipt"])
    assert site.http.post("/budget/signatures", json=body | {"receipt": foreign}).status_code == 404
    monkeypatch.setenv("PRIVRAY_TOKEN", spender)
    with pytest.raises(InputError, match="should be an admin's"):
        privray.federate.coordinator(
            model=runs / "base", silos="a,b", out=tmp_path / "out", ledger=site.url, port=free_port()
        )


def test_a_job_fails_closed(site, team, tmp_path, monkeypatch):
    name, tokens = team
    for url, token, cause in (
        (f"http://127.0.0.1:{free_port()}", site.token, "does not answer"),
        (site.url, "", "needs a token"),
        (site.url, "wrong", "refuses PRIVRAY_TOKEN"),
        (site.url, tokens["read"], "may not spend"),
        (f"{site.url}/v1", site.token, "not a PrivRay budget service"),
    ):
        monkeypatch.setenv("PRIVRAY_TOKEN", token)
        with pytest.raises(PrivRayError, match=cause):
            privray.release(HELD_OUT, epsilon=1, account=name, ledger=url, out=tmp_path / "out")
    assert not (tmp_path / "out").exists() and site.http.get(path_of(name)).json()["charges"] == []


def fuzz(site, folder, examples):
    """Real names in the requests let them get past the look-ups."""
    account = f"fuzzed-{uuid.uuid4().hex}"
    site.http.post("/budget/accounts", json={"name": account, "unit": "vote", "epsilon": 1e6, "delta": 0.9})
    made = site.http.post(f"{path_of(account)}/charges", json=charge(1) | {"steps": 5}).json()["id"]
    site.http.post(f"/budget/charges/{made}/commit")
    (folder / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if len(repr(case.body)) % 3:\n"
        f"        for key, real in (('name', {account!r}), ('id', {made!r})):\n"
        "            if key in (case.path_parameters or {}):\n"
        "                case.path_parameters[key] = real\n"
        "        if isinstance(case.body, dict) and 'model' in case.body:\n"
        "            case.body['model'] = 'lora'\n"
    )
    (folder / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
    token = site.http.post("/budget/tokens", json={"name": account, "role": "admin"}).json()["token"]
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance,status_code_conformance"
    words = [
        "run",
        f"{site.url}/openapi.json",
        "-H",
        f"Authorization: Bearer {token}",
        "--checks",
        checks,
        "--seed",
        "1",
    ]
    # It would revoke its own token, and see nothing but 401 from then on.
    words += [
        "--max-examples",
        str(examples),
        "--phases",
        "fuzzing" if examples < 50 else "coverage,fuzzing",
        "--exclude-method",
        "DELETE",
    ]
    for more in (words, [*words[:-2], "--include-method", "DELETE"]):
        done = subprocess.run([Path(sys.executable).with_name("st"), *more], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(examples, site, tmp_path):
    fuzz(site, tmp_path, examples)
