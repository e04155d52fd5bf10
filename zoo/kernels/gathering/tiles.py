"""Cut the queries into tiles, and choose how each reaches its keys."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.gathering.readers import Copying, Reader


class Tile(NamedTuple):
    rows: slice  # of the batch
    queries: slice
    key: Tensor  # [B, T, picks], within the keys: a hidden pick repeats one of its query's others
    hidden: Tensor  # [B, T, 1, picks]: the picks that name no key
    idle: Tensor  # [B, T, 1, 1]: the queries without keys, which may read anything, even NaN
    reader: Reader

    @property
    def at(self) -> tuple[slice, slice]:
        return self.rows, self.queries

    def indices(self, heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For a `score_mod`. An idle query stands in as another, to keep NaN out of gradients."""
        (rows, queries, _), device = self.key.shape, self.key.device
        idle = self.idle.flatten()
        number = torch.arange(rows * queries, device=device).where(~idle, idle.byte().argmin())
        number = number.view_as(self.idle)
        batch, query = self.rows.start + number // queries, self.queries.start + number % queries
        head = torch.arange(heads, device=device).view(1, 1, -1, 1)
        return batch, head, query, self.key.flatten(0, 1)[number[..., 0]]


def tiles(x: Operands) -> Iterator[Tile]:
    assert x.named is not None
    batch, length, picks = x.named.shape
    step = max(2**21 // (batch * picks * x.k.size(2) * max(x.q.size(3), x.v.size(3))), 1)
    for first in range(0, length, step):
        rows, queries = slice(0, batch), slice(first, first + step)
        index = x.named[rows, queries].long()
        hidden = (index < 0) | (index >= x.k.size(1))
        last = index.masked_fill(hidden, -1).amax(dim=-1, keepdim=True)
        key = torch.where(hidden, last.clamp(min=0), index)
        yield Tile(rows, queries, key, hidden[:, :, None], last[..., None] < 0, Copying(key))
