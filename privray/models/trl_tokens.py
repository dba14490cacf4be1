"""A release's rows as the very tokens that `align` trains on, in the columns of TRL's `DPOTrainer`."""

from collections.abc import Callable
from typing import Any

from privray.data.pair_files import from_row
from privray.models.tokenizing import PairEncoder, with_template
from privray.runtime.errors import InputError


def trl_tokens(tokenizer: Any, max_length: int = 1024) -> Callable[[dict[str, Any]], dict[str, list[int]]]:
    """Give a function for `Dataset.map`. A tokenizer with no chat template is given PrivRay's."""
    encoder = PairEncoder(with_template(tokenizer), max_length)

    def tokens(row: dict[str, Any]) -> dict[str, list[int]]:
        comparison, second_won = from_row(row)
        pair = encoder.encode(comparison)
        if pair.scored is not None:
            raise InputError("TRL would score the user's turns inside a response too; use `privray align`")
        chosen, rejected = pair.responses[::-1] if second_won else pair.responses
        return {"prompt_ids": pair.prompt.tolist(), "chosen_ids": chosen.tolist(), "rejected_ids": rejected.tolist()}

    return tokens
