"""Run the real training loop on pretend CUDA devices, with no GPU, as the first of any number of workers.

Memory, kernels, host syncs and collectives are counted. Seconds are modelled, from the rates in `costs`. Values, real
kernels, NCCL and fragmentation are not tested at all. Import this before torch, in a process of its own.
"""

import ctypes
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

from platformdirs import user_cache_path

# torch's CPU build has no notion of a current CUDA device, which indexing and autograd both ask for.
_ONE_DEVICE = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>)
namespace at {
class OneDevice final : public CUDAHooksInterface {
 public:
  explicit OneDevice(CUDAHooksArgs) {}
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex deviceCount() const override { return 1; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isAvailable() const override { return true; }
  bool isBuilt() const override { return true; }
  void init() const override {}
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, OneDevice)
}
"""


def _claim_a_device() -> None:
    if "torch" in sys.modules:
        raise RuntimeError("import benchmarks.rehearsal before torch, which looks for an accelerator only once")
    torch = Path(find_spec("torch").origin).parent
    key = crc32(repr((torch, version("torch"), _ONE_DEVICE)).encode())
    library = user_cache_path("privray", ensure_exists=True) / f"one-device-{key:x}.so"
    if not library.exists():
        building = library.with_suffix(".partial")
        words = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", building, f"-I{torch}/include"]
        subprocess.run(
            [*words, f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"],
            input=_ONE_DEVICE,
            text=True,
            check=True,
        )
        building.rename(library)
    ctypes.CDLL(str(library))


_claim_a_device()
