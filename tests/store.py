"""Fixtures for a real S3-compatible server: SeaweedFS."""

import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager, suppress

import pytest


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Its file system. The variables that name it stay set."""
    with serving(tmp_path_factory.mktemp("s3"), "127.0.0.1", os.environ.update) as system:
        yield system


@contextmanager
def serving(folder, address, set_variables):
    import s3fs

    from tests.helpers import wait_until
    from tests.server import free_port

    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`, from conda-forge) is not installed")
    port, keys = free_port(), {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex}
    set_variables(keys | {"AWS_ENDPOINT_URL": f"http://{address}:{port}", "AWS_DEFAULT_REGION": "us-east-1"})
    flags = [f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false", "-admin.ui=false", "-webdav=false"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            ["weed", "mini", f"-dir={folder}", f"-s3.port={port}", *flags], stdout=log, stderr=log
        )

    def is_ready():
        with suppress(Exception):
            system.makedirs("tests", exist_ok=True)
            return system.pipe_file("tests/ready", b"1") or True

    try:
        system = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        wait_until(is_ready, 60)
        yield system
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """A new place on it, which has the owner's folder too."""
    place = f"s3://tests/{uuid.uuid4().hex}"
    monkeypatch.setenv("PRIVRAY_HOME", f"{place}/private")
    monkeypatch.setenv("PRIVRAY_LEDGER", str(tmp_path / "ledger.sqlite"))
    monkeypatch.setattr("privray.runtime.model_cache.user_cache_path", lambda _: tmp_path / "cache")
    return place
