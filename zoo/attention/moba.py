"""Mixture of Block Attention, arXiv 2502.13189.

Each query reads its own block of keys, and the `top_k - 1` earlier blocks with the highest

    q · mean(keys of the block)

under one softmax. The rule has no parameters, and `model.routing` adds it to any variant.

Cache: the attention layer's own, and one mean key for each block.
"""

from typing import Self

import torch

from zoo.attention.context import Context
from zoo.attention.grouped import MHA
from zoo.attention.keys import Read
from zoo.attention.router import Router
from zoo.attention.strategy import State
from zoo.kernels import Blocks


class BlockMeans(Router):
    """MoBA's router: the blocks whose mean key a query scores highest."""

    paper = "arXiv 2502.13189"

    def choose(self, q: None, state: State, read: Read, ctx: Context) -> Blocks:
        size = self.block_size
        if self.top_k == 1:  # nothing to choose, so no means to keep
            return Blocks(read.q.new_zeros(*read.q.shape[:3], 0, dtype=torch.int32), size)
        return ctx.top_blocks(read.q, ctx.mean_keys(read, size), size, self.top_k - 1)

    def shard(self, rank: int, ranks: int) -> Self:
        return self  # each head chooses for itself


class MoBA(MHA):
    """Mixture of Block Attention: MHA with routing on."""

    paper = "arXiv 2502.13189"
    routed_by_default = True
