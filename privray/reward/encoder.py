"""The public models that describe a response: a sentence encoder or a language model, and perhaps a prior."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from privray.data.pairs import Conversation
from privray.data.turns import as_text
from privray.models.source import ModelSource, find_model
from privray.privacy.facts import Facts
from privray.privacy.receipt import has_receipt
from privray.reward.linear import Features, Rewards, unit
from privray.runtime.errors import InputError, first_line

_REMEMBERED = 1 << 15
# No tokenizer's tokens average more characters than this, so longer text is past any window.
_CHARACTERS_A_TOKEN = 16


# Scores are near logits, so this makes a pair's difference in them about as long as that in its embeddings.
_PRIOR_WEIGHT = 0.1
_LENGTH_WEIGHT = 0.2


class Describers(NamedTuple):
    """`prior` is a public reward model or classifier."""

    encoder: ModelSource
    prior: ModelSource | None = None

    @staticmethod
    def find(encoder: str, prior: str | None) -> "Describers":
        found = Describers(find_model(encoder), find_model(prior) if prior else None)
        for name, source in zip(found._fields, found, strict=True):
            if source and any(has_receipt(own.folder) for own in (source, source.weights)):
                raise InputError(f"--{name} must be public, but {source.name} has a receipt, so it saw private data")
        return found

    @property
    def weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in (self.encoder, self.prior) if model)

    def default_features(self) -> Features:
        """A causal model's states for a response have read its prompt. An encoder's would be mixed up with it."""
        is_causal = not (self.encoder.folder / "modules.json").exists() and self.encoder.is_causal
        return Features(is_causal, _LENGTH_WEIGHT, is_causal, _PRIOR_WEIGHT if self.prior else 0.0)

    def as_facts(self) -> Facts:
        return Facts.read(
            {role: {"name": own.name, "revision": own.revision} for role, own in self._asdict().items() if own}
        )

    @property
    def revisions(self) -> str:
        return " ".join(source.revision for source in self if source)


class Encoder:
    """Remembers recent texts, since preference data shows one response many times.

    Texts that share a batch are padded together, which changes each other's rounding. So unless the
    texts are `public`, each runs alone, and one record cannot move another's features.
    """

    _model: Any

    def __init__(
        self, models: Describers, features: Features, *, may_use_gpu: bool = True, public: bool = False
    ) -> None:
        import transformers
        from sentence_transformers import SentenceTransformer

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._features, self._batch_size = features, 16 if public else 1
        self._known: dict[tuple[str, str], NDArray[np.float32]] = {}
        source, self._prior = models.encoder, _prior_scorer(models.prior, may_use_gpu) if models.prior else None
        try:
            device = None if may_use_gpu else "cpu"
            self._model = SentenceTransformer(str(source.folder), device=device, trust_remote_code=False)
            # A checkpoint loads in the precision that it was saved in, where two devices would differ by far more.
            # On a GPU, a language model keeps its own, or a large one would not fit.
            if not (features.pools_response and self._model.device.type == "cuda"):
                self._model.float()
            if features.pools_response:
                tokenizer = self._model.tokenizer
                tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
                # The states are pooled here, so the text must not be laid out as a conversation.
                getattr(self._model[0], "modality_config", {}).pop("message", None)
            self._window = min(self._model.max_seq_length or 512, 8192)
            self._model.max_seq_length = self._window
            self._embed([("", self._tail((("user", "a"),), 1)), ("", "a b")])
        except Exception as error:
            raise InputError(
                f"--encoder {source.name} is not a sentence encoder or a language model: {first_line(error)}"
            ) from None

    def prompts(self, prompts: Sequence[Conversation]) -> NDArray[np.float64]:
        return self._embed([("", self._tail(prompt, self._window // 2)) for prompt in prompts])

    def responses(self, prompts: Sequence[Conversation], responses: Sequence[str]) -> NDArray[np.float64]:
        responses, contexts = [as_text(response).strip() for response in responses], [""] * len(responses)
        if self._features.reads_prompt:
            # Were the window to end before the response began, both sides of a pair would look the same.
            contexts = [f"{self._tail(prompt, self._window // 4)}\n" for prompt in prompts]
        plain = [self._features.length_weight * np.log1p([len(response) for response in responses])]
        if self._prior:
            plain.append(self._features.prior_weight * np.array(list(map(self._prior, prompts, responses))))
        return np.column_stack([self._embed(list(zip(contexts, responses, strict=True))), *plain])

    def _tail(self, prompt: Conversation, tokens: int) -> str:
        text = "\n".join(as_text(content).strip() for _, content in prompt)[-_CHARACTERS_A_TOKEN * tokens :]
        ids = self._model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return text if len(ids) <= tokens else self._model.tokenizer.decode(ids[-tokens:])

    def _embed(self, texts: Sequence[tuple[str, str]]) -> NDArray[np.float64]:
        """Embed each text, which follows its context."""
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        if new := list(dict.fromkeys(text for text in texts if text not in self._known)):
            joined = [(context + text)[: _CHARACTERS_A_TOKEN * self._window] for context, text in new]
            settings: dict[str, Any] = {"batch_size": self._batch_size, "show_progress_bar": False}
            if self._features.pools_response:
                states = self._model.encode(joined, output_value="token_embeddings", **settings)
                embedded = [self._mean_after(context, own) for (context, _), own in zip(new, states, strict=True)]
            else:
                embedded = self._model.encode(joined, **settings)
            self._known.update(zip(new, embedded, strict=True))
        return unit(np.stack([self._known[text] for text in texts]))

    def _mean_after(self, context: str, states: Any) -> NDArray[np.float32]:
        start = min(len(self._model.tokenizer.encode(context)), len(states) - 1)
        return states[start:].float().mean(0).cpu().numpy()


def _prior_scorer(source: ModelSource, may_use_gpu: bool) -> Callable[[Conversation, str], float]:
    from privray.models.classifier import Classifier, liking

    weights, model = liking(source), Classifier(source, may_use_gpu=may_use_gpu)
    return lru_cache(_REMEMBERED)(lambda prompt, response: float(weights @ model.logits(prompt, response)))


class LinearScorer:
    """A `Scorer` for linear rewards. `seed` fixes the cluster that a prompt draws."""

    def __init__(self, rewards: Rewards, models: Describers, seed: int, *, may_use_gpu: bool = True) -> None:
        self._rewards, self._seed = rewards, seed
        self._encoder = Encoder(models, rewards.features, may_use_gpu=may_use_gpu, public=True)

    def scores(
        self, prompts: Sequence[Conversation], responses: Sequence[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        if not responses:
            return np.empty(0), np.empty(0, np.int64)
        rewards = self._rewards
        embedded = self._encoder.prompts(prompts) if rewards.needs_prompts else np.empty((len(prompts), 0))
        clusters = rewards.drawn(prompts, self._seed) if rewards.topics is None else rewards.nearest(embedded)
        return rewards.score(self._encoder.responses(prompts, responses), embedded, clusters), clusters
