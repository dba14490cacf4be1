"""Turn a model's own answers into pairs, so that it gains reward and keeps its length and its variety.

A linear reward likes some lengths and some words, and a model that chases it shrinks and repeats itself. So what length
and common words explain of the reward is taken out, and whichever has drifted from the base's is pushed back.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from privray.data.turns import Conversation
from privray.generation.protocols import Candidate
from privray.reward.linear import Scorer
from privray.synthesis.pools import Pair, usable

# A drift of a tenth weighs as much as this many tenths of the reward's standard deviation.
_PUSH = 4.0
_HELD_VARIETY = 0.9
# Past these ratios to the base's answers, a gain in reward is taken for gaming.
_LENGTHS, _LEAST_VARIETY, _MOST_PERPLEXITY = (0.6, 1.6), 0.75, 2.0
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|[\u2e80-\u9fff]")


class Answered(NamedTuple):
    """`sample` is one answer as it was drawn, to measure the model by. `texts` are those that may be trained on."""

    prompt: Conversation
    sample: Candidate
    sample_reward: float
    texts: list[str]
    rewards: list[float]


def score_answers(
    model: Scorer, prompts: Sequence[Conversation], generated: Sequence[list[Candidate] | str | None]
) -> list[Answered]:
    answered, wanted = [], dict[tuple[Conversation, str], None]()
    for prompt, candidates in zip(prompts, generated, strict=True):
        if isinstance(candidates, list):
            sample, choices = candidates[0], usable(candidates, drop_cut_off=False)
            texts = [choice.text for choice in choices] if isinstance(choices, list) else []
            answered.append((prompt, sample._replace(text=sample.text.strip()), texts))
            wanted |= dict.fromkeys((prompt, text) for text in (sample.text.strip(), *texts))
    scores = model.scores([prompt for prompt, _ in wanted], [text for _, text in wanted])[0]
    rewards = dict(zip(wanted, scores.tolist(), strict=True))
    return [
        Answered(prompt, sample, rewards[prompt, sample.text], texts, [rewards[prompt, text] for text in texts])
        for prompt, sample, texts in answered
    ]


class Change(NamedTuple):
    """How a model's answers differ from its base's. The reward's gain is in standard errors."""

    reward_gain: float
    length_ratio: float
    variety_ratio: float

    @staticmethod
    def between(base: Sequence[Answered], now: Sequence[Answered]) -> "Change":
        before, after = (np.array([one.sample_reward for one in own]) for own in (base, now))
        error = math.sqrt(before.var() / len(before) + after.var() / len(after))
        lengths = [1 + np.mean([len(one.sample.text) for one in own]) for own in (base, now)]
        words = [[word for one in own for word in _words(one.sample.text)] for own in (base, now)]
        # The share of distinct words falls with their count, so both are cut to the same.
        distinct = [1 + len(set(own[: min(map(len, words))])) for own in words]
        gain = float(after.mean() - before.mean()) / max(error, 1e-12)
        return Change(gain, float(lengths[1] / lengths[0]), distinct[1] / distinct[0])

    def gaming(self, perplexity_ratio: float) -> str | None:
        """Say how the answers have gone wrong, if they have. `perplexity_ratio` is theirs, as the base reads them."""
        if not _LENGTHS[0] <= self.length_ratio <= _LENGTHS[1]:
            return f"its answers are {self.length_ratio:.2g} times as long as the base's"
        if self.variety_ratio < _LEAST_VARIETY:
            return f"its answers keep only {self.variety_ratio:.0%} of the base's variety"
        if perplexity_ratio > _MOST_PERPLEXITY:
            return f"its answers have {perplexity_ratio:.3g} times the perplexity of the base's"
        return None


def steered_pairs(answers: Sequence[Answered], change: Change) -> Iterator[Pair]:
    """Pair each prompt's best answer with its worst, once length and common words are held."""
    if not (answers := [one for one in answers if one.texts]):
        return
    counts = Counter(word for one in answers for text in one.texts for word in _words(text))

    def traits(text: str) -> tuple[float, float]:
        words = _words(text)
        return math.log1p(len(text)), -sum(1 / counts[word] for word in words) / max(1, len(words))

    rewards = _within_prompts([np.array(one.rewards) for one in answers])
    held = _within_prompts([np.array(list(map(traits, one.texts))) for one in answers])
    rewards = _standardised(rewards - held @ np.linalg.lstsq(held, rewards)[0])
    # Better answers are a little more alike, and to push for all of the base's variety would reward babble.
    held_variety = min(max(change.variety_ratio, _HELD_VARIETY), 1)
    drifts = np.log([change.length_ratio, held_variety / change.variety_ratio])
    steered = np.split(rewards - _PUSH * held @ drifts, np.cumsum([len(one.texts) for one in answers])[:-1])
    for one, own in zip(answers, steered, strict=True):
        if (gap := float(np.ptp(own))) > 1e-5:
            yield Pair(one.prompt, one.texts[own.argmax()], one.texts[own.argmin()], 0, gap, False)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _within_prompts(groups: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    return _standardised(np.concatenate([own - own.mean(axis=0) for own in groups]))


def _standardised(values: NDArray[np.float64]) -> NDArray[np.float64]:
    # A floor keeps rounding from being blown up into a preference.
    return values / np.sqrt(np.mean(values**2, axis=0)).clip(1e-4)
