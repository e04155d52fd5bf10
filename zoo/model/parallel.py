"""Tensor-parallel inference: each rank keeps a slice of every block, and the slices are summed."""

import logging

import torch

# Imported later, it would keep the process group alive, and gloo's threads could abort the exit.
import torch.distributed.nn
from torch import Tensor

from zoo.attention.sharding import keep_inputs, keep_outputs
from zoo.model.network import Network
from zoo.model.surveying.survey import survey


def shard(model: Network, rank: int, ranks: int) -> None:
    """Cut a model down to one rank's slices. Their outputs are not yet summed."""
    shards = [  # all or none
        (block.attention.shard(rank, ranks), block.router and block.router.shard(rank, ranks))
        for block in model.blocks
    ]
    for block, (attention, router) in zip(model.blocks, shards, strict=True):
        width, ffn = block.ffn.up.out_features, block.ffn
        kept = range(rank * width // ranks, (rank + 1) * width // ranks)
        keep_outputs(ffn.gate, kept, 1)
        keep_outputs(ffn.up, kept, 1)
        keep_inputs(ffn.output, kept, 1)
        block.attention, block.router = attention, router


def split(model: Network) -> None:
    """Split a model in place over the processes of `torch.distributed`, which all then run it."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    whole = [facts.shapes(1) for facts in survey(model)]
    shard(model, rank, ranks)
    layers = zip(model.layers, survey(model), whole, strict=True)
    unsplit = {layer.attention for layer, facts, was in layers if was and facts.shapes(1) == was}
    for name in sorted(unsplit) if rank == 0 else ():
        logging.getLogger("zoo").warning(
            "%s cannot split its cache: each rank holds all of it.", name
        )
    for block in model.blocks:
        block.attention.register_forward_hook(lambda _, __, out: (_summed(out[0]), out[1]))
        block.ffn.register_forward_hook(lambda _, __, out: _summed(out))
    model.ranks = ranks
    model.requires_grad_(False)


def _summed(part: Tensor) -> Tensor:
    torch.distributed.all_reduce(part)
    return part
