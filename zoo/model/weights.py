"""Copy stored tensors into a model whose own may be sharded over devices."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from zoo.errors import ZooError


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
    unsaved = _routed_blocks(missing)
    routers = set(unsaved)
    for name, stored in tensors:
        if _routed_blocks([name]) - routers:
            continue  # as `unused_routers`, but the tensors come one at a time
        if name not in missing or missing[name].shape != stored.shape:
            raise ZooError(
                f"The saved weight {name} does not fit this model. Has the plugin changed?"
            )
        unsaved -= _routed_blocks([name])
        weight = missing.pop(name)
        weight.copy_(laid_out_as(weight, stored))
    for name in missing:
        if name.partition(".router.")[0] not in unsaved:
            raise ZooError(f"No weight {name} was saved. Has the plugin changed?")
        if not new_routers:
            raise ZooError(
                "This router has weights, and none were saved. Train them first: zoo fit "
                "--model.init_from SOURCE, with the router and then --config indexer."
            )


def unused_routers(module: torch.nn.Module, names: Iterable[str]) -> list[str]:
    """The stored weights of routers that are off in this module, or have no weights in it."""
    routers = _routed_blocks(name for name, _ in module.named_parameters())
    return [name for name in names if _routed_blocks([name]) - routers]


def _routed_blocks(names: Iterable[str]) -> set[str]:
    return {found[1] for name in names if (found := re.match(r"(.*blocks\.\d+)\.router\.", name))}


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
    if not is_sharded(weight) or is_sharded(stored):
        return whole(stored).to(weight.device, weight.dtype)
    from torch.distributed.tensor import distribute_tensor

    layout = weight.device_mesh, weight.placements
    return distribute_tensor(whole(stored).to(weight.dtype), *layout, src_data_rank=None)
