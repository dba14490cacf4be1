"""Target tokens' log-probabilities, a slice of the vocabulary at a time, never tokens × vocabulary."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Logits held at once: few enough to stay in a CPU's cache, and enough to fill a GPU.
MOST_PACKED_LOGITS = 1 << 26
_BLOCK = {"cpu": 1 << 20, "cuda": MOST_PACKED_LOGITS}
# Up to this many are kept for the backward pass, which saves it one product in three. A GPU's memory is too dear.
_KEPT = {"cpu": 1 << 25}


class Squash(NamedTuple):
    """What a model does to its output layer's result `x`: `cap * tanh(scale * x / cap)`, or with no cap `scale * x`."""

    scale: float = 1.0
    cap: float | None = None


def run_up_to_head(lm: Any, **inputs: Any) -> tuple[Tensor, Squash]:
    """The output layer's input, by the model's own forward pass, which computes no logits.

    In their place it is handed a tiny number and a huge one. What it makes of them shows its scale and its cap.
    """
    head, seen, probe = lm.get_output_embeddings(), [], (2.0**-30, 2.0**40)

    def take_input(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][:, :0].detach()

    with (
        head.register_forward_pre_hook(take_input),
        head.register_forward_hook(lambda *_: torch.tensor([[probe]], dtype=torch.float64)),
    ):
        tiny, huge = lm(**inputs).logits.flatten().tolist()
    scale = tiny / probe[0]
    return seen[0], Squash(1.0 if abs(scale - 1) < 1e-9 else scale, huge if huge < scale * probe[1] / 2 else None)


def token_log_probs(hidden: Tensor, head: nn.Linear, squash: Squash, rows: Tensor, targets: Tensor) -> Tensor:
    """log softmax(squash(head(hidden)))[rows, targets], in float32. `hidden` is [tokens, width]."""
    most_kept = _KEPT.get(hidden.device.type, 0) if torch.is_grad_enabled() and not squash.cap else 0
    return _TokenLogProbs.apply(hidden, head.weight, head.bias, rows, targets, squash, most_kept)


def _slices(hidden: Tensor, vocabulary: int, rows: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A slice of the vocabulary, each target's place in its flattened logits, and which targets really are in it."""
    most = max(256, _BLOCK.get(hidden.device.type, _BLOCK["cuda"]) // len(hidden) // 64 * 64)
    for start in range(0, vocabulary, most):
        width, columns = min(most, vocabulary - start), targets - start
        clamped = columns.clamp(0, width - 1)
        yield slice(start, start + width), rows * width + clamped, columns == clamped


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, words: slice, squash: Squash) -> Tensor:
    logits = nn.functional.linear(hidden, weight[words], None if bias is None else bias[words]).float()
    if squash.cap:
        return logits.mul_(squash.scale / squash.cap).tanh_().mul_(squash.cap)
    return logits if squash.scale == 1 else logits.mul_(squash.scale)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        squash: Squash,
        most_kept: int,
    ) -> Tensor:
        ctx.squash = squash
        picked, peaks, sums, kept = torch.zeros(len(targets), device=hidden.device), [], [], []
        for words, places, inside in _slices(hidden, len(weight), rows, targets):
            logits = _logits(hidden, weight, bias, words, squash)
            picked += logits.take(places) * inside
            peaks.append(logits.amax(1, keepdim=True))
            sums.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            if len(hidden) * words.stop <= most_kept:
                kept.append(logits)
        peak = torch.cat(peaks, 1)
        normaliser = (torch.cat(sums, 1).log_() + peak).logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, rows, targets, normaliser, peak, *kept)
        return picked - normaliser.take(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, normaliser, peak, *kept = ctx.saved_tensors
        # d log p / d logits is one-hot − softmax, and a row's targets all share its softmax.
        squash, grad = ctx.squash, grad * ctx.squash.scale
        totals = -grad.new_zeros(len(hidden)).index_add_(0, rows, grad)[:, None]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for number, (words, places, inside) in enumerate(_slices(hidden, len(weight), rows, targets)):
            slope = None
            if number < len(kept):
                grads = kept[number] * (totals * (peak[:, number, None] - normaliser).exp())
            else:
                logits = _logits(hidden, weight, bias, words, squash)
                slope = (logits / squash.cap).square_().neg_().add_(1) if squash.cap else None
                grads = logits.sub_(normaliser).exp_().mul_(totals)
            grads.view(-1).index_add_(0, places, grad * inside)
            grads = (grads if slope is None else grads.mul_(slope)).to(hidden.dtype)
            grad_hidden += grads @ weight[words]
            if grad_weight is not None:
                torch.mm(grads.T, hidden, out=grad_weight[words])
            if grad_bias is not None:
                grad_bias[words] = grads.sum(0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, *[None] * 4
