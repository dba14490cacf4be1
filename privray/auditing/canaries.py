"""Pairs of made-up words whose votes are fair coins. Nothing but memorising them can tell those votes."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.cells import written_id
from privray.data.pairs import NO_RESPONSE, Comparison, Vote
from privray.evaluation.samples import Sample
from privray.privacy.coins import Coins

_LETTERS = np.array(list("abcdefghijklmnopqrstuvwxyz"))


def make_canaries(count: int, coins: Coins, *, is_thumbs: bool = False) -> tuple[list[Comparison], NDArray[np.bool_]]:
    """And whether each one's second response won, or its thumb is down."""
    words = _LETTERS[np.random.default_rng(0).integers(0, 26, (count, 3, 3, 5))].view("<U5")[..., 0]
    texts = ([" ".join(part) for part in own] for own in words.tolist())
    made = [Comparison((("user", asked),), min(said), max(said), False) for asked, *said in texts]
    if is_thumbs:
        made = [text._replace(second=NO_RESPONSE) for text in made]
    return made, coins.toss("canaries", count, 0.5)


def as_rows(texts: Iterable[Comparison], votes: Iterable[int], people: Iterable[str]) -> Iterator[dict[str, Any]]:
    for text, vote, person in zip(texts, votes, people, strict=True):
        prompt = [{"role": role, "content": content} for role, content in text.prompt]
        if text.is_thumb:
            label = {Vote.UP: "up", Vote.DOWN: "down", Vote.TIE: "tie"}[Vote(int(vote))]
            yield {"prompt": prompt, "completion": text.first, "label": label, "person": person}
            continue
        winner = {Vote.FIRST: "a", Vote.SECOND: "b", Vote.TIE: "tie"}[Vote(int(vote))]
        yield {
            "prompt": prompt,
            "response_a": text.first,
            "response_b": text.second,
            "winner": winner,
            "person": person,
        }


def sample_rows(sample: Sample) -> Iterator[dict[str, Any]]:
    return as_rows(sample, sample.votes[sample.rows].tolist(), map(written_id, sample.column("annotator")))


def write_rows(file: Path, rows: Iterable[dict[str, Any]]) -> str:
    with file.open("wb") as writing:
        for row in rows:
            writing.write(json.dumps(row).encode() + b"\n")
    return str(file)
