"""What scores text, and the linear reward that `central` and `synth` release, which is stored in `rewards.json`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from privray.data.pairs import Conversation
from privray.runtime.errors import require_readable

# Version 2 adds `by_prompt`, and the features `pools_response` and `prior_weight`.
FORMAT_VERSION = 2
REWARDS = "rewards.json"


class Scorer(Protocol):
    def scores(
        self, prompts: Sequence[Conversation], responses: Sequence[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Each response's reward, and the cluster that gave it. A reward model is cluster 0."""


class StartScorer(Protocol):
    """It holds no weights, so it can be sent to the process that scores."""

    def __call__(self, *, may_use_gpu: bool = True) -> Scorer: ...


def unit(rows: NDArray[np.floating]) -> NDArray[np.float64]:
    """A copy with each row at unit length. One that has no length, or is not finite, becomes zero."""
    rows = np.array(rows, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    usable = np.isfinite(lengths) & (lengths > 1e-6)
    rows[~usable] = 0
    rows /= np.where(usable, lengths, 1)[:, None]
    return rows


class Features(NamedTuple):
    """A response's features are its unit embedding, then `length_weight` × log(1 + its characters).

    With `reads_prompt`, the end of the prompt is embedded along with it. With `pools_response` too, only the
    response's own states are averaged. With a `prior_weight`, that times a public model's score comes last.
    """

    reads_prompt: bool
    length_weight: float
    pools_response: bool = False
    prior_weight: float = 0.0

    @property
    def plain_count(self) -> int:
        """How many features follow the embedding."""
        return 2 if self.prior_weight else 1


class ByPrompt(NamedTuple):
    """A prompt's embedding times `axes` says how much of each row of `vectors` its reward adds."""

    axes: NDArray[np.float64]
    vectors: NDArray[np.float64]


@dataclass(frozen=True)
class Rewards:
    """Cluster k rewards a response with `vectors[k]` · its features.

    With `topics`, a prompt goes to the cluster whose row lies nearest to it. Otherwise it draws one by `weights`.
    """

    vectors: NDArray[np.float64]
    weights: NDArray[np.float64]
    features: Features
    topics: NDArray[np.float64] | None = None
    # How far its noisy sum stood from chance, as a z-score. The receipt keeps this, and `rewards.json` does not.
    signal: float | None = None
    by_prompt: ByPrompt | None = None

    @property
    def needs_prompts(self) -> bool:
        return self.topics is not None or self.by_prompt is not None

    def score(
        self, features: NDArray[np.floating], embedded_prompts: NDArray[np.floating], clusters: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        vectors = self.vectors[clusters]
        if self.by_prompt:
            vectors = vectors + embedded_prompts @ self.by_prompt.axes @ self.by_prompt.vectors
        return (features * vectors).sum(axis=1)

    def nearest(self, embedded_prompts: NDArray[np.floating]) -> NDArray[np.int64]:
        assert self.topics is not None
        return np.where(self.weights > 0, embedded_prompts @ self.topics.T, -np.inf).argmax(axis=1)

    def drawn(self, prompts: Sequence[Conversation], seed: int) -> NDArray[np.int64]:
        """Draw each prompt's cluster by a hash, so that all its responses meet one reward, whenever they are scored."""
        digests = b"".join(hashlib.sha256(json.dumps([seed, prompt]).encode()).digest()[:4] for prompt in prompts)
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges, np.frombuffer(digests, "<u4") / 2**32 * edges[-1], side="right")

    def save(self, folder: Path) -> None:
        arrays = {name: np.asarray(getattr(self, name)).tolist() for name in ("weights", "vectors", "topics")}
        fields = (
            self.features._asdict() | arrays | {"by_prompt": self.by_prompt and [a.tolist() for a in self.by_prompt]}
        )
        (folder / REWARDS).write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}) + "\n")

    @staticmethod
    def load(folder: Path) -> "Rewards":
        stored = json.loads((folder / REWARDS).read_bytes())
        require_readable(folder / REWARDS, stored["format_version"], FORMAT_VERSION)
        topics = None if stored["topics"] is None else np.array(stored["topics"])
        features = Features(**{name: stored[name] for name in Features._fields if name in stored})
        by_prompt = ByPrompt(*map(np.array, stored["by_prompt"])) if stored.get("by_prompt") else None
        return Rewards(np.array(stored["vectors"]), np.array(stored["weights"]), features, topics, by_prompt=by_prompt)


def row_type(difference_width: int, prompt_width: int) -> np.dtype[Any]:
    return np.dtype([("difference", "<f4", (difference_width,)), ("prompt", "<f4", (prompt_width,))])
