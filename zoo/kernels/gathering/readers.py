"""Ways to reach the keys that a tile of queries names.

Attention needs three products of a `source`, which is keys or values `[B, S, G, width]`. In them,
`x` is `[B, T, H, width]` and `weights` are `[B, T, H, picks]`, for the tile's queries.
"""

from typing import Protocol

import torch
from torch import Tensor


class Reader(Protocol):
    def dots(self, x: Tensor, source: Tensor) -> Tensor:
        """`[B, T, H, picks]`: the product of `x` with each row that it names."""

    def mix(self, weights: Tensor, source: Tensor) -> Tensor:
        """`[B, T, H, width]`: the weighted sum of the named rows."""

    def spread_(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        """Add `x`, weighted, to the rows that it names of `total`, which is shaped as a source."""


class Copying:
    """Copy each query's rows. The heads that share them are the rows of one small product."""

    def __init__(self, key: Tensor) -> None:
        self.place = torch.arange(len(key), device=key.device)[:, None, None], key

    def dots(self, x: Tensor, source: Tensor) -> Tensor:
        return (_grouped(x, source) @ self._rows(source).mT).flatten(2, 3)

    def mix(self, weights: Tensor, source: Tensor) -> Tensor:
        return (_grouped(weights, source) @ self._rows(source)).flatten(2, 3)

    def spread_(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        terms = _grouped(weights, total).mT @ _grouped(x, total)
        total.index_put_(self.place, terms.transpose(2, 3).to(total.dtype), accumulate=True)

    def _rows(self, source: Tensor) -> Tensor:
        return source[self.place].transpose(2, 3)


def _grouped(x: Tensor, source: Tensor) -> Tensor:
    return x.unflatten(2, (source.size(2), -1))
