"""Settings that a process reads only as it starts: those of glibc's allocator, and of OpenMP's threads."""

import gc
import os
import sys

# By default glibc gives each large tensor back to the kernel, and faults it in again at the next layer.
# Keeping the memory, in huge pages, avoids that; with the small-block caches off, it does not fragment.
_MALLOC = {
    "hugetlb": 1,
    "mmap_max": 0,
    "trim_threshold": 1 << 46,
    "arena_max": 1,
    "tcache_count": 0,
    "mxfast": 0,
}


CPU_ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


def restart_with_cpu_allocator() -> None:
    """Start this command again, with the settings. The processes that it goes on to start do not inherit them."""
    [(name, value)] = CPU_ALLOCATOR.items()
    if os.environ.get(name) == value:
        del os.environ[name]
    elif name not in os.environ and sys.platform == "linux":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | CPU_ALLOCATOR)


def release_gpu_memory() -> None:
    """Give back what dropped models hold. Hooks tie a model into cycles, and torch keeps what is freed for itself."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


# By default a thread spins for milliseconds. If another program has a core, it then holds up the very thread that
# it waits for, and a step takes up to twenty times as long. A short spin is as quick on an idle machine.
_SPIN, _SHORT = "GOMP_SPINCOUNT", "1000"


def spin_briefly() -> None:
    os.environ.setdefault(_SPIN, _SHORT)


def thread_variables(count: float) -> dict[str, str]:
    """Give the variables for a worker that has this many cores. Ray would give it one thread."""
    return {"OMP_NUM_THREADS": str(max(1, int(count))), _SPIN: os.environ.get(_SPIN, _SHORT)}
