"""What `serve` refuses before it starts anything."""

import shutil
import socket

import pytest

import privray
from privray import InputError
from privray.ledger.store import Ledger
from privray.ledger.tokens import digest
from privray.runtime.capacity import Capacity
from privray.serving.web import Gate
from privray.workflows.serve import servable
from privray.workflows.serve.options import ServeOptions
from tests.server import free_port


def refusal(*runs, **options):
    with pytest.raises(InputError) as raised:
        privray.serve(list(runs), **{"port": free_port()} | options)
    return str(raised.value)


def test_a_model_that_fails_verify_or_is_not_private_is_not_served(runs, tmp_path):
    for name in ("exposed", "exposed/model", "base"):
        assert "allow_non_private=True" in refusal(runs / name)
    assert "no finished model" in refusal(runs / "release")
    assert "NAME=RUN" in refusal(runs / "full", runs / "full/model")
    assert "another key" in refusal(runs / "full", public_key=Ledger().public_key())
    copy = shutil.copytree(runs / "lora", tmp_path / "copy")
    (copy / "model/adapter_model.safetensors").write_bytes(
        (runs / "exposed/model/adapter_model.safetensors").read_bytes()
    )
    assert "has changed" in refusal(copy, allow_non_private=True)


def test_a_busy_port_and_a_service_as_the_budgets_ledger_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in refusal(port=busy.getsockname()[1])
    assert "no_budget=True" in refusal(ledger="http://127.0.0.1:1")


def test_engines_are_shared_and_fit_the_gpus(runs, monkeypatch, capsys):
    def placed(gpus, *names, **more):
        monkeypatch.setattr(servable, "find_capacity", lambda: Capacity([({"CPU": 8, "GPU": gpus}, 1)]))
        options = ServeOptions.parse(runs=[f"{name}={runs / name}" for name in names], allow_non_private=True, **more)
        return servable.place(servable.check_runs(options), options, [], on_cluster=False)

    assert len({spec for model in placed(1, "lora", "tuned", "exposed", "base") for spec in model.engines}) == 1
    assert [(spec.min_replicas, spec.max_replicas) for spec in placed(2, "full")[0].engines] == [(1, 2), (0, 2)]
    assert placed(1, "full")[0].reference is None and "no room for its reference" in capsys.readouterr().err
    with pytest.raises(InputError, match="1 GPUs"):
        placed(1, "full", "lora")
    assert len(placed(1, "full", "lora", gpus_per_replica=0.5)) == 2


def test_the_servers_own_token_is_an_admins_unless_the_ledger_knows_better():
    reader = privray.token.create("reader", role="read")["token"]
    assert Gate(Ledger(), digest("chosen")).identify("Bearer chosen").role == "admin"
    gate = Gate(Ledger(), digest(reader))
    assert gate.identify(f"Bearer {reader}").role == "read"
    privray.token.revoke("reader")
    assert gate.identify(f"Bearer {reader}") is None and Gate(Ledger(), None).identify("Bearer ") is None
