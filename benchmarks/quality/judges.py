"""Prompts, a small model's answers to them, and two judges of those whose taste is known.

`sentiment` wants the more positive answer. `by-prompt` wants that for a story, and the more negative one for a report.
"""

import itertools
import random
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from privray.generation.local import LocalGenerator, LocalWriter
from privray.generation.protocols import Candidate, ResponseSettings
from privray.models.source import find_model

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# A larger model than the one that is trained rates fluency.
READER = "EleutherAI/pythia-70m"
JUDGES = ("sentiment", "by-prompt")
NEW_TOKENS = 20

_ASKS = ("Tell me a story about the {} {}.", "Write a report on the {} {}.")
_KINDS = "old new small big local first last next quiet busy public family summer winter weekend evening".split()  # noqa: SIM905
_THINGS = (  # noqa: SIM905
    "film book hotel meal concert game class trip city garden school phone car house beach museum party train shop "
    "office song team park market bridge lesson dinner festival library island"
).split()


def prompts(part: str, count: int) -> list[str]:
    """The parts `votes`, `public` and `held-out` ask about different things."""
    things = _THINGS[("votes", "public", "held-out").index(part) :: 3]
    every = [ask.format(kind, thing) for ask, kind, thing in itertools.product(_ASKS, _KINDS, things)]
    random.Random(0).shuffle(every)
    return list(itertools.islice(itertools.cycle(every), count))


def answers(model: str, asked: list[str], each: int, seed: int) -> list[list[Candidate]]:
    generator = LocalGenerator.of(find_model(model), "transformers", ResponseSettings(each, NEW_TOKENS, 1.0))
    made = LocalWriter(generator, stops_at_next_turn=False).generate([(("user", one),) for one in asked], 10**6 * seed)
    return [[Candidate(text.strip() or ".", is_finished) for text, is_finished in own] for own in made.candidates]


@cache
def _loaded(kind: Any, name: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(name, dtype=torch.float32).eval(), tokenizer


def _in_batches(tokenizer: Any, texts: list[str]) -> Any:
    return (tokenizer(texts[at : at + 32], padding=True, return_tensors="pt") for at in range(0, len(texts), 32))


@torch.no_grad()
def positivity(texts: list[str]) -> NDArray[np.float64]:
    model, tokenizer = _loaded(AutoModelForSequenceClassification, CLASSIFIER)
    logits = torch.cat([model(**batch).logits for batch in _in_batches(tokenizer, texts)])
    return (logits[:, 1] - logits[:, 0]).double().numpy()


def taste(judge: str, asked: list[str]) -> NDArray[np.float64]:
    """The sign that the judge puts on positivity, for each prompt."""
    return np.array([-1.0 if judge == "by-prompt" and "report" in prompt else 1.0 for prompt in asked])


@torch.no_grad()
def losses_a_token(texts: list[str]) -> NDArray[np.float64]:
    model, tokenizer = _loaded(AutoModelForCausalLM, READER)
    found = []
    for batch in _in_batches(tokenizer, [f"{tokenizer.eos_token} {text}" for text in texts]):
        logits, mask = model(**batch).logits[:, :-1], batch["attention_mask"][:, 1:]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
        found.append((losses * mask).sum(1) / mask.sum(1))
    return torch.cat(found).double().numpy()


def variety(texts: list[str]) -> float:
    """The share of distinct words among all the words."""
    words = " ".join(texts).casefold().split()
    return len(set(words)) / len(words)
