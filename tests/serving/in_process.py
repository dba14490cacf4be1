"""The budget service and the dashboard in this process, on loopback, without Ray."""

import json
import shutil
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from privray.ledger.store import Ledger
from privray.ledger.tokens import digest
from privray.serving import applications, budget
from privray.serving.catalogue import EngineSpec, Placed, ServedModel, Weights
from tests.helpers import wait_until

TOKEN = "secret"


class Listed:
    """Models as the dashboard is told of them. No engine is behind them."""

    def __init__(self, folders):
        placed = Placed(Weights("", ""), EngineSpec(Weights("", ""), "transformers", 8, 0, 0, 0, 1, 1, 1, 1, 1))
        receipts = {folder.name: json.loads((folder / "receipt.json").read_text()) for folder in folders}
        self._models = [ServedModel(name, r["created"], placed, r, None, None) for name, r in receipts.items()]

    async def served(self):
        return self._models

    async def metrics(self):
        return b""


@contextmanager
def service(*folders):
    """Yields its URL. It keeps the ledger in PRIVRAY_HOME."""
    access = applications.Access(Ledger().location, digest(TOKEN), None)
    app = applications._app(access, Listed(folders), with_budget=True)
    app.include_router(budget.router)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="warning"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started, 30)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def chromium():
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser)
