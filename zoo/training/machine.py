"""Defaults that suit the machine, and what a run records about it."""

import atexit
import gc
import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from zoo.errors import ZooError

T = TypeVar("T")

_LIBRARIES = (
    "attention-zoo",
    "torch",
    "lightning",
    "torchmetrics",
    "tokenizers",
    "triton",
    "xformers",
)
# Training FLOPs per device from which compiling a block saves more time than it takes.
_WORTH_COMPILING = {"cpu": 1e14, "cuda": 3e16}


def default_accelerator() -> str:
    """Never a Mac's GPU, which has neither float64 nor our kernels."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def default_precision(device: str) -> str:
    if device == "cuda" and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    # Without these instructions bf16 is emulated, and far slower than float32.
    return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true"


def compiling_pays(device: torch.device, flops: float) -> bool:
    return flops >= _WORTH_COMPILING[device.type]


def compiler_missing(device: torch.device) -> str | None:
    """What torch.compile lacks here."""
    if device.type == "cuda":
        if not any(metadata.distributions(name="triton")):
            return "Triton"
        return None if any(map(shutil.which, (os.getenv("CC", "gcc"), "clang"))) else "a C compiler"
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return None if shutil.which(os.getenv("CXX", default)) else "a C++ compiler"


def versions(*packages: str) -> dict[str, str]:
    found = (d for name in (*_LIBRARIES, *packages) for d in metadata.distributions(name=name))
    return {"python": platform.python_version()} | {d.name: d.version for d in found}


@cache
def source_digest(variant: type) -> str:
    """Of the packages that define a variant and its bases, which change without a new version."""
    files: set[Path] = set()
    for module in {base.__module__ for base in variant.__mro__}:
        top = module.partition(".")[0]
        if top == "torch" or top in sys.stdlib_module_names:
            continue
        home = sys.modules["zoo.attention" if top == "zoo" else top]
        files.update(
            f for folder in getattr(home, "__path__", []) for f in Path(folder).rglob("*.py")
        )
        if file := getattr(home, "__file__", None):
            files.add(Path(file))
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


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


def on_first_rank(trainer: Trainer, decide: Callable[[], T]) -> T:
    """Run `decide` once, and give every rank its result or its error."""
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = decide()
        except ZooError as error:
            outcome = error
    outcome = trainer.strategy.broadcast(outcome)
    if isinstance(outcome, ZooError):
        raise outcome
    return outcome


def largest_over_ranks(trainer: Trainer, *values: int) -> list[int]:
    if trainer.world_size == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.long, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
    return shared.tolist()
