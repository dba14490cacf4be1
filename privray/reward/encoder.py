"""A public sentence encoder, and the features that DPPrefSyn's rewards are linear in."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from privray.data.pairs import Conversation
from privray.models.source import ModelSource
from privray.reward.linear import Features, Rewards, unit
from privray.runtime.errors import InputError, first_line

_REMEMBERED = 1 << 15
# No tokenizer's tokens average more characters than this, so longer text is past any window.
_CHARACTERS_A_TOKEN = 16


class Encoder:
    """Remembers recent texts, since preference data shows one response many times.

    Texts that share a batch are padded together, which changes each other's rounding. So unless the
    texts are `public`, each runs alone, and one record cannot move another's features.
    """

    def __init__(
        self, source: ModelSource, features: Features, *, may_use_gpu: bool = True, public: bool = False
    ) -> None:
        import transformers
        from sentence_transformers import SentenceTransformer

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._features, self._batch_size = features, 16 if public else 1
        self._known: dict[str, NDArray[np.float32]] = {}
        try:
            device = None if may_use_gpu else "cpu"
            self._model = SentenceTransformer(str(source.folder), device=device, trust_remote_code=False)
            # A checkpoint loads in the precision that it was saved in, where two devices would differ by far more.
            self._model.float()
            self._window = min(self._model.max_seq_length or 512, 8192)
            self._model.max_seq_length = self._window
            self._embed([self._tail((("user", "a"),), 1), "a b"])
        except Exception as error:
            raise InputError(f"--encoder {source.name} is not a sentence encoder: {first_line(error)}") from None

    def prompts(self, prompts: Sequence[Conversation]) -> NDArray[np.float64]:
        return self._embed([self._tail(prompt, self._window // 2) for prompt in prompts])

    def responses(self, prompts: Sequence[Conversation], responses: Sequence[str]) -> NDArray[np.float64]:
        texts = responses = [response.strip() for response in responses]
        if self._features.reads_prompt:
            # Were the window to end before the response began, both sides of a pair would look the same.
            texts = [f"{self._tail(p, self._window // 4)}\n{r}" for p, r in zip(prompts, responses, strict=True)]
        lengths = self._features.length_weight * np.log1p([len(response) for response in responses])
        return np.column_stack([self._embed(texts), lengths])

    def _tail(self, prompt: Conversation, tokens: int) -> str:
        text = "\n".join(content.strip() for _, content in prompt)[-_CHARACTERS_A_TOKEN * tokens :]
        ids = self._model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return text if len(ids) <= tokens else self._model.tokenizer.decode(ids[-tokens:])

    def _embed(self, texts: Sequence[str]) -> NDArray[np.float64]:
        texts = [text[: _CHARACTERS_A_TOKEN * self._window] for text in texts]
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        if new := list(dict.fromkeys(text for text in texts if text not in self._known)):
            embedded = self._model.encode(new, batch_size=self._batch_size, show_progress_bar=False)
            self._known.update(zip(new, embedded, strict=True))
        return unit(np.stack([self._known[text] for text in texts]))


class LinearScorer:
    """A `Scorer` for DPPrefSyn's rewards. `seed` fixes the cluster that a prompt draws."""

    def __init__(self, rewards: Rewards, encoder: ModelSource, seed: int, *, may_use_gpu: bool = True) -> None:
        self._rewards, self._seed = rewards, seed
        self._encoder = Encoder(encoder, rewards.features, may_use_gpu=may_use_gpu, public=True)

    def scores(
        self, prompts: Sequence[Conversation], responses: Sequence[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        if not responses:
            return np.empty(0), np.empty(0, np.int64)
        if self._rewards.topics is None:
            clusters = self._rewards.drawn(prompts, self._seed)
        else:
            clusters = self._rewards.nearest(self._encoder.prompts(prompts))
        return (self._encoder.responses(prompts, responses) * self._rewards.vectors[clusters]).sum(axis=1), clusters
