"""Read prompts that will be published, and refuse any that the private data has."""

from pathlib import Path

from privray.data.prompts import Prompts, store_prompts
from privray.data.snapshot import Keys, is_among
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.workflows.choices import Choice, ask

# Anyone may ask "hello" or "tell me a joke".
_TELLING_BYTES = 24


def read_public(location: str, limit: int | None, folder: Path) -> Prompts:
    try:
        prompts = store_prompts(location, limit, folder)
    except InputError as error:
        # That flag maps the private data's columns.
        raise InputError(f"--prompts {error}".removesuffix(", or see --columns")) from None
    say(f"Read {len(prompts):,} prompts.")
    for reason, count in prompts.skipped.items():
        say(f"  Left out {count:,} because {reason}.")
    return prompts


def require_public(prompts: Prompts, private: Keys, *, is_allowed: bool) -> None:
    """Refuse to publish a private prompt. Leaving only those out would show which ones are private."""
    is_shared = is_among(prompts.questions["key"], private)
    is_telling = prompts.questions["bytes"] >= _TELLING_BYTES
    if not is_allowed and ((is_shared & is_telling).any() or 2 * is_shared.sum() > len(is_shared)):
        raise ask(
            "Some of the --prompts are in the private data too, and prompts are published verbatim.",
            Choice(
                {"prompts": "OTHER_PROMPTS"}, "Use prompts from a public source. Do not just leave the shared ones out."
            ),
            Choice({"allow_shared_prompts": True}, "These prompts were public before anyone voted on them."),
        )
