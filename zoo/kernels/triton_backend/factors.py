"""Decoding over factors, where each head's key and value are its own mix of a few shared rows.

No head's key or value is built: the mix is applied to the scores and to the weights instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton_backend.tiles import accumulate_transposed, inlined, load, product


class Factors(NamedTuple):
    """A `[batch, time, heads, rank]` tensor. Constant strides let a token's mix be one load."""

    data: Tensor
    batch_stride: int
    time_stride: tl.constexpr
    head_stride: int
    rank: tl.constexpr
    padded: tl.constexpr


def factors(mix: Tensor | None) -> Factors | None:
    if mix is None:
        return None
    if mix.stride(3) != 1:
        mix = mix.contiguous()
    (batch, time, head, _), rank = mix.stride(), mix.size(3)
    padded = triton.next_power_of_2(rank)
    return Factors(mix, batch, tl.constexpr(time), head, tl.constexpr(rank), tl.constexpr(padded))


@inlined
def _load_mix(mix, batch, heads, real, index, there):
    """`[heads, keys, rank]`."""
    row = tl.arange(0, mix.padded)[None, None, :]
    offsets = batch * mix.batch_stride + heads.to(tl.int64)[:, None, None] * mix.head_stride
    offsets += index.to(tl.int64)[None, :, None] * mix.time_stride
    mask = real[:, None, None] & there[None, :, None]
    if mix.rank < mix.padded:
        mask &= row < mix.rank
    return tl.load(mix.data + offsets + row, mask, other=0.0).to(tl.float32)


@inlined
def _share_of(tile, row):
    """`[keys, heads]`: how much of one shared row each head takes."""
    return tl.trans(tl.sum(tl.where(tl.arange(0, tile.shape[2]) == row, tile, 0.0), 2))


@inlined
def mixed_products(q_tile, k, mix, batch, heads, real, index, there):
    tile = _load_mix(mix, batch, heads, real, index, there)
    products = tl.full((index.shape[0], heads.shape[0]), 0.0, tl.float32)
    for row in tl.static_range(mix.rank):
        k_tile = load(k, batch, tl.full((), row, tl.int32), index, there)
        products += product(k_tile, q_tile, TRANSPOSE=False) * _share_of(tile, row)
    return products


@inlined
def mixed_values(values, weights, v, mix, batch, heads, real, index, there):
    tile = _load_mix(mix, batch, heads, real, index, there)
    for row in tl.static_range(mix.rank):
        v_tile = load(v, batch, tl.full((), row, tl.int32), index, there)
        values = accumulate_transposed(values, weights * _share_of(tile, row), v_tile)
    return values
