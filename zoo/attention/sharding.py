"""Slicing a layer's weights for tensor parallelism."""

import torch
from torch import Tensor, nn

from zoo.errors import ZooError


class CannotShard(ZooError):
    """The variant or router has no tensor-parallel form."""


def share(count: int, rank: int, ranks: int, what: str = "heads") -> range:
    """One rank's equal part of `count` things."""
    if count % ranks:
        raise ZooError(f"A parallel degree of {ranks} does not divide the {count} {what}.")
    return range(rank * count // ranks, (rank + 1) * count // ranks)


def serving(heads: range, per_group: int) -> range:
    """The groups that these heads read, each of which serves `per_group` consecutive heads."""
    if len(heads) % per_group and per_group % len(heads):
        raise ZooError(
            f"This parallel degree leaves {len(heads)} heads on a rank, which does not fit "
            f"groups of {per_group}."
        )
    return range(heads.start // per_group, (heads.stop - 1) // per_group + 1)


def part(weight: Tensor, kept: range, width: int, dim: int = 0) -> nn.Parameter:
    """A copy of the `kept` stretches of `width` rows, so that the rest can be freed."""
    piece = weight.detach().narrow(dim, kept.start * width, len(kept) * width)
    return nn.Parameter(piece.clone(memory_format=torch.contiguous_format), weight.requires_grad)


def keep_outputs(layer: nn.Linear, kept: range, width: int) -> None:
    layer.weight, layer.out_features = part(layer.weight, kept, width), len(kept) * width
    if layer.bias is not None:
        layer.bias = part(layer.bias, kept, width)


def keep_inputs(layer: nn.Linear, kept: range, width: int) -> None:
    layer.weight, layer.in_features = part(layer.weight, kept, width, dim=1), len(kept) * width
