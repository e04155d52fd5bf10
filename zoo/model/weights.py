"""Copy whole tensors into a model whose own may be sharded over devices."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from zoo.errors import ZooError


@torch.no_grad()
def load_weights(module: torch.nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copy whole tensors into a module that may be sharded."""
    missing = module.state_dict()
    for name, whole in tensors:
        if name not in missing or missing[name].shape != whole.shape:
            raise ZooError(
                f"The saved weight {name} does not fit this model. Has the plugin changed?"
            )
        weight = missing.pop(name)
        weight.copy_(laid_out_as(weight, whole))
    if missing:
        raise ZooError(f"No weight {next(iter(missing))} was saved. Has the plugin changed?")


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def laid_out_as(weight: Any, whole: Tensor) -> Tensor:
    if not is_sharded(weight):
        return whole.to(weight)
    from torch.distributed.tensor import distribute_tensor

    layout = weight.device_mesh, weight.placements
    return distribute_tensor(whole.to(weight.dtype), *layout, src_data_rank=None)
