"""Hosts on one machine, each with an address, a disk and a process table of its own. They are Linux namespaces."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.helpers import ROOT, wait_until

# The store and the ledger listen here, on the switch that joins the hosts.
SWITCH = "10.77.0.1"
_LEDGER = f"postgresql://privray@{SWITCH}/postgres"


def run(line):
    subprocess.run(line, shell=True, check=True)


@contextmanager
def switch():
    run(f"ip link add name switch type bridge && ip address add {SWITCH}/24 dev switch && ip link set switch up")
    try:
        yield
    finally:
        run("ip link delete switch")


class Host:
    def __init__(self, number):
        self.address, self._cable = f"10.77.0.{number}", f"cable{number}"
        boot = "mount -t tmpfs tmpfs /tmp && mkdir /tmp/home && echo && exec sleep infinity"
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._power = subprocess.Popen([*apart, "sh", "-c", boot], stdout=subprocess.PIPE)
        self._power.stdout.readline()
        [self._init] = psutil.Process(self._power.pid).children()
        run(f"ip link add name {self._cable} type veth peer name eth0 netns {self._init.pid}")
        run(f"ip link set {self._cable} master switch up")
        self.run("sh", "-c", f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def start(self, *words, **options):
        own = {"HOME": "/tmp/home", "TMPDIR": "/tmp", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        inside = ["nsenter", "--target", str(self._init.pid), "--net", "--mount", "--pid", f"--wdns={ROOT}"]
        return subprocess.Popen([*inside, *map(str, words)], env=os.environ | own, text=True, **options)

    def run(self, *words, given=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        out, errors = (process := self.start(*words, **pipes)).communicate(given, timeout=900)
        return subprocess.CompletedProcess(words, process.returncode, out, errors)

    def slow_down(self, rate):
        run(f"tc qdisc add dev {self._cable} root tbf rate {rate} burst 32k latency 200ms")

    def unplug(self):
        """Its packets vanish, so nobody is told that it has gone."""
        run(f"ip link set {self._cable} nomaster")

    def cut_power(self):
        if self._power.poll() is None:
            run(f"ip link delete {self._cable}")
            self._init.kill()
            self._power.communicate()


def _takes_connections():
    with suppress(psycopg.OperationalError), psycopg.connect(_LEDGER):
        return True


@contextmanager
def postgres(folder):
    """Yield the URL of a server on the switch. PostgreSQL refuses root, so it is shown another user."""
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    as_a_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    subprocess.run([*as_a_user, initdb, "-A", "trust", "-U", "privray", "--no-sync", folder], check=True)
    (folder / "pg_hba.conf").write_text(f"host all all {SWITCH}/24 trust\n")
    with subprocess.Popen([*as_a_user, Path(initdb).with_name("postgres"), "-D", folder, "-h", SWITCH, "-k", ""]) as db:
        try:
            wait_until(_takes_connections, 60)
            yield _LEDGER
        finally:
            db.send_signal(3)
