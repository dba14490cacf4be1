"""Score and continue tokens with one saved model, in this process."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from privray.data.pairs import Comparison
from privray.data.turns import Conversation
from privray.evaluation.samples import Sample
from privray.generation.local import LocalGenerator
from privray.generation.protocols import Candidate, ResponseSettings
from privray.models.loading import load_for_inference
from privray.models.packing import TokenPair, related_order
from privray.models.policy import Policy, why_not_packed
from privray.models.scoring import score
from privray.models.source import ModelSource
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.runtime.errors import InputError
from privray.runtime.process import release_gpu_memory

# Pairs whose tokens are held at once, to find those that start alike; and pairs to a step of the progress bar.
_HELD, _A_STEP = 1 << 16, 512


def load_scorer(source: ModelSource, max_length: int, precision: str | None = None) -> Policy:
    release_gpu_memory()
    model = load_for_inference(source, precision)
    # What does not fit is offloaded, and scoring reads some weights directly.
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"{source.name} does not fit in the free memory of {torch.cuda.device_count()} GPU(s)")
    return Policy(model, packed=why_not_packed(model.config, max_length) is None)


def score_sample(
    source: ModelSource, tokenizer_of: ModelSource, sample: Sample, max_length: int, precision: str
) -> NDArray[np.float64]:
    """[2, pairs, 2]: the responses' log-probabilities, and their counts of tokens."""
    scorer, encoder = load_scorer(source, max_length, precision), PairEncoder(load_tokenizer(tokenizer_of), max_length)
    texts, parts = iter(sample), []
    with tqdm(desc="scoring", total=len(sample), unit="pair", disable=None, leave=False) as progress:
        while pairs := [encoder.encode(text) for text in islice(texts, _HELD)]:
            order, scores = related_order(pairs), np.empty((len(pairs), len(pairs[0].responses)))
            for start in range(0, len(pairs), _A_STEP):
                step = order[start : start + _A_STEP]
                scores[step] = score(scorer, [pairs[index] for index in step])
                progress.update(len(step))
            parts.append(np.array([scores, [pair.lengths for pair in pairs]]))
    return np.concatenate(parts, axis=1)


def answer_sample(
    source: ModelSource,
    reference: ModelSource | None,
    sample: Iterable[Comparison],
    sampling: ResponseSettings,
    max_length: int,
    file: Path,
) -> NDArray[np.float64] | None:
    """Write each prompt's answers to `file`, in one list. With a `reference`, give each one's log π − log π_ref."""
    release_gpu_memory()
    generator = LocalGenerator.of(source, "transformers", sampling)
    if (room := min(max_length, generator.room)) < 1:
        raise InputError(
            f"--max-new-tokens leaves no room for a prompt in the {generator.context} positions of {source.name}"
        )
    writer = generator.start()
    # As in training, a long prompt loses its start.
    prompts = [writer.encoder.prompt_tokens(text.prompt)[-room:] for text in sample]
    answers = [one for own in writer.complete(prompts, 0) for one in own]
    # The token limit can cut a character in half. A server leaves that half out too.
    file.write_text(json.dumps([writer.decode(tokens).text.rstrip("\ufffd").strip() for tokens in answers]))
    if reference is None:
        return None
    del writer
    pairs = [as_pair(prompts[number // sampling.candidates], tokens) for number, tokens in enumerate(answers)]
    own, other = (
        score(load_scorer(one, room + generator.sampling.max_new_tokens), pairs) for one in (source, reference)
    )
    return (own - other)[:, 0]


def score_answers_given(
    source: ModelSource, tokenizer_of: ModelSource, answers: list[tuple[Conversation, Candidate]], max_length: int
) -> NDArray[np.float64]:
    """Give [2, answers]: their log-probabilities, and their counts of tokens. One that was cut off gets no ending."""
    encoder, pairs = PairEncoder(load_tokenizer(tokenizer_of), max_length), []
    ends = encoder.end_tokens
    for prompt, (text, is_finished) in answers:
        pair = encoder.encode(Comparison(prompt, text, text, False))
        tokens = pair.responses[0].tolist()
        end = next((place for place, token in enumerate(tokens) if token in ends), len(tokens))
        pairs.append(as_pair(pair.prompt, tokens[: max(1, end + is_finished)]))
    return np.array([score(load_scorer(source, max_length), pairs)[:, 0], [pair.lengths[0] for pair in pairs]])


def as_pair(prompt: Any, *responses: Any) -> TokenPair:
    return TokenPair(np.array(prompt, np.int32), tuple(np.array(response, np.int32) for response in responses))
