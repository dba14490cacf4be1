"""The real routes, state and silos, in this process. The last test runs them as processes, on Ray Serve."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from fastapi.testclient import TestClient

import privray
from privray import BudgetError, InputError
from privray.federated import silo
from privray.federated.rounds import Rounds, Terms
from privray.federated.routes import application
from privray.ledger.store import Ledger
from privray.models.source import find_model
from privray.privacy.receipt import read_receipt
from privray.workflows.federate import coordinator as federate_coordinator
from privray.workflows.federate import publishing as federate_publishing
from privray.workflows.federate import silo as federate_silo
from privray.workflows.federate.options import CoordinatorOptions, SiloOptions
from tests.helpers import HELD_OUT, SAMPLE, command, read_jsonl, wait_until, write_jsonl
from tests.server import free_port

MOVES = {"a": 1.0, "b": 2.0, "c": 4.0}


class Killed(BaseException):
    pass


class Coordinator:
    """Its clock moves only when a test moves it. `after` sees each request once it has been answered."""

    def __init__(self, folder, check=lambda _: None):
        self.folder, self.check, self.now, self.lock, self.after = folder, check, 0, threading.RLock(), lambda *_: None
        self.restart()

    def restart(self):
        self.rounds = Rounds(self.folder, 10, lambda: self.now)
        self.http = TestClient(application(self.rounds, self.check))

    def connect(self, token):
        def handle(request):
            with self.lock:
                answer = self.http.request(
                    request.method, request.url.path, content=request.content, headers=dict(request.headers)
                )
                self.after(token, f"{request.method} {request.url.path.removeprefix('/federation/')}")
            return httpx.Response(answer.status_code, headers=answer.headers.raw, content=answer.content)

        return silo.Silo(httpx.Client(base_url="http://coordinator", transport=httpx.MockTransport(handle)), token)

    def time_out(self, phase, answers):
        wait_until(lambda: self.rounds.phase == phase and len(self.rounds.state["answers"][-1]) == answers, 20)
        with self.lock:
            self.now += 11
            self.rounds.tick()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(silo, "POLL_SECONDS", 0.02)


@pytest.fixture
def federation(tmp_path):
    fixed = {
        "id": "0",
        "model": "m",
        "revision": "r",
        "lora_rank": 1,
        "beta": 1,
        "max_length": 9,
        "learning_rate": None,
    }
    terms = Terms(weights={"a": 2, "b": 1, "c": 1}, threshold=2, rounds=2, local_steps=1, size=5, **fixed)
    Rounds.begin(tmp_path, terms, np.zeros(5, np.float32), {name: name for name in "abc"})
    coordinator, trained = Coordinator(tmp_path), []

    def take_part(name):
        (tmp_path / name).mkdir(exist_ok=True)

        def train(number, adapter):
            trained.append((name, number))
            return adapter + MOVES[name]

        coordinator.connect(name).take_part(json.dumps({"charge_id": name}).encode(), train, tmp_path / name)

    with ThreadPoolExecutor(6) as pool:
        yield SimpleNamespace(coordinator=coordinator, start=partial(pool.submit, take_part), trained=trained)
        coordinator.after = lambda *_: pytest.fail("the test is over")


def test_restarts_and_lost_answers_resend_the_update_and_never_train_again(federation):
    coordinator, seen = federation.coordinator, set()

    def trouble(name, request):
        if request.startswith("PUT rounds") and (name, request) not in seen:
            seen.add((name, request))
            coordinator.restart()
            if name != "c":
                raise Killed if name == "a" else httpx.ReadError("lost")

    coordinator.after = trouble
    others = [federation.start(name) for name in "bc"]
    while isinstance(federation.start("a").exception(30), Killed):
        pass
    assert [other.result(30) for other in others] == [None] * 2 and len(seen) == 24
    assert sorted(federation.trained) == [(name, number) for name in "abc" for number in (1, 2)]
    assert coordinator.rounds.adapter() == pytest.approx([2 * (2 * 1 + 2 + 4) / 4] * 5, abs=1e-6)


def killing(names, request):
    def after(name, seen):
        if name in names and seen == request:
            raise Killed

    return after


def test_a_silo_that_dies_in_a_round_and_is_slow_for_the_next_is_left_out_of_both(federation):
    coordinator = federation.coordinator
    coordinator.after = killing("c", "PUT rounds/1/shares")
    running = [federation.start(name) for name in "abc"]
    coordinator.time_out("update", 2)
    coordinator.time_out("keys", 2)
    assert [one.result(30) for one in running[:2]] == [None] * 2 and federation.start("c").result(30) is None
    assert coordinator.rounds.state["history"] == [["a", "b"]] * 2
    assert coordinator.rounds.adapter() == pytest.approx([2 * (2 * 1 + 2) / 3] * 5, abs=1e-6)


def test_a_round_below_the_threshold_is_given_up_and_the_next_waits(federation):
    coordinator, asked = federation.coordinator, []
    kill = killing("bc", "PUT rounds/1/shares")
    coordinator.after = lambda name, request: (asked.append(request), kill(name, request))
    running = [federation.start(name) for name in "abc"]
    coordinator.time_out("update", 1)
    coordinator.time_out("keys", 1)
    assert coordinator.rounds.state["history"] == [[]] and not coordinator.rounds.adapter().any()
    assert [one.result(30) for one in (federation.start("b"), federation.start("c"), running[0])] == [None] * 3
    assert coordinator.rounds.state["history"] == [[], list("abc")] and "PUT rounds/1/unmask" not in asked


def test_a_silo_waits_for_a_coordinator_that_is_starting_and_longer_for_one_that_it_knows(federation, monkeypatch):
    outcomes = []

    def handle(_request):
        if not outcomes.pop(0):
            raise httpx.ConnectError("down")
        return httpx.Response(200, json={"silo": "a", "terms": terms, "is_done": False})

    terms = federation.coordinator.rounds.state["terms"]
    http = httpx.Client(base_url="http://coordinator", transport=httpx.MockTransport(handle))
    outcomes += [False, True]
    assert silo.Silo(http, "a").name == "a"
    monkeypatch.setattr(silo, "FIRST_PATIENCE_SECONDS", 0)
    outcomes += [False, False, False, True]
    with pytest.raises(privray.PrivRayError, match="does not answer"):
        silo.Silo(http, "a")
    assert len(outcomes) == 3 and silo.Silo(http, "a", is_rejoining=True).name == "a"


def test_an_update_of_the_wrong_shape_round_or_sender_is_refused(federation):
    coordinator = federation.coordinator

    def put(token, path, content):
        return coordinator.http.put(
            f"/federation/{path}", content=content, headers={"Authorization": f"Bearer {token}"}
        ).status_code

    assert put("a", "rounds/1/keys", json.dumps(["0" * 64] * 2)) == 409
    assert [put("c", "receipt", '{"charge_id": "c"}'), put("c", "rounds/1/keys", '["00"]')] == [200, 400]
    coordinator.after = killing("ab", "PUT rounds/1/shares")
    running = [federation.start(name) for name in "ab"]
    coordinator.time_out("keys", 2)
    assert all(isinstance(one.exception(30), Killed) for one in running)
    cases = [
        ("a", 1, 19),
        ("a", 1, 1 << 21),
        ("a", 2, 20),
        ("c", 1, 20),
        ("stranger", 1, 20),
        ("a", 1, 20),
        ("a", 1, 20),
    ]
    assert [put(who, f"rounds/{n}/update", bytes(size)) for who, n, size in cases] == [
        400,
        413,
        409,
        409,
        401,
        200,
        200,
    ]
    assert put("a", "rounds/1/update", b"1" * 20) == put("a", "receipt", '{"charge_id": "cheaper"}') == 400


@pytest.mark.slow
def test_real_silos_learn_under_their_own_receipts_and_one_past_its_cap_stops(
    tiny_model, tmp_path, capsys, process_group
):
    given = {
        "model": tiny_model,
        "silos": "a,b,c",
        "rounds": 3,
        "local_steps": 4,
        "learning_rate": 0.02,
        "lora_rank": 4,
    }
    options, base = CoordinatorOptions.parse(out=tmp_path / "out", **given), find_model(str(tiny_model))
    federate_coordinator.prepare(options, base, tmp_path / "state")
    tokens = dict(re.findall(r"  (\w): (\S+)", capsys.readouterr().err))
    coordinator = Coordinator(tmp_path / "state", federate_publishing.require_sound)

    def join(name, epsilon):
        privray.budget.create("ours", unit="record", epsilon=8, ledger=(ledger := tmp_path / f"{name}.sqlite"))
        data = write_jsonl(tmp_path / f"{name}.jsonl", read_jsonl(SAMPLE)[name == "a" :: 2])
        own = {"ledger": ledger, "account": "ours", "out": tmp_path / name, "coordinator": "-", "batch_size": 50}
        return federate_silo.run(
            SiloOptions.parse(data=data, model=tiny_model, epsilon=epsilon, **own), coordinator.connect(tokens[name])
        )

    with pytest.raises(BudgetError):
        join("c", 9)
    assert not coordinator.rounds.state["receipts"]
    with ThreadPoolExecutor() as pool:
        # Loading a model is not safe beside another thread that does.
        first = pool.submit(join, "a", 8)
        wait_until(lambda: first.done() or coordinator.rounds.state["answers"][0])
        second = pool.submit(join, "b", 6)
        while not second.done():
            time.sleep(0.05)
            with coordinator.lock:
                coordinator.now += 11 * (coordinator.rounds.phase == "keys")
        results = [first.result(), second.result()]
    own, out = Ledger(), tmp_path / "out"
    found = federate_publishing.publish_model(coordinator.rounds, base, out, partial(own.sign, output=str(out)))
    assert (found["epsilon"], found["totals"][0]["epsilon"], list(found["parameters"]["silos"])) == (8, 14, ["a", "b"])
    assert privray.evaluate(out, data=HELD_OUT)["reward_accuracy"] > 0.7
    for name, result in zip("ab", results, strict=True):
        ledger = Ledger(str(tmp_path / f"{name}.sqlite"))
        assert result["parameters"]["steps"] == 12 and ledger.lease_step(result["charge_id"], 99) is None
        assert (out / f"silos/{name}.json").read_text() == json.dumps(
            json.loads((tmp_path / name / "receipt.json").read_text()), indent=2
        ) + "\n"
        in_silo = privray.verify(out, ledger=ledger.location)
        assert in_silo["ok"] and not in_silo["signature_checked"]
    assert privray.verify(out)["signature_checked"] and {event["event"] for event in own.history()} == {"signed"}
    assert privray.verify(out / "model", public_key=own.public_key())["ok"]
    merged = privray.verify(privray.export(out, out=tmp_path / "merged")["out"])
    assert merged["ok"] and merged["signature_checked"] and merged["totals"] == found["totals"]
    (out / "model/adapter_model.safetensors").write_bytes(b"other weights")
    read_receipt(out / "model").seal(out / "model", sign=partial(ledger.sign, output=str(out)))
    assert "another key" in privray.verify(out / "model", public_key=own.public_key())["problems"][0]
    receipt = json.loads((out / "silos/a.json").read_text())
    with pytest.raises(InputError, match="not sound"):
        federate_publishing.require_sound(receipt | {"parameters": receipt["parameters"] | {"noise_multiplier": 0.5}})
    (out / "receipt.json").write_text(json.dumps(json.loads((out / "receipt.json").read_text()) | {"epsilon": 6}))
    assert "weakest silo" in " ".join(privray.verify(out)["problems"])


@pytest.mark.slow
def test_three_silo_processes_outlive_a_killed_coordinator_and_a_killed_silo(tiny_model, tmp_path):
    port, log, out = free_port(), tmp_path / "log", tmp_path / "out"
    settings = f"--silos a,b,c --rounds 6 --local-steps 2 --learning-rate 0.02 --port {port} --json".split()

    def coordinate():
        with log.open("a") as file:
            words = command("federate", "coordinator", "--model", tiny_model, "--out", out, *settings)
            return psutil.Popen(words, stdout=subprocess.PIPE, stderr=file)

    def join(name):
        data = write_jsonl(tmp_path / f"{name}.jsonl", read_jsonl(SAMPLE)["abc".index(name) :: 3])
        own = {
            "PRIVRAY_HOME": str(tmp_path / f"home-{name}"),
            "PRIVRAY_SILO_TOKEN": tokens[name],
            "OMP_NUM_THREADS": "1",
        }
        flags = ["--coordinator", f"http://127.0.0.1:{port}", "--model", tiny_model, "--epsilon", 8, "--batch-size", 40]
        return psutil.Popen(command("federate", "silo", data, *flags, "--out", tmp_path / name), env=os.environ | own)

    started = [coordinate()]
    try:
        wait_until(lambda: "Waiting for" in log.read_text())
        tokens = dict(re.findall(r"  (\w): (\S+)", log.read_text()))
        started += map(join, "abc")
        wait_until(lambda: "Round 1 of" in log.read_text())
        for process in (*started[0].children(recursive=True), *started[:2]):
            process.send_signal(signal.SIGKILL) if process.is_running() else None
        started[:2] = coordinate(), join("a")
        assert [process.wait(400) for process in started] == [0] * 4
    finally:
        for process in started:
            process.poll() is None and process.kill()
    found = json.loads(started[0].stdout.read())
    assert [one["rounds"] for one in found["parameters"]["silos"].values()] == [6, 6, 6]
    assert "keep their tokens" in log.read_text() and privray.verify(out)["signature_checked"]
    assert found["totals"][0]["epsilon"] == 24 and privray.evaluate(out, data=HELD_OUT)["reward_accuracy"] > 0.7
    assert len(privray.budget.list(ledger=tmp_path / "home-a/ledger.sqlite")["accounts"][0]["charges"]) == 1
