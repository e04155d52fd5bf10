"""Defaults that suit the machine, and what a run records about it."""

import atexit
import gc
import os
import platform
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from zoo.errors import ZooError, first_line
from zoo.kernels import aten

_DEVICE_FILES = Path("/dev")
_LIBRARIES = (
    "attention-zoo",
    "torch",
    "lightning",
    "torchmetrics",
    "tokenizers",
    "triton",
    "xformers",
)


def device_type(accelerator: str) -> str:
    """Never a Mac's GPU, which has neither float64 nor our kernels."""
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator not in ("cpu", "cuda", "gpu"):
        raise ZooError(f"trainer.accelerator must be cpu or cuda, not {accelerator}.")
    return "cpu" if accelerator == "cpu" else "cuda"


def unusable_gpu() -> str | None:
    """Why PyTorch cannot use a GPU that is here and that nobody has hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or hidden:
        return None
    # The count asks the driver's management library, which answers even if the driver is too old.
    if not (torch.cuda.device_count() or any(_DEVICE_FILES.glob("nvidia[0-9]*"))):
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
        return first_line(error).rstrip(".")
    return None


def default_precision(device: str) -> str:
    if device == "cuda" and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    return "bf16-mixed" if aten.FAST_BF16 else "32-true"


def versions(*packages: str) -> dict[str, str]:
    found = (d for name in (*_LIBRARIES, *packages) for d in metadata.distributions(name=name))
    return {"python": platform.python_version()} | {d.name: d.version for d in found}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"


def peak_memory(device: torch.device) -> int:
    """Bytes: the most allocated on a GPU, or the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@cache
def leave_group_at_exit() -> None:
    """Lightning does this only for NCCL. Gloo's threads can abort a process that just exits."""

    def leave() -> None:
        gc.collect()  # a discarded DDP wrapper would keep the threads alive
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()

    atexit.register(leave)
