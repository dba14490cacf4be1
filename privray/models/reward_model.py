"""A reward model: a sequence classifier with one label, as a function from pairs to their responses' rewards.

transformers reads a text's reward at its last token that is not the pad token. Training reads it at the same one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from privray.models.loading import from_files, load_config, require_language_model
from privray.models.lora import Lora, add_lora
from privray.models.packing import TokenPair, Tokens, pack
from privray.models.policy import Policy, why_not_packed
from privray.models.source import ModelSource
from privray.models.tokenizing import load_tokenizer
from privray.models.vision import set_aside
from privray.runtime.errors import InputError, first_line


class RewardModel(Policy):
    """`forward` gives float32 [pairs, responses]. It reads a response as the `tokenizer`'s template lays it out."""

    def __init__(self, model: Any, tokenizer: Any, *, packed: bool) -> None:
        super().__init__(model, packed=packed)
        # Encoding a pair ends each reply with the end token, so that a policy learns to stop. A template may have none.
        self._end = tokenizer.eos_token_id
        self._unread = [tokenizer.pad_token_id]
        if _laid_out(tokenizer)[-1] != self._end:
            self._unread.append(self._end)
        self._ends_earlier_replies = self._end in _laid_out(tokenizer, "user")

    def _read(self, response: Tokens) -> Tokens:
        """Cut a response at the token that is pooled. If nothing is left, that is the prompt's last."""
        response = response[: np.flatnonzero(~np.isin(response, self._unread)).max(initial=-1) + 1]
        if self._ends_earlier_replies:
            return response
        return np.delete(response, np.flatnonzero(response[:-1] == self._end))

    def _packed(self, pairs: Sequence[TokenPair]) -> Tensor:
        # A packed response's last token is no input, so each gets one more, which the pooled token then "predicts".
        spare = np.zeros(1, np.int32)
        packed = pack([TokenPair(p.prompt, tuple(np.append(self._read(r), spare) for r in p.responses)) for p in pairs])
        pooled = packed.sources[np.cumsum(np.bincount(packed.owners)) - 1]
        hidden = self.causal_lm.base_model(**self._inputs(packed, np.unique(pooled))).last_hidden_state[0]
        return self.causal_lm.score(hidden.index_select(0, torch.as_tensor(pooled, device=hidden.device))).float()

    def _padded(self, pairs: Sequence[TokenPair]) -> Tensor:
        texts = [torch.tensor([*p.prompt, *self._read(r)], dtype=torch.long) for p in pairs for r in p.responses]
        input_ids, mask = (
            nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
            for rows in (texts, list(map(torch.ones_like, texts)))
        )
        hidden = self.causal_lm.base_model(input_ids=input_ids, attention_mask=mask, use_cache=False).last_hidden_state
        pooled = torch.stack([own[len(text) - 1] for own, text in zip(hidden, texts, strict=True)])
        return self.causal_lm.score(pooled).float()


def _laid_out(tokenizer: Any, *later_roles: str) -> list[int]:
    chat = [{"role": role, "content": "?"} for role in ("user", "assistant", *later_roles)]
    return tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)


def reward_tokenizer(source: ModelSource) -> Any:
    """With a pad token under which the base's own config, which peft loads an adapter with, pools as ours does.

    That is the config's pad token. If it has none it pools the very last token, so ours must be another.
    """
    tokenizer = load_tokenizer(source)
    special = [number for number, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special]
    own, last = getattr(load_config(source).get_text_config(), "pad_token_id", None), _laid_out(tokenizer)[-1]
    others = [number for number in (tokenizer.pad_token_id, *special) if number not in (None, last)]
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(own if own in special else [*others, last][0])
    # Padding on the left would shift the positions.
    tokenizer.padding_side = "right"
    return tokenizer


def load_classifier(source: ModelSource, pad_token_id: int, dtype: torch.dtype | str, **options: Any) -> Any:
    config = load_config(source)
    config.num_labels = 1
    try:
        model = from_files(AutoModelForSequenceClassification, source, config, dtype=dtype, **options)
    except Exception as error:
        raise InputError(f"model {source.name!r} does not load as a reward model: {first_line(error)}") from None
    if type(getattr(model, "score", None)) is not nn.Linear:
        raise InputError(f"the {config.model_type} architecture has no linear head to make a reward model with")
    model.config.get_text_config().pad_token_id = pad_token_id
    return model


def start_reward_model(
    source: ModelSource, dtype: torch.dtype | str, lora: Lora | int | None, *, packed: bool, **options: Any
) -> RewardModel:
    """Give a language model a head. That starts at zero, so no response is preferred before a vote says so."""
    require_language_model(source)
    if source.base is not None:
        raise InputError(
            f"{source.name} is a LoRA adapter; to start a reward model from it, merge it with `privray export`"
        )
    tokenizer = reward_tokenizer(source)
    model = set_aside(load_classifier(source, tokenizer.pad_token_id, dtype, **options))
    for weight in model.score.parameters():
        nn.init.zeros_(weight)
    if lora:
        model = add_lora(model, source, lora, "SEQ_CLS")
    return RewardModel(model, tokenizer, packed=packed)


def load_reward_model(
    source: ModelSource, tokenizer: Any, dtype: torch.dtype, max_length: int, **options: Any
) -> RewardModel:
    """Load a reward model as training saved it, with `tokenizer` beside it."""
    model = load_classifier(source, tokenizer.pad_token_id, dtype, **options)
    packed = why_not_packed(model.config, max_length) is None
    if source.base is not None:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, source.folder, torch_device="cpu")
    return RewardModel(model, tokenizer, packed=packed)
