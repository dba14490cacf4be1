"""DP-SGD on the DPO loss with Opake, put together from its parts as its own DPO example does.

It has every advantage that we could find: pairs of like length share a pass, AdamW is torch's fused one, and on a GPU
the weights and the optimizer's state are in bf16, where ours are in fp32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from opake.alignment.dpo.loss import fused_sequence_logp, sequence_logp, sigmoid_loss
from opake.dpsgd.clipping import clipped_grad
from opake.dpsgd.noise import gaussian_noise
from opake.functional import make_functional
from opake.patches import apply_model_patches, apply_runtime_patches
from opake.random import key
from opake.types import ClippedPytree
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from privray.models.packing import TokenPair


class OpakeTrainer:
    """A pass has `at_once` pairs. With `trimmed` it saves on logits, which Opake's own trainer does not.

    On a CPU, the prompts then get none. On a GPU, its fused kernel makes them.
    """

    def __init__(
        self, model: Any, clip_norm: float, noise_multiplier: float, batch_size: int, trimmed: bool, at_once: int = 1
    ) -> None:
        head = model.get_output_embeddings().weight
        self._head = next(name for name, weight in model.named_parameters() if weight is head)
        self._device, self._at_once = head.device, at_once
        apply_runtime_patches()
        apply_model_patches(model)
        self._model, self._weights, self._frozen = make_functional(
            model, disable_autograd_tracking=True, partition_trainable=True
        )
        self._trimmed, self._skipped = trimmed, 0
        self._clip, self._clipping = clipped_grad(
            self._loss, batch_argnums=(1, 2, 3, 4), clipping_norm=clip_norm, normalize_by=batch_size
        )
        self._noise, self._noising = gaussian_noise(noise_multiplier=noise_multiplier, key=key(0))
        self._optimizer = torch.optim.AdamW(self._weights.values(), lr=0.0, fused=True)

    def _log_prob(self, weights: dict[str, Tensor], ids: Tensor, is_response: Tensor) -> Tensor:
        run = partial(self._model, weights, input_ids=ids, use_cache=False)
        if self._trimmed and ids.is_cuda:
            hidden = run(logits_to_keep=1, output_hidden_states=True).hidden_states[-1]
            return fused_sequence_logp(hidden.reshape(len(ids), -1), weights[self._head], ids, is_response)
        start = self._skipped
        return sequence_logp(run(logits_to_keep=len(ids) - start).logits, ids[start:], is_response[start:])

    def _loss(self, weights: dict[str, Tensor], *sides: Tensor) -> Tensor:
        """As at the first step, where the policy is its own reference."""
        log_probs = (self._log_prob(self._frozen | weights, *side) for side in (sides[:2], sides[2:]))
        return sigmoid_loss(*(own - own.detach() for own in log_probs), beta=0.1)

    def _padded(self, pairs: Sequence[TokenPair], side: int) -> list[Tensor]:
        """Tokens, and which are the response's. Padding on the right needs no attention mask."""
        ids = [torch.tensor([*pair.prompt, *pair.responses[side]], dtype=torch.long) for pair in pairs]
        masks = [torch.arange(len(own)) >= len(pair.prompt) for own, pair in zip(ids, pairs, strict=True)]
        return [pad_sequence(rows, batch_first=True).to(self._device) for rows in (ids, masks)]

    def clipped_mean(self, pairs: Sequence[TokenPair]) -> ClippedPytree:
        total, pairs = None, sorted(pairs, key=lambda pair: pair.size)
        for start in range(0, len(pairs), self._at_once):
            some = pairs[start : start + self._at_once]
            self._skipped = min(len(pair.prompt) for pair in some) - 1 if self._trimmed else 0
            sides = (*self._padded(some, 0), *self._padded(some, 1))
            own, self._clipping = self._clip(self._weights, *sides, state=self._clipping)
            if total is None:
                total = own
            else:
                torch._foreach_add_(list(total.pytree.values()), list(own.pytree.values()))
            del own
        return total

    def noised(self, clipped: ClippedPytree) -> dict[str, Tensor]:
        noisy, self._noising = self._noise(clipped, self._noising)
        return noisy.pytree

    def update(self, gradients: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.grad = gradients[name].to(weight.dtype)
        self._optimizer.step()
        self._optimizer.zero_grad()
