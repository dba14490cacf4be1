"""DPO margins of a saved model against its reference, with one model in memory at a time."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from privray.models.loading import DTYPES, load_model
from privray.models.packing import share
from privray.models.scorer import Scorer, why_not_packed
from privray.models.source import ModelSource
from privray.models.token_store import TokenStore
from privray.training.objectives import margins
from privray.training.sampling import in_batches


def reward_margins(
    policy: ModelSource,
    reference: ModelSource,
    store: TokenStore,
    *,
    beta: float,
    max_length: int,
    precision: str,
) -> NDArray[np.float32]:
    scores = [
        _log_probs(source, store, label, max_length, precision)
        for label, source in (("model", policy), ("reference", reference))
    ]
    return margins(scores[0], scores[1], torch.tensor(store.second_won), beta).numpy()


@torch.no_grad()
def _log_probs(source: ModelSource, store: TokenStore, label: str, max_length: int, precision: str) -> Tensor:
    on_gpu = torch.cuda.is_available()
    model = load_model(source, DTYPES[precision], device_map="auto" if on_gpu else None)
    scorer = Scorer(model, packed=why_not_packed(model.config.get_text_config(), max_length) is None)
    scores = torch.empty(len(store), 2)
    with tqdm(desc=f"scoring the {label}", total=len(store), unit="pair", disable=None) as bar:
        for rows in in_batches(np.arange(len(store)), 256):
            pairs = store.pairs(rows)
            for indexes in filter(None, share([pair.size for pair in pairs], 1, 8192 if on_gpu else 1024)[0]):
                scores[rows[indexes]] = scorer([pairs[index] for index in indexes]).cpu()
                bar.update(len(indexes))
    return scores
