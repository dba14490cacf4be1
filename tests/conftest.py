import os

import pytest

from privray.runtime.cluster import silence_telemetry

pytest_plugins = ["tests.databases", "tests.store"]

silence_telemetry()
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)

try:
    from hypothesis import HealthCheck, settings
except ModuleNotFoundError:  # The GPU tests run with torch and transformers alone.
    pass
else:
    settings.register_profile(
        "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a server, or a file's fixtures, stay in one process."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        item.add_marker(pytest.mark.xdist_group("serving" if item.path.parent.name == "serving" else item.path.stem))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVRAY_HOME", str(tmp_path / "home"))
    for name in ("PRIVRAY_LEDGER", "PRIVRAY_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama with tied embeddings and a chat template."""
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from tests import tiny

    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def server():
    from tests.chat_server import ChatServer

    with ChatServer() as running:
        yield running


@pytest.fixture
def without_pools(monkeypatch):
    """Runs the real engine and scorer in this process, since each actor takes seconds to start."""
    from privray.runtime.capacity import Capacity
    from privray.synthesis import pools

    def stream(shards, generator, scorer, _pools, drop_cut_off):
        engine, model = generator.start(), scorer()
        return (pools._score(drop_cut_off, model, pools._generate(engine, shard)) for shard in shards)

    monkeypatch.setattr("privray.workflows.generating.find_capacity", lambda: Capacity([({"CPU": 2}, 1)]))
    monkeypatch.setattr("privray.workflows.generating.stream", stream)


@pytest.fixture
def process_group():
    from tests.workers import alone

    with alone():
        yield


@pytest.fixture
def without_ray(monkeypatch, process_group):
    from tests.workers import train_here

    train_here(monkeypatch)
