"""The allocator's setting for work on a CPU. It is the process's, so the module leaves it alone."""

import ctypes
import platform


def retain_freed_memory() -> None:
    """Have glibc reuse the last step's memory. Mapping it afresh takes up to a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # mallopt's names for them
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(most_mappings, 0)
