"""A silo's side of the rounds. What it sends is stored first, so a retry or a restart sends the same again."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from privray.federated.rounds import OutOfTurnError, Terms
from privray.federated.routes import PREFIX
from privray.federated.secure_sum import Masker, quantize
from privray.runtime.console import say
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.storage import write_atomically

# (round, the adapter) → the adapter after this silo's steps.
Train = Callable[[int, NDArray[np.float32]], NDArray[np.float32]]
POLL_SECONDS, FIRST_PATIENCE_SECONDS, _PATIENCE_SECONDS = 0.5, 180, 900


class _UnavailableError(PrivRayError):
    pass


class Silo:
    """It waits for the coordinator: briefly for one that may be starting, and longer for one that has answered."""

    def __init__(self, http: httpx.Client, token: str, *, is_rejoining: bool = False) -> None:
        self._http, self._token, self._patience = (
            http,
            token,
            _PATIENCE_SECONDS if is_rejoining else FIRST_PATIENCE_SECONDS,
        )
        try:
            found = self._call("GET", "terms").json()
            self.name, self.terms, self.is_done = found["silo"], Terms(**found["terms"]), found["is_done"]
        except (ValueError, KeyError, TypeError, ValidationError):
            raise InputError(f"{http.base_url} is not a coordinator that this PrivRay can work with") from None
        if 2 * self.terms.threshold <= len(self.terms.weights):
            raise InputError("the coordinator's threshold is no majority, so it could unmask this silo's updates")
        self._patience = _PATIENCE_SECONDS

    def take_part(self, receipt: bytes, train: Train, folder: Path) -> None:
        """Take part until the last round has ended. `folder` is private."""
        self._call("PUT", "receipt", receipt)
        while (turn := self._call("GET", "turn").json())["phase"] != "done":
            if not turn["is_due"]:
                time.sleep(POLL_SECONDS)
                continue
            # The round may have gone on without this silo, which then joins the next.
            with suppress(OutOfTurnError):
                number, phase = int(turn["round"]), turn["phase"]
                self._call("PUT", f"rounds/{number}/{phase}", self._answer(number, phase, turn["given"], train, folder))
        for name in ("round.json", "update.bin"):
            (folder / name).unlink(missing_ok=True)

    def _answer(self, number: int, phase: str, given: Any, train: Train, folder: Path) -> bytes:
        record, update = folder / "round.json", folder / "update.bin"
        stored = json.loads(record.read_bytes()) if record.exists() else {}
        if (stored.get("federation"), stored.get("round")) == (self.terms.id, number):
            masker = Masker(**stored["masker"])
        elif phase == "keys":
            content = self._call("GET", f"rounds/{number}/adapter").content
            if len(content) != 4 * self.terms.size:
                raise PrivRayError("the coordinator sent an adapter of another size than it announced")
            say(f"Round {number} of {self.terms.rounds}.")
            before = np.frombuffer(content, "<f4")
            change = quantize(train(number, before) - before, self.terms.share_of(self.name))
            # The last round's masks must never meet this update.
            record.unlink(missing_ok=True)
            write_atomically(update, change.tobytes())
            masker = Masker(self.name, self.terms.threshold)
        else:
            time.sleep(POLL_SECONDS)
            raise OutOfTurnError
        if phase == "update":
            answer = masker.mask(np.frombuffer(update.read_bytes(), "<u4"), given).tobytes()
        else:
            value = (
                masker.public_keys()
                if phase == "keys"
                else (masker.deal if phase == "shares" else masker.reveal)(given)
            )
            answer = json.dumps(value).encode()
        state = {"format_version": 1, "federation": self.terms.id, "round": number, "masker": asdict(masker)}
        write_atomically(record, json.dumps(state))
        return answer

    def _call(self, method: str, path: str, content: bytes | None = None) -> httpx.Response:
        retrying = Retrying(
            retry=retry_if_exception_type(_UnavailableError),
            stop=stop_after_delay(self._patience),
            wait=wait_random_exponential(0.1, max=5),
            before_sleep=self._say_once,
            reraise=True,
        )
        return retrying(self._send, method, path, content)

    def _say_once(self, tried: RetryCallState) -> None:
        if tried.attempt_number == 1:
            say(f"Waiting for the coordinator at {self._http.base_url}, for up to {self._patience // 60} minutes.")

    def _send(self, method: str, path: str, content: bytes | None) -> httpx.Response:
        headers, where = {"Authorization": f"Bearer {self._token}"}, f"the coordinator at {self._http.base_url}"
        try:
            answer = self._http.request(method, f"{PREFIX}/{path}", content=content, headers=headers)
        except httpx.TransportError:
            raise _UnavailableError(f"{where} does not answer") from None
        if answer.is_success:
            return answer
        # While Serve starts, its proxy answers 404 in plain text.
        if answer.is_server_error or "json" not in answer.headers.get("content-type", ""):
            raise _UnavailableError(f"{where} gave no usable answer (HTTP {answer.status_code})")
        raise (OutOfTurnError if answer.status_code == 409 else InputError)(
            f"{where} refuses: {answer.json().get('detail')}"
        )
