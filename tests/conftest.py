import gc
import inspect
import os
import random
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from privray.privacy import accounting, coins
from privray.runtime import cluster

pytest_plugins = ["tests.databases", "tests.store"]

cluster.silence_telemetry()
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)
# Tests name the tiny encoder where they want one.
os.environ["PRIVRAY_ENCODER"] = "none"
if "PYTEST_XDIST_WORKER" in os.environ:
    # The Makefile's settings for the allocator are not for the commands that the tests start.
    os.environ.pop("GLIBC_TUNABLES", None)
_PATHS = [str(Path(__file__).with_name("startup")), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(_PATHS))

try:
    from hypothesis import HealthCheck, settings
except ModuleNotFoundError:  # The GPU tests run with torch and transformers alone.
    pass
else:
    settings.register_profile(
        "quick", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("quick")
    pytest_plugins.append("tests.api.result_types")


_SERVERS = {"site", "s3", "postgres"}
_MODELS = {"tiny_model", "tiny_encoder", "runs", "process_group", "without_pools"}
_STARTS_PROCESSES = re.compile(r"\b(subprocess|Popen|run_command|on_workers|in_a_fresh_process|connect)\b[.(]|_ray_")
_SLOW = "accounting datasets dp_accounting dp_sgd opacus peft playwright ray stateful subprocess tiny transformers trl"
_SLOW_IMPORTS = re.compile(rf"^(from|import) .*\b({_SLOW.replace(' ', '|')})\b", re.M)


@cache
def _has_slow_imports(path):
    return bool(_SLOW_IMPORTS.search(path.read_text(encoding="utf-8")))


def pytest_ignore_collect(collection_path, config):
    """Merely importing the other files would take much of the unit tests' minute."""
    is_test_file = collection_path.match("test_*.py")
    return (config.option.markexpr == "unit" and is_test_file and _has_slow_imports(collection_path)) or None


def _is_unit(item):
    """It needs no model, no slow library, no server, no other process and no real data, and is not `long`."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return not (
        any(item.get_closest_marker(name) for name in ("long", "ray", "slow", "cluster", "gpu", "vllm"))
        or (_SERVERS | _MODELS) & {*item.fixturenames, parameters.get("location")}
        or _has_slow_imports(item.path)
        or _STARTS_PROCESSES.search(source := inspect.getsource(item.function))
        or "real_data(" in source
    )


def _group(item):
    """Tests that share a server, a Ray or a file's fixtures stay in one process."""
    if item.path.parent.name == "serving":
        return "serving"
    if item.get_closest_marker("ray"):
        return "ray"
    return next((name for name in ("s3", "on_workers") if _uses(item, name)), item.path.stem)


def _uses(item, name):
    return name in item.fixturenames or name in item.function.__code__.co_names


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if "unit" in config.option.markexpr:
        for item in filter(_is_unit, items):
            item.add_marker(pytest.mark.unit)
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    # The groups that take minutes go first, and the quick ones even out the end. While the store waits to start,
    # the server's processes use both cores.
    first = {name: place for place, name in enumerate(["serving", "s3", "test_rehearsal", "ray", "on_workers"])}
    items.sort(key=lambda item: (first.get(_group(item), len(first)), item.path.parent.name != "workflows"))


_GRID = accounting._grid


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Each test's keys come from a stream of its own, so that none passes or fails by the luck of its noise."""
    coins.secrets = SimpleNamespace(token_bytes=random.Random(f"{item.path.name} {item.name}").randbytes)
    is_coarse = item.get_closest_marker("coarse_epsilon") and not item.get_closest_marker("exact_epsilon")
    accounting._grid = (lambda epsilon: min(1e-3, 10 * _GRID(epsilon))) if is_coarse else _GRID


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle Ray takes a twentieth of a core."""
    if item.get_closest_marker("ray") and nextitem and not nextitem.get_closest_marker("ray"):
        for root in cluster._own_roots:
            cluster._stop(root)


@pytest.fixture(autouse=True, scope="module")
def _imports_frozen():
    """Each training stage ends by collecting garbage, and would walk through all that the tests have imported."""
    gc.collect()
    gc.freeze()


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

    def stream(shards, generator, scorer, _pools, rank):
        engine, model = generator.start(), scorer()
        return (pools._score(rank, model, pools._generate(engine, shard)) for shard in shards)

    monkeypatch.setattr("privray.workflows.synth.generating.find_capacity", lambda: Capacity([({"CPU": 2}, 1)]))
    monkeypatch.setattr("privray.workflows.synth.generating.stream", stream)


@pytest.fixture
def process_group():
    from tests.workers import alone

    with alone():
        yield


@pytest.fixture
def without_ray(monkeypatch, process_group):
    from tests.workers import train_here

    train_here(monkeypatch)
