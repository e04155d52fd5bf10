"""Cut a call into tiles of queries, and choose how each reaches its keys."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels import aten
from zoo.kernels.call import Operands
from zoo.kernels.gathering.readers import Copying, Reader, Sparse

_SCORES_AT_ONCE = 2**19
_COPIED_ON_A_CPU = 2**20  # numbers in a tile's copies, which should stay in the cache
_COPIED_ON_A_GPU = 2**26


class Tile(NamedTuple):
    """Some queries and the keys that they name. Heads come first, as in `readers.py`."""

    groups: slice  # of key heads
    heads: slice
    rows: slice  # of the batch
    queries: slice
    key: Tensor  # [B, T, picks]: a hidden pick repeats one of its query's others, or is 0
    hidden: Tensor | None  # [B, T, picks]: the picks that name no key, if there may be any
    keys: list[Tensor]  # the heads' own, and any shared part
    v: Tensor
    reader: Reader

    def of(self, like_q: Tensor) -> Tensor:
        """The tile's part of a `[B, T, H, ...]` tensor, as a view."""
        return like_q[self.rows, self.queries, self.heads].movedim(2, 0)

    def hide_(self, scores: Tensor, value: float) -> Tensor:
        return scores if self.hidden is None else scores.masked_fill_(self.hidden, value)

    def indices(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A `score_mod`'s indices. A query without keys borrows another's, which avoids NaN."""
        (rows, queries, _), device = self.key.shape, self.key.device
        number = torch.arange(rows * queries, device=device).view(1, rows, queries, 1)
        if self.hidden is not None:
            keyless = self.hidden.all(dim=-1, keepdim=True)
            number = number.where(~keyless, keyless.byte().argmin())
        batch, query = self.rows.start + number // queries, self.queries.start + number % queries
        head = torch.arange(self.heads.start, self.heads.stop, device=device).view(-1, 1, 1, 1)
        return batch, head, query, self.key.flatten(0, 1)[number[..., 0]]


def tiles(x: Operands) -> Iterator[Tile]:
    assert x.named is not None
    key, hidden = _within(x.named, x.k.size(1))
    (batch, length, picks), groups = key.shape, x.k.size(2)
    together, sparse = x.q.size(2) // groups, _sparse_is_faster(x, picks)
    if sparse:  # each tile's backward pass visits every key, so it should have as many picks
        size = max(_SCORES_AT_ONCE // together, x.k.size(1)) // picks
    else:
        copied = _COPIED_ON_A_CPU if x.q.is_cpu else _COPIED_ON_A_GPU
        size = copied // (picks * max(x.q.size(3), x.v.size(3), together))
    # A tile grows by queries, then rows, then key heads, so that its keys may stay in the cache.
    for some, rows in product(_cut(groups, size // (length * batch)), _cut(batch, size // length)):
        heads = slice(some.start * together, some.stop * together)
        v, *keys = _sources(x, some, rows, laid_out=sparse)
        for queries in _cut(length, size):
            own, unread = key[rows, queries], hidden[rows, queries]
            reader = Sparse(own, v.size(2)) if sparse else Copying(own, v)
            masked = None if x.q.is_cpu and not unread.any() else unread
            yield Tile(some, heads, rows, queries, own, masked, keys, v, reader)


def _sparse_is_faster(x: Operands, picks: int) -> bool:
    """Copies pay where many heads share them, or where a few queries read few of the keys."""
    length, together = x.q.size(1), x.q.size(2) // x.k.size(2)
    if not x.q.is_cpu or length == 1 or length * picks < x.k.size(1):
        return False
    work = together * picks * x.v.size(3)  # for one query and key head
    if x.q.dtype == torch.bfloat16 and aten.ONEDNN_LEADS:
        return together < 8 or work < 2**17
    return together < 8 or work < 2**19 or x.q.dtype.itemsize < 4


def _cut(length: int, most: int) -> list[slice]:
    step = max(most, 1)
    return [slice(first, min(first + step, length)) for first in range(0, length, step)]


def _within(index: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """A `Tile`'s `key` and `hidden`, for all queries, with no more picks than there are keys."""
    index = index.long()
    index = index.masked_fill(index >= keys, -1)
    if index.size(2) > keys:
        index = index.topk(keys, sorted=False).values
    hidden = index < 0
    return torch.where(hidden, index.amax(dim=-1, keepdim=True).clamp_(min=0), index), hidden


def _sources(x: Operands, groups: slice, rows: slice, laid_out: bool) -> list[Tensor]:
    """The values, the keys and any shared part of them."""
    shared = [] if x.k_shared is None else [x.k_shared[rows]]
    sources = [t.movedim(2, 0) for t in (x.v[rows, :, groups], x.k[rows, :, groups], *shared)]
    if not laid_out:
        return sources
    wide = torch.promote_types(x.v.dtype, torch.float32)
    return [t.new_empty(t.shape, dtype=wide).copy_(t) for t in sources]
