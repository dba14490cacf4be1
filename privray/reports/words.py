"""How every page words a receipt's kind, units, times and settings."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from privray.privacy.guarantee import Unit
from privray.privacy.receipt import TRAINED_ELSEWHERE, Kind, Receipt
from privray.runtime.errors import InputError

_PROTECTS = {
    Unit.VOTE: "each vote",
    Unit.RECORD: "each record: its prompt, responses and vote",
    Unit.ANNOTATOR_VOTES: "all of each person's votes",
    Unit.ANNOTATOR_RECORDS: "all of each person's records",
    Unit.NONE: "nothing",
}
# Parameters whose own entries are listed, and what their names then start with.
_GROUPS = {"training": "", "synthesis": "synthesis: ", "sums": "noisy sum: "}
_KINDS = {
    Kind.VOTES: "Release of votes",
    Kind.MIXTURE: "Release of votes",
    Kind.PREDICTED: "Release of votes",
    Kind.REWARDS: "Rewards",
    Kind.SYNTHETIC: "Synthetic pairs",
    Kind.UNFINISHED_RUN: "Unfinished run",
    Kind.RUN: "Model",
    Kind.FEDERATED_RUN: "Federated model",
    Kind.ERASURE: "Record of an erasure",
}


def kind_of(receipt: Receipt) -> str:
    if receipt.mechanism == TRAINED_ELSEWHERE:
        return "Model trained outside PrivRay"
    with suppress(InputError):
        if receipt.kind is Kind.RUN and receipt.training.model_kind == "reward-model":
            return "Reward model"
    return _KINDS[receipt.kind]


def settings_of(receipt: Receipt) -> dict[str, str]:
    # A model is not trained on those that are held out.
    names = {"pairs": "pairs in the data"} if receipt.base_model else {}
    return {names.get(name, name): value for name, value in _flattened(receipt.facts.stored())}


def _flattened(parameters: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in parameters.items():
        if key in _GROUPS:
            yield from _flattened(value, _GROUPS[key])
        elif key == "erasure":
            held, unknown = (len(value.get(name, ())) for name in ("held_by", "may_be_held_by"))
            yield key, f"editions that held the person: {held}; that may have: {unknown}"
        elif value is not None:
            yield prefix + key.replace("_", " "), _in_words(value)


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {item}" for name, item in _flattened(value)) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(f"({_in_words(one)})" if isinstance(one, dict) else _in_words(one) for one in value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


# What an attacker would guess at, under each unit.
_QUESTIONS = {
    "vote": "a vote",
    "annotator-votes": "which of two ways a person cast their votes",
    "record": "whether a record was used",
    "annotator-records": "whether a person's records were used",
}


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


FILTERS = {
    "percent": percent,
    "question": _QUESTIONS.get,
    "kind": kind_of,
    "protects": _PROTECTS.get,
    "when": lambda time: time[:16].replace("T", " ") + " UTC",
    "amount": lambda number: f"{float(number):.6g}",
}
