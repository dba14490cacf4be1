"""A real cluster, started by the scripts in cluster/, and seen from outside as a user sees it."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import privray
from tests.helpers import ROOT, wait_until

ADDRESS = "http://127.0.0.1:8265"
# A job's driver gets folders that no other node can see, as it would on a real head node.
_APART = """#!/bin/sh
export TMPDIR={hidden} XDG_CACHE_HOME={hidden} HF_HOME={hub}
exec unshare --mount sh -c 'mount -t tmpfs tmpfs {hidden}; exec "$@"' - {python} "$@"
"""


def programs(folder):
    """Gives the PATH for the nodes."""
    (hidden := folder / "head-only").mkdir()
    (python := folder / "bin/python").parent.mkdir()
    hub = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
    python.write_text(_APART.format(hidden=hidden, python=sys.executable, hub=hub))
    python.chmod(0o755)
    return f"{python.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"


@contextmanager
def running(*words, **variables):
    with subprocess.Popen(words, env=os.environ | variables, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(answers)
            yield
        finally:
            process.terminate()


def answers():
    with suppress(privray.PrivRayError):
        return privray.jobs.list(address=ADDRESS)


def titled(title):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE)
    return found


def workers():
    """The raylets of the nodes other than the head."""
    return sorted((one for one in titled("raylet/raylet ") if one.name() == "raylet"), key=psutil.Process.create_time)[
        1:
    ]


def kill_node_of(title):
    """At once and with all that runs on it, as a power cut would."""

    def busy():
        return next((node for node in workers() if set(node.children(recursive=True)) & set(titled(title))), None)

    node = wait_until(busy, 300)
    for process in (*node.children(recursive=True), node):
        with suppress(psutil.Error):
            process.kill()
