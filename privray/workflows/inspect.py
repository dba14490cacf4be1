"""`privray inspect`: show the owner how their data reads. It keeps nothing and spends nothing."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from privray.artifacts.releases import find_release
from privray.data.exposure import QUOTED, WAYS
from privray.data.files.places import UnknownColumnsError
from privray.data.files.sources import Shard, find_files
from privray.data.files.tables import NO_HEADER
from privray.data.pairs import Comparison, Skip, Vote
from privray.data.reader import Reader
from privray.data.selection import PrivatePairs
from privray.data.snapshot import SAMPLED_PAIRS, sample_of
from privray.data.suggesting import about_columns
from privray.data.turns import Rich, as_chat, split_tools
from privray.runtime.console import is_log_shared
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.workflows.command_options import InspectOptions
from privray.workflows.inputs import PrivateData

if TYPE_CHECKING:
    from privray.models.tokenizing import PairEncoder


def run(options: InspectOptions) -> dict[str, Any]:
    release = find_release(options.data)
    source = _opened([str(release.pairs)] if release else options.data, options)
    encoder = _encoder(options) if options.model else None
    with scratch() as temporary:
        pairs = source.read(temporary)
        exposed = exposure(pairs)
        if encoder:
            encoder.require_roles(pairs.snapshot.role_orders)
            sample = list(sample_of(pairs.snapshot, pairs.kept, SAMPLED_PAIRS))
            share, warning = encoder.alike_once_cut(sample, len(pairs))
            exposed["warnings"] += [warning] if share else []
    index = pairs.snapshot.index[pairs.kept]
    reasons = pairs.left_out
    return {
        "shape": source.reader.name,
        "feedback": source.reader.shape.feedback,
        "thumbs_up": int((index["vote"] == Vote.UP).sum()) if source.reader.shape.feedback == "thumbs" else None,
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
        "as_the_model_sees_it": _tokens(source, encoder) if encoder else None,
    }


def _opened(locations: list[str], options: InspectOptions) -> PrivateData[InspectOptions]:
    try:
        return PrivateData.open(locations, options)
    except UnknownColumnsError as error:
        file = find_files(locations)[0]
        if options.columns or is_log_shared() or not (advice := about_columns(file)):
            raise
        cause = str(error).partition("; its columns are")[0] if NO_HEADER not in str(error) else ""
        raise InputError(f"{cause or f'{file.uri}: not a known shape'}; {advice}") from None


def _encoder(options: InspectOptions) -> "PairEncoder":
    from privray.models.source import find_model
    from privray.models.tokenizing import PairEncoder, load_tokenizer

    source = replace(find_model(str(options.model)), chat_template=options.chat_template)
    return PairEncoder(load_tokenizer(source), options.max_length)


def _tokens(source: PrivateData, encoder: "PairEncoder") -> dict[str, Any]:
    """Show the first example's prompt, and each response as runs of text that are scored or only read."""
    tokenizer = encoder.tokenizer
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
    for way, sides in pairs.singled_out.items() if pairs.snapshot.has_votes else ():
        guessed = (sides[:, 0] != sides[:, 1]) & (votes != Vote.TIE) & ~(exposed | misread)
        right = sides[:, 1] == (votes == Vote.SECOND)
        # A quoted response is taken for the winner. A layout may single out the loser just as well.
        if way != QUOTED and 2 * (guessed & right).sum() < guessed.sum():
            right = ~right
        exposed, misread = exposed | (guessed & right), misread | (guessed & ~right)
    counts = pairs.exposed_rows() if pairs.snapshot.has_votes else {}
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
    return [_sample(*example, is_rated=reader.shape.has_votes) for example in islice(examples(files, reader), count)]


def by_vote(comparison: Comparison, vote: Vote) -> dict[str, int]:
    """Each response's name in TRL's columns, and its place among `comparison.responses`."""
    second_won = int(vote == Vote.SECOND)
    return {"completion": 0} if comparison.is_thumb else {"chosen": second_won, "rejected": 1 - second_won}


def _sample(comparison: Comparison, vote: Vote, *, is_rated: bool) -> dict[str, Any]:
    """A response is text, or messages if it is more."""
    tools, turns = split_tools(comparison.prompt)
    sample: dict[str, Any] = {"prompt": as_chat(turns), "tie": vote == Vote.TIE}
    for name, side in by_vote(comparison, vote).items():
        sample[name] = said.chat if isinstance(said := comparison.responses[side], Rich) else said
    sample |= {"label": vote == Vote.UP} if comparison.is_thumb and is_rated else {}
    return sample | ({"tools": json.loads(tools)} if tools else {})
