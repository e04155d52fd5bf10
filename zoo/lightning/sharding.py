"""Shard a model with FSDP2: which weights travel in which dtype, and how often."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from zoo.model import Architecture
from zoo.model.network import Network
from zoo.model.rounding import always_rounded
from zoo.model.weights import is_sharded

# The largest share of a block's weights to leave to the root, which stays gathered through a pass.
_MOST_LEFT_OVER = 0.25


class Sharder:
    """Shards each block, and then the model.

    Under autocast, a block gathers in half precision the weights that would be rounded anyway.
    Its others, such as gains, join the embedding in the root's float32 gather. So every product
    sees what it would on one device, and gradients are summed in float32.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        architecture: Architecture,
        device: torch.device,
        autocast: torch.dtype | None,
    ) -> None:
        self.mesh = mesh
        self.narrow: set[str] = set()  # the names of the weights to gather in half precision
        if autocast:
            with suppress(Exception):  # a plugin's fault is reported by the checks that follow
                self.narrow = always_rounded(architecture, device, autocast)
        # The inputs are the residual stream and RoPE's angles, which must stay in float32.
        self.policy = MixedPrecisionPolicy(autocast, torch.float32, cast_forward_inputs=False)

    def block(self, block: nn.Module) -> None:
        wide = {weight for name, weight in block.named_parameters() if name not in self.narrow}
        total = sum(weight.numel() for weight in block.parameters())
        if sum(weight.numel() for weight in wide) > _MOST_LEFT_OVER * total:
            fully_shard(block, mesh=self.mesh)
        else:
            fully_shard(block, mesh=self.mesh, mp_policy=self.policy, ignored_params=wide)

    def root(self, model: Network) -> None:
        # `fully_shard` does not look inside sharded blocks, so it is shown their parts.
        model.parts = nn.ModuleList(part for block in model.blocks for part in block.children())
        taken = {weight for weight in model.parameters() if is_sharded(weight)}
        fully_shard(model, mesh=self.mesh, ignored_params=taken)
        del model.parts


@contextmanager
def unsynced(model: Any) -> Iterator[None]:
    """Weights stay gathered and gradients add up locally, up to the next backward pass."""
    _set_syncing(model, False)
    try:
        yield
    finally:
        _set_syncing(model, True)


def _set_syncing(model: Any, on: bool) -> None:
    model.set_requires_gradient_sync(on)
    model.set_reshard_after_backward(on)
    for block in model.blocks:  # the root stays gathered until its backward pass in any case
        block.set_reshard_after_forward(on)
