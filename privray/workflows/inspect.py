"""`privray inspect`: show the owner how their data reads. It keeps nothing and spends nothing."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from privray.artifacts.releases import find_release
from privray.data.exposure import QUOTED, WAYS
from privray.data.files.sources import Shard
from privray.data.pairs import Comparison, Skip, Vote
from privray.data.reader import Reader
from privray.data.selection import PrivatePairs
from privray.data.turns import Rich, as_chat, split_tools
from privray.runtime.home import scratch
from privray.workflows.command_options import InspectOptions
from privray.workflows.inputs import PrivateData


def run(options: InspectOptions) -> dict[str, Any]:
    release = find_release(options.data)
    source = PrivateData.open([str(release.pairs)] if release else options.data, options)
    with scratch() as temporary:
        pairs = source.read(temporary)
        exposed = exposure(pairs)
    index = pairs.snapshot.index[pairs.kept]
    reasons = pairs.left_out
    return {
        "shape": source.reader.name,
        "feedback": "thumbs" if pairs.snapshot.is_thumbs else "pairs",
        "thumbs_up": int((index["vote"] == Vote.UP).sum()) if pairs.snapshot.is_thumbs else None,
        "files": [file.uri for file in source.files],
        "pairs": len(pairs),
        "ties": int((index["vote"] == Vote.TIE).sum()),
        "annotators": len(pairs.votes_by_person()) or None,
        "annotator_column": source.reader.annotator_column,
        "id_column": source.reader.id_column,
        "skipped": sum(reasons.values()),
        "skipped_reasons": reasons,
        "skipped_rows": pairs.snapshot.skipped_rows[:100],
        "unused_columns": source.reader.unused(pairs.snapshot.columns),
        "characters": lengths(pairs),
        **exposed,
        **repeats(pairs),
        "samples": samples(source.files, source.reader, options.samples),
        "as_the_model_sees_it": _tokens(source, pairs.snapshot.role_orders, options) if options.model else None,
    }


def _tokens(source: PrivateData, layouts: set[tuple[str, ...]], options: InspectOptions) -> dict[str, Any]:
    """The first example's prompt, and each response as runs of text that are scored or only read."""
    from privray.models.source import find_model
    from privray.models.tokenizing import PairEncoder, load_tokenizer

    tokenizer = load_tokenizer(replace(find_model(str(options.model)), chat_template=options.chat_template))
    encoder = PairEncoder(tokenizer, options.max_length)
    encoder.require_roles(layouts)
    comparison, vote = next(examples(source.files, source.reader))
    pair = encoder.encode(comparison)
    shown = {"prompt": [{"text": tokenizer.decode(pair.prompt), "tokens": len(pair.prompt), "scored": False}]}
    for name, side in by_vote(comparison, vote).items():
        runs = np.split(pair.responses[side], np.flatnonzero(np.diff(pair.masks[side])) + 1)
        shown[name] = [
            {"text": tokenizer.decode(run), "tokens": len(run), "scored": n % 2 == 0} for n, run in enumerate(runs)
        ]
    return shown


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
