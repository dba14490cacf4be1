"""Refuse to publish a private prompt. Leaving only those out would show which ones are private."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from privray.data.identity import as_number, name_hash
from privray.data.pairs import Conversation
from privray.data.snapshot import Keys, distinct, is_among
from privray.data.spelling import folded, words
from privray.runtime.arrays import load_array, save_array
from privray.runtime.home import charge_folder, owner_folder
from privray.workflows.choices import Choice, ask

_FILE = "questions.npy"
# Anyone may ask "hello" or "tell me a joke".
_TELLING_BYTES = 24
_AT_ONCE = 4096


def question_keys(questions: Iterable[str]) -> Keys:
    rest, keys = map(folded, questions), [np.empty(0, np.uint64)]
    while some := list(islice(rest, _AT_ONCE)):
        keys.append(np.fromiter(map(_key, words(some)), np.uint64))
    return distinct(np.concatenate(keys))


def remember(charge_id: str, private: Keys) -> None:
    """Keep the hashes of a charge's questions, so that later runs on its rewards can be checked too."""
    save_array(owner_folder("charges", charge_id) / _FILE, private)


def remembered(charge_id: str) -> Keys:
    path = charge_folder(charge_id) / _FILE
    return load_array(path) if path.exists() else np.empty(0, np.uint64)


def require_public(prompts: list[Conversation], private: Keys) -> None:
    asked = words([folded(said) for prompt in prompts for role, said in prompt if role == "user"])
    is_shared = is_among(np.fromiter(map(_key, asked), np.uint64), private)
    is_telling = np.array([len(own) >= _TELLING_BYTES for own in asked])
    if (is_shared & is_telling).any() or 2 * is_shared.sum() > len(asked):
        raise ask(
            "Some of the --prompts are in the private data too, and prompts are published verbatim.",
            Choice(
                {"prompts": "OTHER_PROMPTS"}, "Use prompts from a public source. Do not just leave the shared ones out."
            ),
            Choice({"allow_shared_prompts": True}, "These prompts were public before anyone voted on them."),
        )


def _key(spelt: bytes) -> int:
    return as_number(name_hash(spelt.decode()))
