"""A stand-in for the CUDA driver, under which Triton's real JIT and launcher run with no GPU.

Every driver call succeeds and does nothing, so no kernel writes its results. It stays loaded:
give it a process of its own.
"""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227}  # the most that one program may have

_CALLS_WITH_RESULTS = """
int launches;
int cuLaunchKernelEx() { launches++; return 0; }
int cuFuncGetAttribute(int *threads) { *threads = 1024; return 0; }
int cuDeviceGetAttribute(int *any) { *any = 0; return 0; }
"""


@contextmanager
def on_card(card: int) -> Iterator[None]:
    """Triton compiles for this generation, and refuses what would not fit it."""
    _library()
    driver, limits = nvidia.CudaDriver(), {"max_shared_mem": SHARED_KIB[card] * 1024}
    driver.get_current_device = lambda: card  # Triton keeps one cache for each device
    driver.get_current_stream = lambda _: 0
    driver.get_device_capability = lambda _: divmod(card, 10)
    driver.utils.get_device_properties = lambda _: limits
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield


def launches_so_far() -> int:
    """That have reached the driver."""
    return ctypes.c_int.in_dll(_library(), "launches").value


@cache
def _library() -> ctypes.CDLL:
    callers = "".join(Path(nvidia.__file__).with_suffix(s).read_text() for s in (".c", ".py"))
    idle = set(re.findall(r"\bcu[A-Z]\w+", callers)) - set(re.findall(r"\w+", _CALLS_WITH_RESULTS))
    source = _CALLS_WITH_RESULTS + "".join(f"int {name}() {{ return 0; }}\n" for name in idle)
    # Always the same folder, because Triton builds its launcher anew for another.
    library = Path(triton.knobs.cache.dir, "driver-stand-in", "libcuda.so.1")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as drafts:
        draft = Path(drafts, library.name)
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(draft)]
        subprocess.run([*build, "-xc", "-"], input=source, text=True, check=True)
        draft.replace(library)
    triton.knobs.nvidia.libcuda_path = str(library.parent)
    loaded = ctypes.CDLL(str(library))
    if not hasattr(ctypes.CDLL(library.name), "launches"):
        raise RuntimeError("The real CUDA driver is loaded already, and would run the kernels.")
    return loaded
