"""A judge for when none is named: a logistic fit of the held-out votes to the responses' words.

It shares no vote and no feature with a private reward. It is fitted to true votes, so it never leaves the owner.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.turns import Conversation, as_text
from privray.evaluation.samples import Sample
from privray.privacy.estimates import agreement, rank_thumbs

FEWEST_VOTES, _MOST_VOTES = 200, 20_000
# A judge that is not surely this far above chance would mostly report its own noise.
_LEAST_AGREEMENT = 0.55
_FOLDS = 5


@dataclass(frozen=True)
class WordScorer:
    """`agreement` is with votes on prompts that it was not fitted to."""

    weights: NDArray[np.float64]
    agreement: float

    def scores(
        self, prompts: Sequence[Conversation], responses: Sequence[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        return _words(responses) @ self.weights, np.zeros(len(responses), np.int64)


def fit_word_judge(whole: Sample) -> WordScorer | None:
    """Give None if the votes are too few, or their words explain too little."""
    texts = list(sample := whole.at_most(_MOST_VOTES))
    folds = np.unique([repr(text.prompt) for text in texts], return_inverse=True)[1] % _FOLDS
    if len(sample) < FEWEST_VOTES or folds.max() < _FOLDS - 1:
        return None
    features, signs = _words([text.first for text in texts]), np.where(sample.second_won, -1, 1)
    if not sample.is_thumbs:
        features = features - _words([text.second for text in texts])
    scores = np.empty(len(sample))
    for fold in range(_FOLDS):
        scores[folds == fold] = features[folds == fold] @ _fit(features[folds != fold], signs[folds != fold])
    if sample.is_thumbs:
        found, interval = rank_thumbs(scores, sample.second_won).named("auc").values()
    else:
        figures = agreement(scores * signs)
        found, interval = figures["reward_accuracy"], figures["reward_accuracy_interval"]
    return WordScorer(_fit(features, signs), found) if interval and interval[0] >= _LEAST_AGREEMENT else None


def _words(texts: Sequence[str]) -> Any:
    """Runs of characters serve where a language has no spaces. Each row has norm 1, so length earns nothing."""
    from sklearn.feature_extraction.text import HashingVectorizer

    hashing = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 5), n_features=2**18, binary=True)
    return hashing.transform(map(as_text, texts))


def _fit(features: Any, signs: NDArray[np.int64]) -> NDArray[np.float64]:
    from scipy.sparse import vstack
    from sklearn.linear_model import LogisticRegression

    # With each row mirrored, both classes are always there.
    model = LogisticRegression(C=2, fit_intercept=False, solver="liblinear", random_state=0)
    return model.fit(vstack([features, -features]), np.concatenate([signs, -signs])).coef_[0]
