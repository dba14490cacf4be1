"""What the owner should know about their data before releasing it. Computed from true votes."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from privray.data.exposure import QUOTED, WAYS
from privray.data.files.sources import Shard
from privray.data.pairs import Comparison, Skip, Vote
from privray.data.reader import Reader
from privray.data.selection import PrivatePairs
from privray.data.turns import Rich, as_chat, split_tools


def exposure(pairs: PrivatePairs) -> dict[str, Any]:
    """How a reader fares who guesses each vote from the response that the text singles out."""
    votes = pairs.snapshot.index["vote"]
    exposed, misread = np.zeros((2, len(votes)), np.bool_)
    for way, sides in pairs.singled_out.items():
        guessed = (sides[:, 0] != sides[:, 1]) & (votes != Vote.TIE) & ~(exposed | misread)
        right = sides[:, 1] == (votes == Vote.SECOND)
        # A quoted response is taken for the winner. A layout may single out the loser just as well.
        if way != QUOTED and 2 * (guessed & right).sum() < guessed.sum():
            right = ~right
        exposed, misread = exposed | (guessed & right), misread | (guessed & ~right)
    counts = pairs.exposed_rows()
    return {
        "exposed_votes": int(exposed.sum()),
        "misread_votes": int(misread.sum()),
        "quoted_rows": counts.get(QUOTED, 0),
        "warnings": [
            f"{count:,} rows have {WAYS[way]}, so the text may give their votes away whatever ε is. A release "
            "trims the text or leaves rows out, so that it does not."
            for way, count in counts.items()
        ]
        + pairs.snapshot.warnings(),
    }


def repeats(pairs: PrivatePairs) -> dict[str, int]:
    """Rows that may stand for one person's opinion more than once, and so cost that person more than ε."""
    index = pairs.snapshot.index[pairs.kept]
    _, distinct, counts = np.unique(index["high"], return_index=True, return_counts=True)
    own = index["exchanges"][:, : 1 if pairs.snapshot.is_thumbs else 2]
    exchanges, uses = np.unique(own[distinct], return_counts=True)
    overlapping = np.isin(own, exchanges[uses > 1]).any(axis=1)
    return {"repeated_rows": int(counts[counts > 1].sum()), "overlapping_rows": int(overlapping.sum())}


def lengths(pairs: PrivatePairs) -> dict[str, dict[str, int]]:
    characters = pairs.snapshot.index["lengths"][pairs.kept, : 2 if pairs.snapshot.is_thumbs else 3]
    return {
        name: dict(zip(("median", "p95", "max"), map(int, np.percentile(values, [50, 95, 100])), strict=True))
        for name, values in (("prompt", characters[:, 0]), ("response", characters[:, 1:]))
    }


def examples(files: list[Shard], reader: Reader) -> Iterator[tuple[Comparison, Vote]]:
    return (entry.outcome for file in files for entry in reader.read(file) if not isinstance(entry.outcome, Skip))


def samples(files: list[Shard], reader: Reader, count: int) -> list[dict[str, Any]]:
    return [_sample(*example) for example in islice(examples(files, reader), count)]


def by_vote(comparison: Comparison, vote: Vote) -> dict[str, int]:
    """Each response's name in TRL's columns, and its place among `comparison.responses`."""
    second_won = int(vote == Vote.SECOND)
    return {"completion": 0} if comparison.is_thumb else {"chosen": second_won, "rejected": 1 - second_won}


def _sample(comparison: Comparison, vote: Vote) -> dict[str, Any]:
    """A response is text, or messages if it is more."""
    tools, turns = split_tools(comparison.prompt)
    sample: dict[str, Any] = {"prompt": as_chat(turns), "tie": vote == Vote.TIE}
    for name, side in by_vote(comparison, vote).items():
        sample[name] = said.chat if isinstance(said := comparison.responses[side], Rich) else said
    sample |= {"label": vote == Vote.UP} if comparison.is_thumb else {}
    return sample | ({"tools": json.loads(tools)} if tools else {})
