"""Fixtures for a ledger on SQLite and on a real PostgreSQL server."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres():
    """The socket folder of a private server."""
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)

        def run(*words):
            subprocess.run(words, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        control = [Path(initdb).with_name("pg_ctl"), "-D", "data", "-w"]
        run(initdb, "-A", "trust", "-U", "privray", "--no-sync", "data")
        run(*control, "-o", f"-k {folder} -c listen_addresses=", "-l", "log", "start")
        yield folder
        run(*control, "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "ledger.sqlite")
    import psycopg

    folder, name = request.getfixturevalue("postgres"), f"t{uuid.uuid4().hex}"
    with psycopg.connect(host=folder, user="privray", dbname="postgres", autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    return f"postgresql://privray@/{name}?host={folder}"
