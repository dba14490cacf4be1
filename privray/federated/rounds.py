"""The coordinator's state. Each change is on disk before it is acknowledged, so a restart loses nothing."""

import hashlib
import io
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from privray.federated.secure_sum import SHARE_BYTES, dequantize, unmask
from privray.ledger.tokens import digest
from privray.runtime.arrays import load_array
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.storage import write_atomically

PHASES = ("keys", "shares", "update", "unmask")
Count = Annotated[int, Field(gt=0)]


class Terms(BaseModel):
    """`revision` is the base model's, and `size` the number of values in its adapter."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: Literal[1] = 1
    id: str = Field(pattern="^[0-9a-f]+$")
    model: str
    revision: str
    weights: dict[str, Annotated[float, Field(gt=0)]]
    threshold: Annotated[int, Field(ge=2)]
    rounds: Count
    local_steps: Count
    lora_rank: Count
    beta: float
    max_length: Count
    learning_rate: float | None
    size: Count

    def share_of(self, *silos: str) -> float:
        return sum(self.weights[silo] for silo in silos) / sum(self.weights.values())


STATE = "federation.json"


class OutOfTurnError(InputError):
    """The message is for another round or phase, or from a silo that has no part in this one."""


class Rounds:
    """A phase ends when all have answered, or `patience` seconds after enough have.

    A round that falls below the threshold after it has begun is given up, with nothing unmasked.
    """

    def __init__(self, folder: Path, patience: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._patience, self._clock = folder, patience, clock
        self.state = json.loads((folder / STATE).read_bytes())
        self.terms, self._since = Terms(**self.state["terms"]), clock()

    @staticmethod
    def begin(folder: Path, terms: Terms, adapter: NDArray[np.float32], tokens: dict[str, str]) -> None:
        _save_adapter(folder, 1, adapter)
        state = {"terms": terms.model_dump(), "tokens": {digest(token): silo for silo, token in tokens.items()}}
        so_far: dict[str, Any] = {"receipts": {}, "history": [], "answers": [{}], "told": []}
        write_atomically(folder / STATE, json.dumps({"format_version": 1, **state, **so_far}))

    @property
    def round(self) -> int:
        return len(self.state["history"]) + 1

    @property
    def phase(self) -> str:
        return "done" if self.round > self.terms.rounds else PHASES[len(self.state["answers"]) - 1]

    def silo_of(self, token: str) -> str | None:
        return self.state["tokens"].get(digest(token))

    def adapter(self) -> NDArray[np.float32]:
        return load_array(self._folder / f"adapter-{self.round}.npy")

    def join(self, silo: str, receipt: dict[str, Any]) -> None:
        known = self.state["receipts"].get(silo, receipt)
        if known != receipt and any(
            silo in took_part for took_part in (*self.state["history"], *self.state["answers"])
        ):
            raise InputError(f"silo {silo} has taken part under another receipt; restart it with the same --out")
        if receipt["charge_id"] in (
            other["charge_id"] for name, other in self.state["receipts"].items() if name != silo
        ):
            raise InputError("another silo has joined with this receipt")
        self.state["receipts"][silo] = receipt
        self._save()

    def turn(self, silo: str) -> dict[str, Any]:
        """What the silo should do now, and what it needs for that."""
        self.tick()
        answers, given = self.state["answers"], None
        if self.phase == "done" and silo not in self.state["told"]:
            self.state["told"].append(silo)
            self._save()
        is_due = self.phase != "done" and silo in self._expected() and silo not in answers[-1]
        if is_due and self.phase == "shares":
            given = answers[0]
        elif is_due and self.phase == "update":
            given = {sender: sealed[silo] for sender, sealed in answers[1].items()}
        elif is_due and self.phase == "unmask":
            given = sorted(answers[2])
        return {"round": self.round, "phase": self.phase, "is_due": is_due, "given": given}

    def answer(self, silo: str, number: int, phase: str, body: bytes) -> None:
        self.tick()
        answers = self.state["answers"]
        if (
            (number, phase) != (self.round, self.phase)
            or silo not in self._expected()
            or silo not in self.state["receipts"]
        ):
            raise OutOfTurnError(f"silo {silo} has no turn in that phase; this is round {self.round}, {self.phase}")
        value = self._checked(body)
        if answers[-1].get(silo, value) != value:
            raise InputError(f"silo {silo} has answered this already, and differently; does it run twice?")
        if phase == "update":
            write_atomically(self._update_file(silo), body)
        if silo not in answers[-1] and phase == "keys" and len(answers[0]) + 1 == self.terms.threshold:
            # Training takes as long as it takes, so the wait for stragglers starts here.
            self._since = self._clock()
        answers[-1][silo] = value
        self._save()
        self.tick()

    def tick(self) -> None:
        if self.phase == "done":
            return
        answers, is_late = self.state["answers"], self._clock() - self._since > self._patience
        has_enough = len(answers[-1]) >= self.terms.threshold
        if has_enough and (is_late or len(answers[-1]) == len(self._expected())):
            if self.phase == "unmask":
                self._end_round(self._sum())
            else:
                answers.append({})
                self._save()
            self._since = self._clock()
        elif is_late and self.phase != "keys":
            self._end_round(None)

    def _expected(self) -> set[str]:
        return set(self.terms.weights if self.phase == "keys" else self.state["answers"][-2])

    def _checked(self, body: bytes) -> Any:
        if self.phase == "update":
            if len(body) != 4 * self.terms.size:
                raise InputError(f"an update should be {self.terms.size:,} values of four bytes")
            return hashlib.sha256(body).hexdigest()
        try:
            value = json.loads(body)
        except (ValueError, RecursionError):
            value = None
        if self.phase == "keys":
            items, length = value if isinstance(value, list) and len(value) == 2 else [None], 32
        else:
            names = self.state["answers"][self.phase == "unmask"].keys()
            items = list(value.values()) if isinstance(value, dict) and value.keys() == names else [None]
            length = SHARE_BYTES if self.phase == "unmask" else 2 * SHARE_BYTES + 16
        if not all(isinstance(item, str) and re.fullmatch(f"[0-9a-f]{{{2 * length}}}", item) for item in items):
            raise InputError(f"this does not have the shape of an answer in the phase {self.phase}")
        return value

    def _sum(self) -> NDArray[np.float64] | None:
        keys, _, survivors, revealed = self.state["answers"]
        total = np.zeros(self.terms.size, np.uint32)
        for silo in survivors:
            total += np.frombuffer(self._update_file(silo).read_bytes(), "<u4")
        try:
            return dequantize(unmask(total, keys, list(survivors), revealed)) / self.terms.share_of(*survivors)
        except (PrivRayError, ValueError):
            return None

    def _end_round(self, change: NDArray[np.float64] | None) -> None:
        adapter, old = self.adapter(), self._folder / f"adapter-{self.round}.npy"
        _save_adapter(self._folder, self.round + 1, adapter if change is None else adapter + change)
        self.state["history"].append([] if change is None else sorted(self.state["answers"][2]))
        self.state["answers"] = [{}]
        self._save()
        for file in (old, *map(self._update_file, self.terms.weights)):
            file.unlink(missing_ok=True)

    def _update_file(self, silo: str) -> Path:
        return self._folder / f"update-{sorted(self.terms.weights).index(silo)}.bin"

    def _save(self) -> None:
        write_atomically(self._folder / STATE, json.dumps(self.state))


def _save_adapter(folder: Path, number: int, adapter: NDArray[np.floating]) -> None:
    np.save(content := io.BytesIO(), adapter.astype("<f4"))
    write_atomically(folder / f"adapter-{number}.npy", content.getvalue())
