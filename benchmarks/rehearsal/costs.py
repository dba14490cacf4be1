"""What each operation would cost on an H100 with NVLink. The rates are assumed, except for the cipher's."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

# FLOPs a second.
BF16, FP32, ATTENTION = 650e12, 50e12, 300e12
# Bytes a second. The cipher's is one core's, as measured on the machine of the other benchmarks.
MEMORY, PCIE, NVLINK, BETWEEN_NODES, CIPHER = 2.6e12, 12e9, 350e9, 150e9, 1e9
# Seconds of the host's time for one call, and the least that a kernel takes.
LAUNCH, VIEW, COLLECTIVE, SHORTEST = 10e-6, 2e-6, 30e-6, 2e-6
GPUS_A_NODE = CORES_A_GPU = 8


class Stream:
    """A queue of work on the device. It stands in for an event too, since either is only a time."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.free_at = 0.0

    def wait_stream(self, other: "Stream") -> None:
        self.free_at = max(self.free_at, other.free_at)

    wait_event = wait_stream

    def record(self, stream: "Stream | None" = None) -> None:
        self.free_at = (stream or TIMELINE.current).free_at

    def record_event(self, event: "Stream | None" = None) -> "Stream":
        (event := event or Stream()).record(self)
        return event

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> None:
        TIMELINE.entered.append(self)

    def __exit__(self, *_: object) -> None:
        TIMELINE.entered.pop()


@dataclass
class Timeline:
    """The host runs ahead of the device, until it needs a result. `busy` has the device's seconds by kind of work."""

    host: float = 0.0
    device_done: float = 0.0
    entered: list[Stream] = field(default_factory=lambda: [Stream()])
    network: Stream = field(default_factory=Stream)
    counts: Counter[str] = field(default_factory=Counter)
    busy: Counter[str] = field(default_factory=Counter)

    @property
    def current(self) -> Stream:
        return self.entered[-1]

    def settled(self) -> float:
        self.host = max(self.host, self.device_done)
        return self.host

    def sync(self) -> None:
        self.counts["syncs"] += 1
        self.host = max(self.host, self.current.free_at) + LAUNCH

    def copy(self, size: int) -> None:
        self.counts["host_bytes"] += size
        self.host += size / PCIE

    def kernel(self, kind: str, seconds: float) -> None:
        self.counts["kernels"] += 1
        self.host += LAUNCH
        self._run(self.current, kind, max(seconds, SHORTEST))

    def collective(self, name: str, whole_bytes: int) -> None:
        workers = dist.get_world_size()
        sent = whole_bytes * (workers - 1) // workers * (2 if "allreduce" in name.replace("_", "") else 1)
        self.counts.update(collectives=1, network_bytes=sent)
        self.host += COLLECTIVE
        self.network.wait_stream(self.current)
        self._run(self.network, "network", COLLECTIVE + sent / (NVLINK if workers <= GPUS_A_NODE else BETWEEN_NODES))
        self.current.wait_stream(self.network)

    def _run(self, stream: Stream, kind: str, seconds: float) -> None:
        stream.free_at = max(stream.free_at, self.host) + seconds
        self.device_done = max(self.device_done, stream.free_at)
        self.busy[kind] += seconds


TIMELINE = Timeline()
# These read and write only as much as they give back.
_SPARSE = {"embedding", "index", "index_select", "take", "zeros_like", "new_zeros"}


def touched(tensor: torch.Tensor) -> int:
    """Count a tensor's bytes, without those that broadcasting repeats."""
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def cost(operation: Any, args: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> tuple[str, float]:
    """Give an operation's kind and its seconds, which are those of its arithmetic or its memory traffic."""
    name, traffic = operation._opname, sum(map(touched, {id(own): own for own in inputs + outputs}.values()))
    if name in _SPARSE:
        traffic = 2 * sum(map(touched, outputs))
    elif name == "index_add_":
        traffic = 3 * touched(args[3])
    elif name == "_fused_adamw_":
        # It writes back three of the four tensors that it reads.
        traffic *= 1.75
    elif (name.endswith("_") and name not in ("copy_", "zero_", "fill_")) or (
        name == "addmm" and args[0] is outputs[0]
    ):
        traffic += sum(map(touched, outputs))
    kind, seconds = _arithmetic(operation, args, outputs)
    return kind, max(seconds, traffic / MEMORY)


def _arithmetic(operation: Any, args: Any, outputs: list[torch.Tensor]) -> tuple[str, float]:
    name = operation._opname
    is_backward = name.endswith("backward")
    if "varlen_attn" in name:
        starts = args[6:8] if is_backward else args[3:5]
        queries, keys = (own.known.diff().long() for own in starts)
        scores = int((queries * (keys - queries) + queries * (queries + 1) // 2).sum()) * args[is_backward][0].numel()
        return "attention", scores * (10 if is_backward else 4) / ATTENTION
    if "scaled_dot_product" in name:
        # The masked half is not counted, which favours the padded step.
        scores = args[is_backward].numel() * args[is_backward].shape[-2] / 2
        return "attention", scores * (10 if is_backward else 4) / ATTENTION
    if name == "gemm_4bit":
        return "products", 2 * args[0].numel() * outputs[0].shape[-1] / BF16
    if name in ("mm", "addmm", "bmm"):
        left, right = args[1:3] if name == "addmm" else args[:2]
        return "products", 2 * left.numel() * right.shape[-1] / (FP32 if left.dtype == torch.float32 else BF16)
    return "element-wise", 0.0
