"""What `kernel: auto` and `compile: auto` come to on a device."""

import os
import shutil
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any, Literal

import torch

from zoo import kernels
from zoo.errors import ZooError
from zoo.kernels import Choice, Kernel
from zoo.model import Architecture
from zoo.model.cost import Cost

# Training FLOPs per device from which compiling a block saves more time than it takes.
WORTH_COMPILING = {"cpu": 1e14, "cuda": 3e16}


def choose_kernels(
    kernel: Kernel,
    shape: Architecture,
    cost: Cost,
    kept: Mapping[str, Choice],
    *,
    batch: int,
    length: int,
    **conditions: Any,
) -> dict[str, Choice]:
    """The back ends of `full` and `routed` layers. `conditions` are fields of their calls."""
    calls = {call._replace(**conditions) for call in cost.calls}
    if shape.routing and shape.routing.full_after is not None:
        calls |= {call._replace(routing=None) for call in calls}
    choices = {}
    for kind, routed in (("full", False), ("routed", True)):
        if alike := [call for call in calls if (call.routing is not None) == routed]:
            allowed = kept[kind].name if kind in kept else kernel
            choices[kind] = kept.get(
                kind, kernels.choose(allowed, alike, batch=batch, length=length)
            )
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
