"""Each objective once: log-probabilities in, one loss for each pair out. No model, trainer or Ray."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def margins(policy: Tensor, reference: Tensor, second_won: Tensor, beta: float) -> Tensor:
    """h = β·(log π/π_ref of the chosen response − that of the other). Inputs are [pairs, 2], in text order."""
    ratios = policy - reference
    towards_first = beta * (ratios[:, 0] - ratios[:, 1])
    return torch.where(second_won, -towards_first, towards_first)


def dpo_loss(h: Tensor) -> Tensor:
    return -logsigmoid(h)


def unbiased_loss(h: Tensor, flip_probability: float | Tensor) -> Tensor:
    """PrivDPO (Jiang et al. 2026): over the flip, its expected gradient is DPO's on the true vote.

    This is cross-entropy against the target (1 − p)/(1 − 2p), which is 1.582 at ε = 1. It has no
    lower bound, so many epochs overfit the flips.
    """
    target = (1 - flip_probability) / (1 - 2 * flip_probability)
    return dpo_loss(h) - (target - 1) * h


def likelihood_loss(h: Tensor, flip_probability: float | Tensor) -> Tensor:
    """−log P(released vote), when the true vote follows Bradley–Terry. Bounded by −log p."""
    flips = torch.as_tensor(flip_probability, dtype=torch.float64)
    return -torch.logaddexp((-flips).log1p().to(h) + logsigmoid(h), flips.log().to(h) + logsigmoid(-h))


def sft_loss(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Loss a token, with each of a pair's responses weighing the same. Inputs are [pairs, responses]."""
    return -(log_probs / lengths).mean(dim=1)
