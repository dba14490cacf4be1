"""The pretend device. Its tensors have shapes and no values, so `is_cuda` branches run and a mix of devices fails.

A small tensor that follows from the host's data keeps its values too, as `known`, since indexes and counts steer the
code. Any other reads as ones.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.rehearsal import costs
from benchmarks.rehearsal.costs import TIMELINE, Stream

CUDA, BYTES = torch.device("cuda:0"), int(79.2 * 2**30)
_MOST_KNOWN, _MOST_READ = 1 << 15, 1 << 24
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_BOOKKEEPING = _ALLOCATIONS | {"_unsafe_view", "lift_fresh", "wait_tensor", "_wrap_tensor_autograd", "record_stream"}
_NEED_VALUES = {"_local_scalar_dense", "nonzero", "_unique2", "equal"}


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _values(tensor: Tensor) -> Tensor:
    with _disable_current_modes():
        return tensor.known if hasattr(tensor, "known") else torch.ones(tensor.shape, dtype=tensor.dtype)


class Device(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.shapes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._held: dict[int, int] = {}
        self.in_use = self.peak = 0

    @contextmanager
    def measuring(self) -> Iterator[dict[str, Any]]:
        """Yield the figures of the block, which are filled in as it ends."""
        TIMELINE.counts.clear()
        TIMELINE.busy.clear()
        self.peak, began = self.in_use, TIMELINE.settled()
        yield (figures := {})
        counts = {
            name: TIMELINE.counts[name] for name in ("kernels", "syncs", "collectives", "network_bytes", "host_bytes")
        }
        figures |= counts | {
            "seconds": TIMELINE.settled() - began,
            "peak_bytes": self.peak,
            "busy": dict(TIMELINE.busy),
        }

    def note(self, storage: torch.UntypedStorage, *, is_new: bool = True) -> None:
        if (key := storage._cdata) not in self._held:
            if not is_new:
                return
            weakref.finalize(storage, self._free, key)
        self.in_use += storage.nbytes() - self._held.get(key, 0)
        self._held[key], self.peak = storage.nbytes(), max(self.peak, self.in_use)

    def _free(self, key: int) -> None:
        self.in_use -= self._held.pop(key)

    def like(self, tensor: Tensor, device: torch.device | str) -> Tensor:
        with self.shapes:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    def _holding(self, values: Tensor) -> Tensor:
        (tensor := self.like(values, CUDA)).known = values
        return tensor

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.prim.device.default:
            return args[0].fake_device
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            TIMELINE.host += costs.COLLECTIVE if DTensor in types else 0
            return NotImplemented
        name, inputs, target = operation._opname, _tensors(args, kwargs), getattr(kwargs.get("device"), "type", None)
        # DTensor works out shapes under a fake mode of its own, which costs a device nothing.
        if active_fake_mode() or not (target == "cuda" or any(isinstance(own, FakeTensor) for own in inputs)):
            return operation(*args, **kwargs)
        if name == "is_set_to":
            one, other = ((own.untyped_storage()._cdata, own.storage_offset(), own.shape, own.stride()) for own in args)
            return one == other
        is_download = name == "_to_copy" and target == "cpu" and args[0].is_cuda
        if is_download:
            TIMELINE.copy(costs.touched(args[0]))
        if name in _NEED_VALUES or (is_download and args[0].numel() <= _MOST_READ):
            TIMELINE.sync()
            found = operation(*tree_map_only(FakeTensor, _values, args), **kwargs)
            return found if is_download else tree_map_only(Tensor, self._holding, found)
        if name == "index" and [own.dtype for own in args[1] if own is not None] == [torch.bool]:
            TIMELINE.sync()
            args = (args[0], [self._holding(places) for places in _values(args[1][-1]).nonzero().unbind(1)])
        # The fake mode would carry out a real tensor's copy.
        given = (self.like(args[0], "cpu"),) if name == "_to_copy" and not isinstance(args[0], FakeTensor) else args
        with self.shapes:
            result = args[0] if name == "addmm" and kwargs.get("out") is args[0] else operation(*given, **kwargs)
        outputs = [own for own in _tensors(result) if own.is_cuda]
        for own in outputs:
            self.note(own.untyped_storage())
        if "c10d" not in operation.namespace:
            self._follow(operation, args, kwargs, inputs, outputs)
        if outputs or any(own.is_cuda for own in inputs):
            _charge(operation, args, kwargs, inputs, outputs)
        return result

    def _follow(self, operation: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Work out the outputs' values too, if the inputs' are known and all are small."""
        is_known = all(hasattr(own, "known") for own in inputs if isinstance(own, FakeTensor))
        is_small = outputs and all(own.numel() <= _MOST_KNOWN for own in outputs)
        if is_known and is_small and operation._opname not in _ALLOCATIONS:
            args, kwargs = tree_map_only(FakeTensor, _values, (args, kwargs))
            found = operation(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
            for own, values in zip(outputs, _tensors(found), strict=True):
                own.known = values
        else:
            for own in outputs:
                vars(own).pop("known", None)


def _charge(operation: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    name = operation._opname
    if operation.is_view or name in _BOOKKEEPING:
        TIMELINE.host += costs.VIEW
    elif "c10d" in operation.namespace:
        TIMELINE.collective(name, max(map(costs.touched, inputs + outputs)))
    else:
        if sent := [own for own in inputs if own.is_cpu and (own.ndim or "copy" in name)]:
            # A copy from ordinary memory waits for the stream, unless it is told not to.
            if not kwargs.get("non_blocking"):
                TIMELINE.sync()
            TIMELINE.copy(sum(map(costs.touched, sent)))
        TIMELINE.kernel(*costs.cost(operation, args, inputs, outputs))


DEVICE = Device()
# torch drops an operator's kernel when the object that registered it goes.
_KERNELS = torch.library.Library("aten", "IMPL")


def pretend() -> None:
    """Have `torch.cuda` answer as it would with one H100, for the rest of this process."""
    answers = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "manual_seed_all", "set_rng_state", "synchronize"]),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "get_device_capability": (9, 0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_device_properties": SimpleNamespace(total_memory=BYTES, major=9, minor=0, multi_processor_count=132),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.Event = Stream
    torch.cuda.stream = lambda stream: stream or nullcontext()
    torch.cuda.current_stream = torch.accelerator.current_stream = lambda *_: TIMELINE.current
    torch.cuda.max_memory_allocated = lambda *_: DEVICE.peak
    # `torch.tensor(…, device=…)` then builds on the host and copies, as it really does.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    # With no kernel on record for CUDA, torch would split this one into six.
    _KERNELS.impl("_fused_rms_norm", lambda *_: None, "CUDA")
    _let_fake_tensors_move()


def _let_fake_tensors_move() -> None:
    def replace_data(tensor: FakeTensor, data: Tensor) -> None:
        Tensor.data.__set__(tensor, data)
        tensor.fake_device = data.device

    def move(module: torch.nn.Module, *given: Any, **options: Any) -> torch.nn.Module:
        if not any(isinstance(weight, FakeTensor) for weight in module.parameters()):
            return real_move(module, *given, **options)
        for tensor in [*module.parameters(), *module.buffers()]:
            tensor.data = tensor.data.to(*given, **options)
        return module

    def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        # FSDP frees gathered weights by shrinking their storage to nothing.
        real_resize(storage, size)
        DEVICE.note(storage, is_new=False)
        return storage

    real_resize, real_move = torch.UntypedStorage.resize_, torch.nn.Module.to
    torch.UntypedStorage.resize_, torch.nn.Module.to = resize, move
    FakeTensor.data = property(Tensor.data.__get__, replace_data)
    FakeTensor.tolist = lambda tensor: (tensor.detach().cpu() if tensor.is_cuda else _values(tensor)).tolist()
