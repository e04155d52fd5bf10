"""A device's memory: how much there is, and the allocator's setting for work on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from zoo.kernels.checking import gpu_capacity

_CGROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self")


def retain_freed_memory() -> None:
    """Have glibc reuse the last step's memory. Mapping it afresh takes up to a third of a step.

    It affects the whole process, so `LanguageModel` never calls this.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # mallopt's names for them
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(most_mappings, 0)


def capacity(device: torch.device, processes: int = 1) -> int:
    """The bytes that this process can have, if that many share the machine."""
    if device.type == "cuda":
        return gpu_capacity(device)
    # Not what is free just now, or the same command would not round the same way twice.
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([min([installed, *_group_limits()]) // processes, *_address_limit()])


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _group_limits() -> Iterator[int]:
    """The memory limits of a container or a Slurm job, from cgroups v1 or v2."""
    with suppress(OSError):
        for line in (_OWN / "cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no limit reads as `max`
                    yield int((_CGROUPS / controllers / folder / file).read_text())


def _address_limit() -> Iterator[int]:
    """`ulimit -v`, less what is mapped and not resident, such as most of the libraries."""
    import resource

    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with suppress(OSError):
            mapped, resident, *_ = map(int, (_OWN / "statm").read_text().split())
            yield limit - (mapped - resident) * resource.getpagesize()
