"""A sliding window on top of a dense kernel that takes an additive mask.

Queries are cut into chunks, and a chunk meets only the *band* of keys that its windows cover. Bands
of one shape make one batch. Documents change only the mask, so nothing waits on the host.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels.call import Operands, Upstream
from zoo.kernels.dense import Dense, DenseBackward
from zoo.kernels.operators import empty_results
from zoo.kernels.pieces import MOST_SEGMENTS

_SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}


class _Bands(NamedTuple):
    """Consecutive chunks of queries in every row, each with its band of keys."""

    first_query: int
    first_key: int
    chunks: int
    queries: int  # in a chunk
    keys: int  # in a band

    def rows(self, x: Tensor) -> Tensor:
        """A view of these queries' part of `[B, T, ...]`, as `[B, chunks, queries, ...]`."""
        part = x.narrow(1, self.first_query, self.chunks * self.queries)
        return part.unflatten(1, (self.chunks, self.queries))

    def of_queries(self, x: Tensor) -> Tensor:
        return self.rows(x).flatten(0, 1)

    def of_keys(self, x: Tensor) -> Tensor:
        return self._key_view(x).flatten(0, 1)

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        """The transpose of `of_keys`. Bands overlap, but their stretches a chunk long do not."""
        part = part.unflatten(0, (len(total), self.chunks))
        step = self.queries if self.chunks > 1 else self.keys
        for offset in range(0, self.keys, step):
            stretch = self._replace(
                first_key=self.first_key + offset, keys=min(step, self.keys - offset)
            )
            stretch._key_view(total).add_(part[:, :, offset : offset + step])

    def _key_view(self, x: Tensor) -> Tensor:
        bands = x[:, self.first_key :].unfold(1, self.keys, self.queries)[:, : self.chunks]
        return bands.movedim(-1, 2)

    def mask(self, x: Operands) -> Tensor:
        """`[B · chunks or 1, queries, keys]`: zero where the query reads the key, or -inf."""
        device = x.q.device
        query = torch.arange(self.queries, device=device) + x.past + self.first_query
        distance = query[:, None] - self.first_key - torch.arange(self.keys, device=device)
        hidden = ((distance < 0) | (distance >= x.window))[None]
        if x.positions is not None:
            hidden = hidden | (distance > self.of_queries(x.positions[:, x.past :])[..., None])
        return x.q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


@dataclass(frozen=True)
class Banded:
    """The two passes of `attention_operator`, for a window and one-part keys."""

    dense: Dense
    dense_backward: DenseBackward

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        out, lse = empty_results(x.q, x.v)
        for bands in _bands(x):
            inputs = bands.of_queries(x.q), bands.of_keys(x.k), bands.of_keys(x.v)
            parts = self.dense(*inputs, bands.mask(x), x.scale)
            for whole, part in zip((out, lse), parts, strict=True):
                bands.rows(whole).copy_(part.unflatten(0, (len(whole), -1)))
        return out, lse

    def backward(self, x: Operands, upstream: Upstream) -> list[Tensor]:
        dq = x.q.new_empty(x.q.shape)
        dk, dv = (t.new_zeros(t.shape, dtype=upstream.lse.dtype) for t in (x.k, x.v))
        upstream = upstream.map(Tensor.contiguous)
        for bands in _bands(x):
            inputs = bands.of_queries(x.q), bands.of_keys(x.k), bands.of_keys(x.v)
            dq_part, dk_part, dv_part = self.dense_backward(
                *inputs, upstream.map(bands.of_queries), bands.mask(x), x.scale
            )
            bands.rows(dq).copy_(dq_part.unflatten(0, (len(dq), -1)))
            bands.add_to_keys(dk, dk_part)
            bands.add_to_keys(dv, dv_part)
        return [dq, dk.to(x.k.dtype), dv.to(x.v.dtype)]


def _bands(x: Operands) -> Iterator[_Bands]:
    batch, queries, heads, _ = x.q.shape
    size = _chunk_length(x)
    reach = x.window - 1 + (1 - x.window) % 16  # keys before a chunk, rounded up to whole vectors
    at_once = _SCORES_AT_ONCE[x.q.device.type] // (batch * heads * size * (size + reach))
    at_once = min(at_once, MOST_SEGMENTS // batch)
    first = 0
    while first < queries:
        length, before = min(size, queries - first), min(reach, x.past + first)
        # The row's start cuts the first bands short, and its end the last chunk.
        chunks = max(min(at_once, (queries - first) // size), 1) if before == reach else 1
        yield _Bands(first, x.past + first - before, chunks, length, before + length)
        first += chunks * length


def _chunk_length(x: Operands) -> int:
    """Longer chunks multiply faster and copy fewer keys, but compute more that the mask hides."""
    if not x.q.is_cpu:
        return min(64 * max(x.window // 256, 1), 1024)
    return min(32 * max(round(math.sqrt(x.window) / 4), 1), 256)
