"""Tensor-parallel inference: each rank keeps a slice of every block, and the slices are summed."""

import logging

import torch

# Imported later, it would keep the process group alive, and gloo's threads could abort the exit.
import torch.distributed.nn
from torch import Tensor

from zoo.attention.sharding import keep_inputs, keep_outputs
from zoo.model.survey import survey
from zoo.model.transformer import Transformer


def shard(model: Transformer, rank: int, ranks: int) -> None:
    """Cut a model down to one rank's slices. Their outputs are not yet summed."""
    shards = [block.attention.shard(rank, ranks) for block in model.blocks]  # all or none
    for block, attention in zip(model.blocks, shards, strict=True):
        width, ffn = block.ffn.up.out_features, block.ffn
        kept = range(rank * width // ranks, (rank + 1) * width // ranks)
        keep_outputs(ffn.gate, kept, 1)
        keep_outputs(ffn.up, kept, 1)
        keep_inputs(ffn.output, kept, 1)
        block.attention = attention


def tensor_parallel(model: Transformer) -> Transformer:
    """Split a model in place over the processes of `torch.distributed`, which all then run it."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if ranks == 1:
        return model
    whole = sum(layer.numbers_per_token for layer in survey(model))
    shard(model, rank, ranks)
    if rank == 0 and sum(layer.numbers_per_token for layer in survey(model)) == whole:
        name = model.architecture.attention
        logging.getLogger("zoo").warning(
            "%s cannot split its cache: each rank holds all of it.", name
        )
    for block in model.blocks:
        block.attention.register_forward_hook(lambda _, __, out: (_summed(out[0]), out[1]))
        block.ffn.register_forward_hook(lambda _, __, out: _summed(out))
    model.ranks = ranks
    return model.requires_grad_(False)


def _summed(part: Tensor) -> Tensor:
    torch.distributed.all_reduce(part)
    return part
