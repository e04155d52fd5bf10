"""Load a model's weights, which may be sharded over devices, and freeze some of them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from zoo.errors import ZooError

_ROUTER = r".*blocks\.\d+\.router"


@dataclass
class Rows:
    """A stored tensor as each rank's rows. Joining one at a time bounds the memory."""

    parts: list[Tensor]


def whole(stored: Tensor | Rows) -> Tensor:
    return torch.cat(stored.parts) if isinstance(stored, Rows) else stored


@torch.no_grad()
def load_weights(
    module: torch.nn.Module, tensors: Iterable[tuple[str, Tensor]], new_routers: bool = False
) -> None:
    """Copy whole tensors into a module that may be sharded.

    With `new_routers`, a router of which nothing is stored keeps the weights that it has.
    """
    missing = module.state_dict()
    routers = _routers_with_weights(module)
    unsaved = set(routers)
    for name, stored in tensors:
        if _of_another_router(name, routers):
            continue
        if name not in missing or missing[name].shape != stored.shape:
            raise ZooError(
                f"The saved weight {name} does not fit this model. Has the plugin changed?"
            )
        unsaved.discard(_router_of(name))
        weight = missing.pop(name)
        weight.copy_(laid_out_as(weight, stored))
    for name in missing:
        if _router_of(name) not in unsaved:
            raise ZooError(f"No weight {name} was saved. Has the plugin changed?")
        if not new_routers:
            raise ZooError(
                "This router has weights, and none were saved. Train them first: zoo fit "
                "--model.init_from SOURCE, with the router and then --config indexer."
            )


def unused_routers(module: torch.nn.Module, names: Iterable[str]) -> list[str]:
    """The stored weights of routers that are off in this module, or have no weights in it."""
    routers = _routers_with_weights(module)
    return [name for name in names if _of_another_router(name, routers)]


def _routers_with_weights(module: torch.nn.Module) -> set[str]:
    """Their names in the module. A buffer that is saved counts as a weight."""
    parts = module.named_modules()
    return {name for name, part in parts if re.fullmatch(_ROUTER, name) and part.state_dict()}


def _router_of(weight_name: str) -> str | None:
    found = re.match(rf"({_ROUTER})\.", weight_name)
    return found[1] if found else None


def _of_another_router(weight_name: str, routers: set[str]) -> bool:
    router = _router_of(weight_name)
    return router is not None and router not in routers


def freeze_all_but(module: torch.nn.Module, patterns: Sequence[str]) -> None:
    for name, weight in module.named_parameters():
        if not any(fnmatchcase(name, pattern) for pattern in patterns):
            weight.requires_grad_(False)


def require_matches(module: torch.nn.Module, patterns: Sequence[str]) -> None:
    names = [name for name, _ in module.named_parameters()]
    if isinstance(patterns, str) or not patterns:
        raise ZooError("model.trainable takes a list of patterns, such as ['*.router.*'].")
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            example = next(name for name in names if ".attention." in name)
            raise ZooError(f"model.trainable: no weight matches '{pattern}'. One is {example}.")


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def laid_out_as(weight: Any, stored: Tensor | Rows) -> Tensor:
    """The stored tensor, with the weight's device, dtype and sharding."""
    if not is_sharded(weight) or is_sharded(stored):
        return whole(stored).to(weight.device, weight.dtype)
    from torch.distributed.tensor import distribute_tensor

    layout = weight.device_mesh, weight.placements
    return distribute_tensor(whole(stored).to(weight.dtype), *layout, src_data_rank=None)
