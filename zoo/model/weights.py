"""Copy stored tensors into a model whose own may be sharded over devices."""

from collections.abc import Iterable
from dataclasses import dataclass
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
def load_weights(module: torch.nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copy whole tensors into a module that may be sharded."""
    missing = module.state_dict()
    routers = {name.partition(".router.")[0] for name in missing if ".router." in name}
    for name, stored in tensors:
        block, in_router, _ = name.partition(".router.")
        if in_router and block.rpartition(".")[2].isdigit() and block not in routers:
            continue  # its routing is off, or has no weights now
        if name not in missing or missing[name].shape != stored.shape:
            raise ZooError(
                f"The saved weight {name} does not fit this model. Has the plugin changed?"
            )
        weight = missing.pop(name)
        weight.copy_(laid_out_as(weight, stored))
    if missing:
        raise ZooError(f"No weight {next(iter(missing))} was saved. Has the plugin changed?")


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def laid_out_as(weight: Any, stored: Tensor | Rows) -> Tensor:
    if not is_sharded(weight) or is_sharded(stored):
        return whole(stored).to(weight.device, weight.dtype)
    from torch.distributed.tensor import distribute_tensor

    layout = weight.device_mesh, weight.placements
    return distribute_tensor(whole(stored).to(weight.dtype), *layout, src_data_rank=None)
