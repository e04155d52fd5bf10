"""Two ways to reach the keys that a tile of queries names, by `key` `[B, T, picks]`.

Attention needs three products of a `source`, which is keys or values. Heads come first here:
a source is `[G, B, S, width]`, `x` is `[H, B, T, width]` and `weights` are `[H, B, T, picks]`.
"""

import math
import warnings
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.call import is_tied


class Reader(Protocol):
    def dots(self, x: Tensor, source: Tensor) -> Tensor:
        """`[H, B, T, picks]`: the product of `x` with each row that it names."""

    def mix(self, weights: Tensor, source: Tensor) -> Tensor:
        """`[H, B, T, width]`: the weighted sum of the named rows."""

    def spread_(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        """Add `x`, weighted, to the rows that it names of `total`, a contiguous source."""


class Copying:
    """Copy each query's rows. The heads that share them are the rows of one small product."""

    def __init__(self, key: Tensor, v: Tensor) -> None:
        self.key, self.v, self.values = key, v, _copied(v, key)

    def dots(self, x: Tensor, source: Tensor) -> Tensor:
        return self._by_head(self._by_query(x, source) @ self._rows(source).mT)

    def mix(self, weights: Tensor, source: Tensor) -> Tensor:
        return self._by_head(self._by_query(weights, source) @ self._rows(source))

    def spread_(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        terms = self._by_query(weights, total).mT @ self._by_query(x, total)
        table, rows = _lined_up(total, self.key, len(total))
        table.index_add_(0, rows.flatten(), terms.flatten(0, 3).to(total.dtype))

    def _rows(self, source: Tensor) -> Tensor:
        if is_tied(source, self.v):
            return self.values[..., : source.size(3)]
        return _copied(source, self.key)

    @staticmethod
    def _by_query(x: Tensor, source: Tensor) -> Tensor:
        """`[G, B, T, heads of a group, any]`."""
        return x.unflatten(0, (len(source), -1)).movedim(1, 3).contiguous()

    @staticmethod
    def _by_head(x: Tensor) -> Tensor:
        return x.movedim(3, 1).flatten(0, 1)


def _copied(source: Tensor, key: Tensor) -> Tensor:
    """`[G, B, T, picks, width]`, from a source with any strides."""
    table, rows = _lined_up(source, key, len(source))
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class Sparse:
    """A CPU's sparse products, which read each row where it lies, once for every head.

    Its sources and `x` are contiguous, in float32 or wider.
    """

    def __init__(self, key: Tensor, length: int) -> None:
        self.key, self.length = key, length

    def dots(self, x: Tensor, source: Tensor) -> Tensor:
        table, rows = _lined_up(source, self.key, len(x))
        starts, x = torch.arange(0, rows.numel() + 1, rows.size(3)), x.flatten(0, 2)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # that these tensors are in beta
            wanted = torch.sparse_csr_tensor(
                *(starts, rows.flatten(), x.new_zeros(rows.numel())),
                size=(len(x), len(table)),
                check_invariants=False,  # the product needs no order among a row's columns
            )
        torch.sparse.sampled_addmm(wanted, x, table.T, out=wanted)
        return wanted.values().view(rows.shape)

    def mix(self, weights: Tensor, source: Tensor) -> Tensor:
        table, rows = _lined_up(source, self.key, len(weights))
        starts = torch.arange(0, rows.numel(), rows.size(3))
        return _sums(table, rows, starts, weights).view(*rows.shape[:3], -1)

    def spread_(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        order, query, starts = self._by_key
        head = torch.arange(len(x))[:, None]
        query, starts = query + head * x[0, ..., 0].numel(), starts + head * len(order)
        sums = _sums(x.flatten(0, 2), query, starts, weights.flatten(1).index_select(1, order))
        for heads in sums.view(len(total), -1, *total.shape[1:]).unbind(1):
            total += heads

    @cached_property
    def _by_key(self) -> tuple[Tensor, Tensor, Tensor]:
        """The picks in order of their keys, the query of each, and each key's first pick."""
        batch, _, picks = self.key.shape
        rows = (self.key + self.length * torch.arange(batch).view(-1, 1, 1)).flatten()
        order = rows.int().argsort(stable=True)
        counts = rows.bincount(minlength=batch * self.length)
        return order, order // picks, counts.cumsum(0) - counts


def _sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of a table's rows. Each takes `rows` from one of `starts` up to the next."""
    return F.embedding_bag(
        *(rows.flatten(), table, starts.flatten()),
        mode="sum",
        per_sample_weights=weights.flatten(),
    )


def _lined_up(source: Tensor, key: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """A matrix that views all of a source's rows, and `[heads, B, T, picks]`: where each key is.

    A CPU selects rows of a matrix several times as fast as it indexes by several axes.
    """
    groups, batch, length, width = source.shape
    strides = [source.stride(axis) * min(source.size(axis) - 1, 1) for axis in range(3)]
    unit = math.gcd(*strides) or width
    by_group, by_row, by_key = (stride // unit for stride in strides)
    last = (groups - 1) * by_group + (batch - 1) * by_row + (length - 1) * by_key
    table = source.as_strided((last + 1, width), (unit, source.stride(3)))
    rows = key if by_key == 1 else key * by_key
    if by_row:
        rows = rows + torch.arange(0, batch * by_row, by_row, device=key.device).view(-1, 1, 1)
    if by_group:
        firsts = torch.arange(0, groups * by_group, by_group, device=key.device)
        rows = rows + firsts.view(-1, 1, 1, 1, 1)
    return table, rows.expand(groups, heads // groups, *key.shape).flatten(0, 1)
