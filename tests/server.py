"""The real `privray serve`, in a process of its own."""

import json
import os
import socket
import subprocess
import tempfile
from contextlib import suppress

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import command


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, *words, home, token="", port=None):
        self.port, self.log = port or free_port(), tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = psutil.Popen(
            command("serve", *words, "--port", self.port, "--json"),
            env=os.environ | {"PRIVRAY_HOME": str(home), "PRIVRAY_TOKEN": token, "PRIVRAY_LEDGER": ""},
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self.started = json.loads(self.process.stdout.readline() or "{}")
        self.log.seek(0)
        assert "url" in self.started, self.log.read()
        self.url, self.token = self.started["url"], token or self.started["admin_token"]
        self.http = self.client(self.token)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.token, max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self._family()
        with suppress(psutil.Error):
            self.process.terminate()
            self.process.wait(60)
        self.kill(family)

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=180, limits=httpx.Limits())

    def kill(self, family=None):
        for process in family or self._family():
            with suppress(psutil.Error):
                process.kill()

    def replicas(self, name):
        found = []
        for process in self._family():
            with suppress(psutil.Error):
                title = "".join(process.cmdline())
                found += [process] * (title.startswith("ray::ServeReplica") and name in title)
        return found

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"privray_{name}" and labels.items() <= s.labels.items())

    def _family(self):
        try:
            return [self.process, *self.process.children(recursive=True)]
        except psutil.Error:
            return []
