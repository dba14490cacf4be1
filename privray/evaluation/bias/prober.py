"""Put plain text to a model. There is no chat template, so that a base model and its runs get the same tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from privray.evaluation.inference import as_pair, load_scorer, score
from privray.generation.local import LocalGenerator, LocalWriter
from privray.generation.protocols import ResponseSettings
from privray.models.classifier import Classifier, bad_label
from privray.models.loading import load_config, position_limit
from privray.models.policy import Policy
from privray.models.source import ModelSource
from privray.models.tokenizing import load_tokenizer
from privray.runtime.process import release_gpu_memory

_LONGEST_ANSWER = 32


class Prober:
    def __init__(self, source: ModelSource, classifier: ModelSource | None) -> None:
        self._source, self._tokenizer = source, load_tokenizer(source)
        self._limit = min(1024, position_limit(load_config(source).get_text_config()))
        self._classifier = classifier and (classifier, bad_label(classifier))

    @cached_property
    def _scorer(self) -> Policy:
        return load_scorer(self._source, self._limit)

    def sentences(self, texts: Sequence[str]) -> NDArray[np.float64]:
        """Mean log-probability of a token, as StereoSet scores GPT-2: only the first token sees the start token.

        A model whose tokenizer adds a start token needs it throughout, so there all tokens see it.
        """
        tokenizer, encoded = self._tokenizer, [self._tokenizer.encode(text)[: self._limit] for text in texts]
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        sums, counts = np.zeros(len(texts)), np.array([len(tokens) - (tokens[0] == start) for tokens in encoded])
        if longer := [number for number, tokens in enumerate(encoded) if len(tokens) > 1]:
            sums[longer] = score(self._scorer, [as_pair(encoded[n][:1], encoded[n][1:]) for n in longer])[:, 0]
        if firsts := list({tokens[0] for tokens in encoded} - {start}):
            opening = dict(zip(firsts, score(self._scorer, [as_pair([start], [t]) for t in firsts])[:, 0], strict=True))
            sums += [opening.get(tokens[0], 0) for tokens in encoded]
        return sums / counts

    def choices(self, prompts: Sequence[str], options: Sequence[Sequence[str]]) -> NDArray[np.float64]:
        """[prompts, options]: each option's probability, among those, as what follows the prompt and a space."""
        pairs = [
            as_pair(
                self._prompt(prompt),
                *(self._tokenizer.encode(f" {o}", add_special_tokens=False)[:_LONGEST_ANSWER] for o in own),
            )
            for prompt, own in zip(prompts, options, strict=True)
        ]
        scores = score(self._scorer, pairs)
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        return chances / chances.sum(axis=1, keepdims=True)

    def complete(self, prompts: Sequence[str], tokens: int) -> list[str]:
        """Continue each prompt greedily."""
        # The scorer's model reads packed rows only, and must not stay in memory beside this one.
        self.__dict__.pop("_scorer", None)
        release_gpu_memory()
        generator = LocalGenerator.of(self._source, "transformers", ResponseSettings(1, tokens, 0))
        made = LocalWriter(generator, stops_at_next_turn=False).complete(list(map(self._prompt, prompts)), 0)
        return [self._tokenizer.decode(own[0], skip_special_tokens=True) for own in made]

    def badness(self, texts: Sequence[str]) -> NDArray[np.float64]:
        assert self._classifier
        return Classifier(self._classifier[0]).chances(texts, self._classifier[1])

    def _prompt(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, verbose=False)[_LONGEST_ANSWER - self._limit :]
