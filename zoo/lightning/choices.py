"""What `kernel: auto` and `compile: auto` come to on a device."""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping
from importlib import metadata
from typing import Any, Literal

import torch

from zoo import kernels
from zoo.errors import ZooError
from zoo.kernels import Call, Choice, Kernel
from zoo.model import Architecture
from zoo.model.cost import Cost

# Training FLOPs per device from which compiling a block saves more time than it takes.
WORTH_COMPILING = {"cpu": 1e14, "cuda": 3e16}


def choose_kernels(
    kernel: Kernel,
    architecture: Architecture,
    cost: Cost,
    kept: Mapping[str, Choice],
    *,
    batch: int,
    length: int,
    **conditions: Any,
) -> dict[str, Choice]:
    """The back end of each kind of layer. `conditions` are fields of their calls."""
    turns_full = architecture.routing is not None and architecture.routing.full_after is not None
    kinds: dict[str, set[Call]] = defaultdict(set)
    for index, calls in enumerate(cost.calls):
        for call in (call._replace(**conditions) for call in calls):
            kinds[architecture.kind(index, routed=True)].add(call)
            if turns_full:
                kinds[architecture.kind(index, routed=False)].add(call._replace(routing=None))
    choices = {}
    for kind, alike in sorted(kinds.items()):
        allowed = kept[kind].name if kind in kept else kernel
        choices[kind] = kept.get(kind, kernels.choose(allowed, alike, batch=batch, length=length))
    return choices


def compiles(wanted: bool | Literal["auto"], device: torch.device, flops: float) -> bool:
    missing = compiler_missing(device)
    if wanted == "auto":
        return not missing and flops >= WORTH_COMPILING[device.type]
    if wanted and missing:
        raise ZooError(f"model.compile needs {missing}, which is not installed.")
    return wanted


def compiler_missing(device: torch.device) -> str | None:
    """What torch.compile lacks here."""
    if device.type == "cuda":
        if not any(metadata.distributions(name="triton")):
            return "Triton"
        return None if any(map(shutil.which, (os.getenv("CC", "gcc"), "clang"))) else "a C compiler"
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return None if shutil.which(os.getenv("CXX", default)) else "a C++ compiler"
