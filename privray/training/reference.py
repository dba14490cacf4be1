"""The reference's log-probabilities: computed once, by the policy before it moves, and cached.

The cache maps a hash of (weights, precision, tokens) to each response's score, in text order, and any features. It
holds no vote, but a text can be tested against it, so DP-SGD goes without.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from privray.models.packing import TokenPair, each_response, related_order, related_parts
from privray.models.sharding import ShardedModel
from privray.models.token_store import TokenStore
from privray.reward.teacher import score_with_features
from privray.training.progress import Progress

# Passes that each worker runs between two reports of progress, and between two writes to the cache.
_PASSES = 16


class Mismatched:
    """Each row's prompt with another row's response. KTO's reference point is their mean log π/π_ref.

    That ties examples together, so DP-SGD goes without.
    """

    def __init__(self, store: TokenStore, max_length: int) -> None:
        self._store, self._max_length = store, max_length

    def __len__(self) -> int:
        return len(self._store)

    def pairs(self, rows: Iterable[int]) -> list[TokenPair]:
        # Repeats of one text are neighbours, so the response comes from half the data away.
        asked = list(rows)
        others = self._store.pairs((row + len(self) // 2) % len(self) for row in asked)
        return [
            replace(other, prompt=own.prompt[-max(1, self._max_length - len(other.responses[0])) :])
            for own, other in zip(self._store.pairs(asked), others, strict=True)
        ]


def in_related_parts(
    model: ShardedModel, store: TokenStore | Mismatched, rows: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.int64], list[TokenPair]]]:
    """Yield some of `rows` at a time, with their pairs. Those that start alike come together."""
    rows = rows[related_order(store.pairs([row])[0] for row in rows)]
    for pairs in related_parts((store.pairs([row])[0] for row in rows), _PASSES * model.workers * model.row_tokens):
        own, rows = np.split(rows, [len(pairs)])
        yield own, pairs


def score_sharing(model: ShardedModel, pairs: Sequence[TokenPair]) -> Tensor:
    """[pairs, responses], with each distinct response run once. Under DP-SGD, a pair runs as it will in training."""
    return model.score(pairs if model.one_pair_a_pass else each_response(pairs)).view(len(pairs), -1)


class Reference:
    """Use it before the first update, while `model` still has the weights that `identity` names."""

    def __init__(
        self, model: ShardedModel, identity: str, cache: Path | None, progress: Progress, responses: int = 2
    ) -> None:
        self._model, self._progress, self._responses = model, progress, responses
        self._salt = f"{identity}/{model.dtype}{model.quantize or ''}".encode()
        self._db = None
        if cache and model.rank == 0:
            self._db = sqlite3.connect(cache, timeout=600)
            self._db.execute("CREATE TABLE IF NOT EXISTS scores (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")

    def close(self) -> None:
        if self._db:
            self._db.close()

    def scores(
        self,
        store: TokenStore | Mismatched,
        batches: Iterable[NDArray[np.int64]],
        label: str,
        features: NDArray[np.float32] | None = None,
    ) -> Tensor:
        """[pairs, responses], NaN outside `batches`. Where pairs may share a pass, they are batched anew by their text.

        The teacher's `features` are filled in on the way, if there are any.
        """
        scores = torch.full((len(store), self._responses), torch.nan, device=self._model.device)
        batches = list(filter(len, batches))
        done, total = 0, sum(map(len, batches))
        parts: Iterable[tuple[NDArray[np.int64], list[TokenPair]]] = ((rows, store.pairs(rows)) for rows in batches)
        if batches and not self._model.one_pair_a_pass:
            parts = in_related_parts(self._model, store, np.concatenate(batches))
        for rows, pairs in parts:
            self._progress.report(label, done, total)
            found = self._batch(pairs, 0 if features is None else features.shape[1])
            scores[rows] = found[:, : self._responses]
            if features is not None:
                features[rows] = found[:, self._responses :].cpu().numpy()
            done += len(rows)
        self._progress.report(label, done, total)
        return scores

    def _batch(self, pairs: Sequence[TokenPair], features: int) -> Tensor:
        width = self._responses + features
        known = np.full((len(pairs), width), np.nan, np.float32)
        keys = [self._key(pair) for pair in pairs] if self._db else []
        for index, key in enumerate(keys):
            hit = self._db and self._db.execute("SELECT value FROM scores WHERE key = ?", (key,)).fetchone()
            if hit and len(values := np.frombuffer(hit[0], np.float32)) >= width:
                known[index] = values[:width]
        scores = torch.from_numpy(known).to(self._model.device)
        dist.broadcast(scores, src=0)
        if missing := scores[:, 0].isnan().nonzero().flatten().tolist():
            score = score_with_features if features else score_sharing
            scores[missing] = score(self._model, [pairs[index] for index in missing])
            if self._db:
                known = scores.cpu().numpy()
                with self._db:
                    new = [(keys[index], known[index].tobytes()) for index in missing]
                    self._db.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?)", new)
        return scores

    def _key(self, pair: TokenPair) -> bytes:
        parts = (pair.prompt, *pair.responses, *(pair.scored or ()))
        lengths = str([len(part) for part in parts]).encode()
        return hashlib.sha256(b"".join([self._salt, lengths, *(part.tobytes() for part in parts)])).digest()[:16]
