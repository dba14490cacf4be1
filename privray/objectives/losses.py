"""The table of objectives. Each is a loss on "the recorded vote is true", and knows nothing of privacy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# SimPO's γ, at TRL's default.
TARGET_MARGIN = 0.5


class Outcomes(NamedTuple):
    """Each example's margin `h`, its loss if the recorded vote is true, and its loss if the opposite vote is.

    `log_odds` is the model's belief in the recorded vote. It is float64, and has no gradient.
    """

    h: Tensor
    if_true: Tensor
    if_flipped: Tensor
    log_odds: Tensor

    def weighted(self, weight: Tensor) -> Tensor:
        """With this weight on the recorded vote, and the rest on its opposite."""
        return weight.to(self.h) * self.if_true + (1 - weight).to(self.h) * self.if_flipped


@dataclass(frozen=True, kw_only=True)
class Objective:
    # (the margin h, β) → each example's loss.
    loss: Callable[[Tensor, float], Tensor]
    # (log π/π_ref, count of tokens) → each response's implicit reward, in units of β.
    reward: Callable[[Tensor, Tensor], Tensor] = lambda log_ratio, _: log_ratio
    # (h, β) → the log-odds of a win at which h is the best margin. Margins h and −h give opposite ones.
    log_odds: Callable[[Tensor, float], Tensor] = lambda h, _: h
    default_beta: float = 0.1
    # Without one, π_ref is 1.
    needs_reference: bool = True
    # Duchi and Piecewise perturb DPO's slope −σ(−h), and can train nothing else.
    has_dpo_slope: bool = False
    # The winner's loss a token is added to `loss`.
    imitates_winner: bool = False
    # An example is one response, which wins against a reward of zero if its thumb is up.
    takes_thumbs: bool = False
    # Without them, an example is a conversation, which is held as a thumb that is up.
    takes_votes: bool = True
    # Rewards are measured from an estimate of the policy's KL from the reference.
    has_reference_point: bool = False
    # The correction for flips that suits it better than the method's own default.
    correction: str | None = None

    def margins(self, policy: Tensor, reference: Tensor, lengths: Tensor, second_won: Tensor, beta: float) -> Tensor:
        """h = the chosen response's reward − the other's. The first three are [examples, responses], in text order."""
        rewards = self.reward(policy - reference, lengths)
        towards_first = beta * (rewards[:, 0] if self.takes_thumbs else rewards[:, 0] - rewards[:, 1])
        return (-towards_first).where(second_won, towards_first)

    def outcomes(
        self, policy: Tensor, reference: Tensor, lengths: Tensor, second_won: Tensor, beta: float, up_share: float = 0.5
    ) -> Outcomes:
        """Thumbs are weighted so that ups, at `up_share` of the data, count for as much as downs."""
        h = self.margins(policy, reference, lengths, second_won, beta)
        if_true, if_flipped, log_odds = (
            self.loss(h, beta),
            self.loss(-h, beta),
            self.log_odds(h.detach().double(), beta),
        )
        if self.imitates_winner:
            first, second = (-policy / lengths).unbind(dim=1)
            if_true, if_flipped = (
                if_true + second.where(second_won, first),
                if_flipped + first.where(second_won, second),
            )
        if self.takes_thumbs:
            share = log_odds.new_full(h.shape, 1 - up_share).where(second_won, up_share)
            if_true, if_flipped = if_true / (2 * share).to(h), if_flipped / (2 - 2 * share).to(h)
            # The weights take the base rate out of the margin, so a belief must put it back.
            log_odds = log_odds + share.logit()
        return Outcomes(h, if_true, if_flipped, log_odds)


def dpo_loss(h: Tensor, beta: float) -> Tensor:
    """Rafailov et al. 2023. It is ln 2 at h = 0."""
    from torch.nn.functional import logsigmoid

    return -logsigmoid(h)


def ipo_loss(h: Tensor, beta: float) -> Tensor:
    """Azar et al. 2023, equation 17, on a reward that is a mean over tokens, as in TRL. It is 25 at h = 0, β = 0.1."""
    return ((h - 0.5) / beta).square()


def simpo_loss(h: Tensor, beta: float) -> Tensor:
    """Meng, Xia and Chen 2024. It is ln 2 at h = γ."""
    return dpo_loss(h - TARGET_MARGIN, beta)


def orpo_loss(h: Tensor, beta: float) -> Tensor:
    """The odds-ratio term of Hong, Lee and Thorne 2024. β is their λ: its weight beside the SFT term."""
    return beta * dpo_loss(h / beta, beta)


def kto_loss(h: Tensor, beta: float) -> Tensor:
    """Ethayarajh et al. 2024. It is ½ at h = 0, and stays between 0 and 1."""
    return (-h).sigmoid()


def _per_token(log_ratio: Tensor, tokens: Tensor) -> Tensor:
    return log_ratio / tokens


def _log_odds_per_token(log_probs: Tensor, tokens: Tensor) -> Tensor:
    # A response that is certain, to float32, would have infinite odds.
    mean = (log_probs / tokens).clamp(max=math.log1p(-1e-6))
    return mean - (-mean.expm1()).log()


OBJECTIVES = {
    "dpo": Objective(loss=dpo_loss, has_dpo_slope=True),
    "ipo": Objective(loss=ipo_loss, reward=_per_token, log_odds=lambda h, _: (0.5 + h).clamp(0, 1).logit()),
    "simpo": Objective(
        loss=simpo_loss,
        reward=_per_token,
        log_odds=lambda h, beta: dpo_loss(TARGET_MARGIN - h, beta) - dpo_loss(TARGET_MARGIN + h, beta),
        default_beta=2.0,
        needs_reference=False,
    ),
    "orpo": Objective(
        loss=orpo_loss,
        reward=_log_odds_per_token,
        log_odds=lambda h, beta: h / beta,
        # At TRL's 0.1, imitating the few losers that flips let through can outweigh the preference.
        default_beta=1.0,
        needs_reference=False,
        imitates_winner=True,
        # Under the likelihood loss it would imitate whichever response it found likelier already.
        correction="unbiased",
    ),
    # Its loss is bounded, so the unbiased one is too. And no finite margin is best, so h overstates the model's belief.
    "kto": Objective(loss=kto_loss, takes_thumbs=True, has_reference_point=True, correction="unbiased"),
}


# Supervised fine-tuning is no preference loss, so no correction for flips applies to it.
SFT = "sft"
FINE_TUNING = Objective(
    loss=lambda h, beta: -h / beta,
    reward=_per_token,
    default_beta=1.0,
    needs_reference=False,
    takes_thumbs=True,
    takes_votes=False,
)


def sft_loss(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Loss a token, with each of a pair's responses weighing the same. Inputs are [pairs, responses]."""
    return -(log_probs / lengths).mean(dim=1)
