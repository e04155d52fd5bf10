"""Decide `kernel: auto` and `compile: auto` for a device."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_only

from zoo import kernels
from zoo.errors import ZooError
from zoo.kernels import Call, Choice, Kernel, build_tools
from zoo.kernels.delta import selection as delta
from zoo.model import Architecture
from zoo.model.measuring.cost import Cost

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
        chosen = kernels.choose(allowed, alike, batch=batch, length=length)  # checks a kept one too
        choices[kind] = kept.get(kind, chosen)
    where = {key: conditions[key] for key in ("device", "dtype", "documents")}
    for index, delta_calls in enumerate(cost.delta_calls):
        kind = architecture.kind(index, routed=True)
        allowed = choices[kind].name if kind in choices else kernel  # as the layer's context has it
        name = f"the delta rule in {kind}" if architecture.layers else "the delta rule"
        for delta_call in delta_calls:
            choices[name] = delta.choose(allowed, delta_call._replace(**where))
    return choices


def compiles(wanted: bool | Literal["auto"], device: torch.device, flops: float) -> bool:
    if not wanted or (wanted == "auto" and flops < WORTH_COMPILING[device.type]):
        return False
    if (missing := compiler_missing(device)) is None:
        return True
    if wanted != "auto":
        raise ZooError(f"model.compile needs {missing}, which is not installed.")
    warn = rank_zero_only(logging.getLogger("zoo").warning)
    warn(f"Compiling would speed this run up, but it needs {missing}, which is not installed.")
    return False


def compiler_missing(device: torch.device) -> str | None:
    """What torch.compile lacks here."""
    if device.type == "cuda":
        return build_tools.missing_for_triton()
    return build_tools.missing_for_cpu_compile()
