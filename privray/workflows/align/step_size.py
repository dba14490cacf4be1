"""The default learning rate: what the model can take, cut to what the votes can support."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from privray.artifacts.releases import Release
from privray.data.pair_files import part_files, read_part
from privray.data.quotations import exchange
from privray.data.selection import PrivatePairs
from privray.data.turns import spoken
from privray.models.loading import start_policy
from privray.models.lora import Lora
from privray.models.source import ModelSource
from privray.models.tokenizing import load_tokenizer
from privray.training.drift import public_pairs
from privray.workflows.align.options import AlignOptions

# From this width up, the rate follows from the width. Narrower models differ too much, so theirs is measured.
_ANCHOR_WIDTH = 576
# How far one step of Adam may move a token's log-probability. It gives the anchor's own rate for SmolLM2-135M.
_NATS_A_STEP = 0.7
_ENOUGH_VOTES = 200
_ENOUGH_A_STEP = 15
_SAMPLED_ROWS = 20_000


@dataclass(frozen=True)
class Evidence:
    """`votes` is how many true votes would tell as much. `distinct` is the share of responses that are no repeat."""

    votes: float = math.inf
    distinct: float = 1.0

    @staticmethod
    def of_releases(releases: Sequence[Release], options: AlignOptions) -> "Evidence":
        kept = 1 - 2 * np.concatenate([one.flip_probabilities() for one in releases])
        rows = (text for one in releases for part in part_files(one.pairs) for text, _ in read_part(part))
        sampled = islice(rows, _SAMPLED_ROWS)
        hashes = np.array(
            [exchange(spoken(text.prompt[-1][1]), spoken(said)) for text in sampled for said in text[1:3]]
        )
        return Evidence(float(np.square(kept.clip(max=_kept(options))).sum()), _distinct(hashes))

    @staticmethod
    def of_private(pairs: PrivatePairs, options: AlignOptions) -> "Evidence":
        """It reads no vote, and no text that the method protects."""
        if options.protects_text or not pairs.snapshot.has_votes:
            return Evidence()
        index = pairs.snapshot.index[pairs.kept]
        # The rows that its release would begin with.
        hashes = index["exchanges"][np.argsort(index["high"])[:_SAMPLED_ROWS]]
        return Evidence(len(pairs) * _kept(options) ** 2, _distinct(hashes))


def _kept(options: AlignOptions) -> float:
    """The share of a vote's signal that survives the flips."""
    return math.tanh((options.epsilon or math.inf) / (options.max_per_annotator or 1) / 2)


def _distinct(hashes: Any) -> float:
    return len(np.unique(hashes)) / hashes.size


def learning_rate(options: AlignOptions, source: ModelSource, width: int, evidence: Evidence) -> float:
    """`options` says if it is LoRA, and of what rank."""
    rate = 2e-5 * (_ANCHOR_WIDTH / width) ** 1.5 * (10 if options.lora else 1)
    if width < _ANCHOR_WIDTH:
        rate = _NATS_A_STEP / _sensitivity(source, options.adapter)
    # A response that comes many times is learnt by heart at the full rate. A reward model has no fluency to lose.
    rate *= max(evidence.distinct, 1 / 16) if options.kind.writes_text else 2 if options.protects_text else 10
    rate *= min(1, evidence.votes / _ENOUGH_VOTES) ** 0.5
    # Adam's steps are as long for a few pairs as for many, and more of each is chance.
    rate *= 1 if options.protects_text else min(1, (options.batch_size or 1) / _ENOUGH_A_STEP) ** 0.5
    # Under DP-SGD, AdamW divides by the noise and not the signal, so that takes larger steps.
    larger = 8 if options.takes_conversations else 5
    return float(f"{min(3e-3, larger * rate) if options.protects_text else min(1e-3, rate):.1e}")


def _sensitivity(source: ModelSource, lora: Lora | None) -> float:
    """Adam moves each weight by about the rate, so this is the L1 norm of a gradient, on public text."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        model = start_policy(source, torch.float32, lora, packed=False).eval()
        pairs = public_pairs(load_tokenizer(source), 64)
        (model(pairs) / torch.tensor([pair.lengths for pair in pairs])).mean().backward()
    return max(1.0, sum(float(weight.grad.abs().sum()) for weight in model.parameters() if weight.grad is not None))
