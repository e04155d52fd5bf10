"""Tiles of any width, and where they lie in memory.

Triton's tiles have power-of-two sides, so a matrix is a tuple of column strips: 192 is 128 + 64.
Strips may come from different tensors, which is all that the two-part key needs: its shared part
is one more strip, whose stride between heads is zero. A tile is a tuple too, one block per strip.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton_backend.tilings import side_for

INTERPRETED = triton.knobs.runtime.interpret
_WIDEST = 128  # a wider strip takes too many registers while its layout changes

Matrix = Any  # a tuple of `Strip`


class Strip(NamedTuple):
    """Some columns of a `[batch, time, heads, width]` tensor."""

    data: Tensor
    batch_stride: int
    time_stride: int
    head_stride: int
    first: tl.constexpr
    width: tl.constexpr
    padded: tl.constexpr


@cache
def cut(width: int) -> tuple[int, ...]:
    """The sides of the strips that cover `width` columns. Only the last is padded."""
    if width > _WIDEST:
        return _WIDEST, *cut(width - _WIDEST)
    whole = side_for(width)
    rest = side_for(width - whole // 2)
    return (whole // 2, rest) if rest < whole // 2 else (whole,)


def matrix(x: Tensor, parts: Sequence[int] = ()) -> Matrix:
    """The strips of `x`. `parts` cuts it as a key that comes in parts of these widths is cut."""
    if x.stride(3) != 1:
        x = x.contiguous()
    strides = x.stride(0), x.stride(1), x.stride(2) if x.size(2) > 1 else 0
    return tuple(Strip(x, *strides, *columns) for columns in _columns(*parts or x.shape[3:]))


def joined(*parts: Tensor | None) -> Matrix:
    """Tensors side by side, with no copy. One that has a single head serves every head."""
    return tuple(strip for part in parts if part is not None for strip in matrix(part))


@cache
def _columns(*parts: int) -> list[tuple[tl.constexpr, ...]]:
    columns, first = [], 0
    for part in parts:
        stop = first + part
        for padded in cut(part):
            width = min(padded, stop - first)
            columns.append(tuple(map(tl.constexpr, (first, width, padded))))
            first += width
    return columns


def inlined(function: Any) -> Any:
    """`triton.jit` for what kernels call. The interpreter runs plain functions much faster."""
    return function if INTERPRETED else triton.jit(function)


@inlined
def _locate(strip, batch, head, rows, real):
    # Each product is taken in 64 bits: any one of them can pass 2³¹.
    offsets = batch.to(tl.int64) * strip.batch_stride + head.to(tl.int64) * strip.head_stride
    offsets += rows.to(tl.int64) * strip.time_stride
    columns = tl.arange(0, strip.padded)[None, :]
    mask = real[:, None]
    if strip.width < strip.padded:
        mask &= columns < strip.width
    return strip.data + strip.first + offsets[:, None] + columns, mask


@inlined
def load(source, batch, head, rows, real):
    """The tile at `rows`, with zeros where they are not `real`. `head` may differ by row."""
    tile = ()
    for i in tl.static_range(len(source)):
        pointers, mask = _locate(source[i], batch, head, rows, real)
        tile += (tl.load(pointers, mask, other=0.0),)
    return tile


@inlined
def store(target, batch, head, rows, real, tile):
    for i in tl.static_range(len(target)):
        pointers, mask = _locate(target[i], batch, head, rows, real)
        tl.store(pointers, tile[i], mask)


@inlined
def add_atomically(target, batch, head, rows, real, tile):
    for i in tl.static_range(len(target)):
        pointers, mask = _locate(target[i], batch, head, rows, real)
        tl.atomic_add(pointers, tile[i], mask, sem="relaxed")


@inlined
def zeros(like, ROWS: tl.constexpr):
    """A float32 tile as wide as the matrix `like`."""
    tile = ()
    for i in tl.static_range(len(like)):
        tile += (tl.full((ROWS, like[i].padded), 0.0, tl.float32),)  # type: ignore[assignment]
    return tile


@inlined
def scaled(tile, factor):
    result = ()
    for i in tl.static_range(len(tile)):
        result += (tile[i] * factor,)
    return result


@inlined
def added(left, right):
    result = ()
    for i in tl.static_range(len(left)):
        result += (left[i] + right[i],)
    return result


@inlined
def transposed(tile):
    result = ()
    for i in tl.static_range(len(tile)):
        result += (tl.trans(tile[i]),)
    return result


@inlined
def product(left, right, TRANSPOSE: tl.constexpr):
    """`left @ right` or `left @ right.T`, in float32. "ieee" keeps float32 operands out of TF32."""
    total = None
    for i in tl.static_range(len(left)):
        strip = tl.trans(right[i]) if TRANSPOSE else right[i]
        total = tl.dot(left[i], strip, total, input_precision="ieee")
    return total


@inlined
def inner(left, right):
    return product(left, right, TRANSPOSE=True)


@inlined
def accumulate(total, weights, tile):
    """`total + weights @ tile`, with the weights rounded to the tile's dtype."""
    weights = weights.to(tile[0].dtype)
    result = ()
    for i in tl.static_range(len(total)):
        result += (tl.dot(weights, tile[i], total[i], input_precision="ieee"),)
    return result


@inlined
def accumulate_transposed(total, weights, tile):
    """`total + tile.T @ weights`: `accumulate`, where the total and the weights are transposed."""
    weights = weights.to(tile[0].dtype)
    result = ()
    for i in tl.static_range(len(total)):
        result += (tl.dot(tl.trans(tile[i]), weights, total[i], input_precision="ieee"),)
    return result
