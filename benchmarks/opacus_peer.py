"""DP-SGD on the DPO loss with Opacus, laid out so that it is right: one row and one forward pass a pair."""

from collections.abc import Sequence
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from privray.models.packing import TokenPair


def _row(pair: TokenPair, share_prompt: bool) -> Tensor:
    """[tokens, 5]: id, position, segment (0 if both responses see it), and the response and target that it predicts."""
    tokens = []
    for side, response in enumerate(pair.responses, start=1):
        ids, start = [*pair.prompt.tolist(), *response.tolist()], len(pair.prompt) - 1
        for at in range(start if share_prompt and side == 2 else 0, len(ids) - 1):
            segment = 0 if share_prompt and at < start else side
            tokens.append((ids[at], at, segment, side * (at >= start), ids[at + 1]))
    return torch.tensor(tokens)


def log_probs(model: Any, pairs: Sequence[TokenPair], share_prompt: bool = False) -> Tensor:
    """[pairs, 2], with a pair's two sequences side by side in its row. Only predicting positions get logits."""
    rows = pad_sequence([_row(pair, share_prompt) for pair in pairs], batch_first=True)
    ids, positions, segments, sides, targets = rows.unbind(-1)
    mask = ((segments[:, :, None] == segments[:, None]) | (segments[:, None] == 0)).tril()
    read = sides.any(0).nonzero().flatten()
    logits = model(
        input_ids=ids, position_ids=positions, attention_mask=mask[:, None], logits_to_keep=read, use_cache=False
    ).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets[:, read].flatten(), reduction="none")
    return -torch.stack([(losses.view(len(pairs), -1) * (sides[:, read] == side)).sum(1) for side in (1, 2)], dim=1)


class OpacusTrainer:
    """`mode` is "hooks" (whole gradients for each pair), "fast" (two passes) or "ghost" (refuses tied weights)."""

    def __init__(self, model: Any, mode: str, clip_norm: float, noise_multiplier: float, batch_size: int) -> None:
        self.mode = mode
        adam = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=0.0, fused=True)
        clipping = {"max_grad_norm": clip_norm, "loss_reduction": "sum"}
        settings = clipping | {"noise_multiplier": noise_multiplier, "expected_batch_size": batch_size}
        if mode == "hooks":
            self.model = GradSampleModule(model.train(), loss_reduction="sum")
            self.optimizer = DPOptimizer(adam, **settings)
        else:
            ghost = mode == "ghost"
            self.model = GradSampleModuleFastGradientClipping(model.train(), use_ghost_clipping=ghost, **clipping)
            self.optimizer = DPOptimizerFastGradientClipping(adam, **settings)

    def add(self, losses: Tensor, is_last: bool) -> None:
        """One physical batch. The last one of a step adds the noise, updates, and leaves the result in `grad`."""
        if self.mode == "hooks":
            losses.sum().backward()
        else:
            DPTensorFastGradientClipping(self.model, self.optimizer, losses, "sum").backward()
        self.optimizer.signal_skip_step(not is_last)
        self.optimizer.step()
        if not is_last:
            self.optimizer.zero_grad(set_to_none=True)
