"""A sequence classifier: a reward model, or a detector of sentiment or toxicity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from privray.data.pairs import Conversation
from privray.data.turns import as_chat, as_text, split_tools
from privray.models.chat import for_templates
from privray.models.loading import load_config, position_limit
from privray.models.source import ModelSource
from privray.runtime.errors import InputError, first_line

_GOOD, _BAD = ("positive", "helpful", "good"), ("toxic", "toxicity", "negative")


def require_reward_model(source: ModelSource) -> None:
    config = load_config(source)
    if config.num_labels != 1 or not any("SequenceClassification" in name for name in config.architectures or []):
        raise InputError(
            f"--judge {source.name} is no reward model with one output; serve a chat model, and give its URL"
        )


def liking(source: ModelSource) -> NDArray[np.float64]:
    """Give the weights that turn a reward model's or a classifier's logits into one score, where higher is better."""
    config = load_config(source)
    labels = [name.casefold() for _, name in sorted(config.id2label.items())]
    weights = np.array([(name in _GOOD) - (name in _BAD) for name in labels], np.float64)
    if not source.is_classifier or (len(labels) > 2 and not weights.any()):
        raise InputError(
            f"--prior {source.name} should be a sequence classifier with one or two labels, or one called `positive`"
        )
    return weights if weights.any() else np.array([-1.0, 1.0][-len(labels) :])


def bad_label(source: ModelSource) -> int:
    labels = {name.casefold(): number for number, name in load_config(source).id2label.items()}
    if not (found := [labels[name] for name in _BAD if name in labels]):
        raise InputError(f"--classifier {source.name} has no label `negative` or `toxic`")
    return found[0]


class Classifier:
    def __init__(self, source: ModelSource, *, may_use_gpu: bool = True) -> None:
        config, on_gpu = load_config(source), may_use_gpu and torch.cuda.is_available()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source.folder, truncation_side="left")
            self._model = AutoModelForSequenceClassification.from_pretrained(
                source.folder,
                use_kernels=False,
                dtype="auto" if on_gpu else torch.float32,
                device_map="auto" if on_gpu else None,
            ).eval()
        except Exception as error:
            raise InputError(f"{source.name} does not load as a classifier: {first_line(error)}") from None
        self._limit = min(position_limit(config), self._tokenizer.model_max_length, 8192)

    def scores(
        self, prompts: Sequence[Conversation], responses: Sequence[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        rewards = [self._logits(**self._input(*pair))[0] for pair in zip(prompts, responses, strict=True)]
        return np.array(rewards), np.zeros(len(rewards), np.int64)

    def logits(self, prompt: Conversation, response: str) -> list[float]:
        """A reward model reads the prompt too. A classifier of several labels was trained on single texts."""
        is_reward = self._model.config.num_labels == 1
        return self._logits(**(self._input(prompt, response) if is_reward else {"text": as_text(response) or "."}))

    def chances(self, texts: Sequence[str], label: int) -> NDArray[np.float64]:
        logits = torch.tensor([self._logits(text=text or ".") for text in texts])
        is_multiple = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if is_multiple else logits.softmax(1))[:, label].double().numpy()

    def _input(self, prompt: Conversation, response: str) -> dict[str, Any]:
        if self._tokenizer.chat_template is None:
            return {"text": "\n".join(as_text(said) for _, said in prompt), "text_pair": as_text(response) or "."}
        turns = for_templates(as_chat((*split_tools(prompt)[1], ("assistant", response))))
        return {"text": self._tokenizer.apply_chat_template(turns, tokenize=False), "add_special_tokens": False}

    @torch.no_grad()
    def _logits(self, **text: Any) -> list[float]:
        # One at a time, as many reward models have no padding token.
        tokens = self._tokenizer(**text, truncation=True, max_length=self._limit, return_tensors="pt")
        return self._model(**tokens.to(self._model.device)).logits[0].tolist()
