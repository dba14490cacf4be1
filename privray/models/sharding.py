"""Spread a model over the workers with FSDP2, and run pairs through it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from privray.models.lora import fused_experts
from privray.models.packing import FILLER, TokenPair, share_singly
from privray.models.policy import Policy

_HEARTBEAT_SECONDS = 1


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor that may be sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This worker's shard of a tensor, sharing its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShardedModel:
    """Every method is collective: all workers call it together, with the same arguments."""

    def __init__(
        self,
        policy: Policy,
        device: torch.device,
        dtype: torch.dtype,
        row_tokens: int,
        recompute: bool,
        quantize: str | None = None,
    ) -> None:
        self.policy, self.device, self.dtype, self.row_tokens = policy, device, dtype, row_tokens
        self.quantize = quantize
        self.rank, self.workers = dist.get_rank(), dist.get_world_size()
        # DP-SGD turns this on. It holds for scoring as for training.
        self.one_pair_a_pass = False
        mesh = init_device_mesh(device.type, (self.workers,))
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        # A layer at a time: it is copied out of the mapped checkpoint, cut down to this worker's
        # shard and freed, so no worker ever holds the whole model.
        for module in [*policy.blocks(), policy]:
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor) and parameter.is_floating_point():
                    parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
            # Packed experts are unpacked to run, and the backward pass must not keep those copies.
            is_recomputed = recompute or (quantize and any(map(fused_experts, module.modules())))
            if quantize and module is not policy:
                from privray.models import nf4

                nf4.quantize(module.to(device))
            if is_recomputed and module is not policy:
                module.forward = partial(checkpoint, module.forward, use_reentrant=False)
            # Alone and in float32, FSDP has nothing to shard or cast, and its copies cost a tenth of a step.
            if self.workers > 1 or dtype != torch.float32:
                fully_shard(module, mesh=mesh, mp_policy=precision)
        if not isinstance(policy, FSDPModule):
            policy.to(device)
        self.trainable = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}

    def keep_gathered(self, room: int) -> int:
        """From now on, hold the layers that fit in `room` bytes from one pass to the next. Gives the room that is left.

        They are let go by `release`, which must come before the weights change.
        """
        inner = {weight for block in self.policy.blocks() for weight in block.parameters()}
        for unit in [self.policy, *self.policy.blocks()]:
            own = [weight for weight in unit.parameters() if unit is not self.policy or weight not in inner]
            size = sum(w.numel() * (self.dtype.itemsize if w.is_floating_point() else w.element_size()) for w in own)
            if isinstance(unit, FSDPModule) and size <= room:
                unit.set_reshard_after_forward(False, recurse=False)
                unit.set_reshard_after_backward(False, recurse=False)
                room -= size
        return room

    def shares(self, pairs: Sequence[TokenPair]) -> list[list[int]]:
        """This worker's passes for a batch, as indexes into `pairs`. It must run every one, even an empty one."""
        if self.one_pair_a_pass:
            return share_singly(pairs, self.workers)[self.rank]
        return self.policy.share(pairs, self.workers, self.row_tokens)[self.rank]

    def run(self, pairs: Sequence[TokenPair], indexes: list[int]) -> Tensor:
        return self.policy([pairs[index] for index in indexes] or [FILLER])[: len(indexes)]

    def passes(self, pairs: Sequence[TokenPair]) -> Iterator[tuple[list[int], Tensor]]:
        """This worker's share of a batch, a pass at a time: indexes into `pairs`, and their log-probabilities."""
        return ((indexes, self.run(pairs, indexes)) for indexes in self.shares(pairs))

    @torch.no_grad()
    def score(self, pairs: Sequence[TokenPair]) -> Tensor:
        """Log-probabilities for the whole batch, on every worker."""
        scores = torch.zeros(len(pairs), len(pairs[0].responses), device=self.device)
        for indexes, log_probs in self.passes(pairs):
            if indexes:
                scores[indexes] = log_probs
        self.release()
        dist.all_reduce(scores)
        return scores

    def wait_for_first(self, work: Callable[[], object]) -> None:
        """The first worker does `work`, for as long as that takes. A barrier would time out after half an hour."""
        with ThreadPoolExecutor(1) as pool:
            job, is_done = pool.submit(work if self.rank == 0 else lambda: None), False
            while not is_done:
                if has_ended := bool(wait([job], _HEARTBEAT_SECONDS).done):
                    job.result()
                flag = torch.tensor(int(has_ended), device=self.device)
                dist.broadcast(flag, src=0)
                is_done = bool(flag)

    def release(self) -> None:
        """Let go of gathered weights, which would go stale. With no backward pass, FSDP keeps the root's."""
        for unit in [self.policy, *self.policy.blocks()]:
            if isinstance(unit, FSDPModule):
                unit.reshard()
