"""Decoding: one query for each head, against a long cache.

The heads that share a key meet each tile of it in one matrix product. They are few, and matrix
units want 64 rows but only a few columns, so the products are transposed: scores are
`[keys, heads]`, and the output is `[width, heads]` until it is stored.

A head reads *intervals* of keys: the span, then each block that it chose. Programs take equal
shares of an interval, which they measure on the device, and `merge.py` joins their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Step
from zoo.kernels.triton_backend.factors import factors, mixed_products, mixed_values
from zoo.kernels.triton_backend.launch import (
    Launch,
    decoding_tilings,
    planned_batch,
    resident_programs,
)
from zoo.kernels.triton_backend.merge import merge
from zoo.kernels.triton_backend.softmax import (
    empty_total_and_max,
    normaliser_and_lse,
    online_softmax,
)
from zoo.kernels.triton_backend.tiles import (
    accumulate_transposed,
    cut,
    inlined,
    joined,
    load,
    matrix,
    product,
    scaled,
    store,
    transposed,
    zeros,
)
from zoo.kernels.triton_backend.tilings import Tiling

_SHORTEST_SHARE = 128  # keys: fewer are not worth a partial result
_FULL_ENOUGH = 0.9  # of the card, over all the waves of a launch


def decode(x: Step) -> tuple[Tensor, Tensor]:
    (batch, heads, _), (_, keys, _, k_dim), v_dim = x.q.shape, x.k.shape, x.v.size(3)
    call = x.call()
    (group, together), tilings = _head_runs(x), tilings_of(x)
    intervals = 1 if x.chosen is None else 1 + x.chosen.size(2)

    def lanes(rows: int) -> int:  # of one row of the batch
        return intervals * (heads // together) * triton.cdiv(together, rows)

    # Short caches are split too, so that one which grows keeps its compiled kernels.
    longest = max(keys, 2 * _SHORTEST_SHARE) if x.chosen is None else x.block_size
    shares = shares_for(batch, lanes(tilings[0].rows), resident_programs(call), longest)
    parts = intervals * shares
    out = x.q.new_empty(batch, heads, parts, v_dim, dtype=torch.float32 if parts > 1 else None)
    lse = x.q.new_empty(batch, heads, parts, dtype=torch.float32)

    q = matrix(x.q[:, :, None], [width for width in (k_dim, call.shared_dim) if width])
    v_parts = (k_dim, v_dim - k_dim) if call.tied and k_dim < v_dim else (v_dim,)
    cache = joined(x.k, x.k_shared), matrix(x.v, v_parts), factors(x.k_mix), factors(x.v_mix)
    bounds = (None if t is None else t.contiguous() for t in (x.span, x.chosen))
    Launch(
        _decode,
        (q, *cache, *bounds, matrix(out, v_parts), lse, keys, shares, x.scale),
        {"HEADS": heads, "GROUP": group, "TOGETHER": together, "INTERVALS": intervals}
        | {"BLOCK": x.block_size, "TIED": len(cut(k_dim)) if call.tied else 0},
        lambda rows: batch * lanes(rows) * shares,
        tilings,
    ).run_untimed(x.q.device, call)
    return merge(out, lse, x.q.dtype) if parts > 1 else (out[:, :, 0], lse[:, :, 0])


def tilings_of(x: Step) -> list[Tiling]:
    return decoding_tilings(x.call(), heads=_head_runs(x)[1])


def _head_runs(x: Step) -> tuple[int, int]:
    """How many query heads share their keys, and how many of those read the same ones."""
    group = x.q.size(1) // (x.k.size(2) if x.k_mix is None else 1)
    return group, group if x.chosen is None else 1


def shares_for(batch: int, lanes_per_row: int, resident: int, longest: int) -> int:
    """Into how many shares to split the keys: the fewest that keep the GPU nearly full."""
    lanes, most = planned_batch(batch) * lanes_per_row, triton.cdiv(longest, _SHORTEST_SHARE)
    for shares in range(max(resident // lanes, 1), most):
        if lanes * shares >= _FULL_ENOUGH * resident * triton.cdiv(lanes * shares, resident):
            return shares
    return most


@inlined
def _interval(span, picks, batch, which, keys, BLOCK: tl.constexpr):
    """The first key and the end of a head's span, or of one of its `picks`."""
    start, stop = which * 0, which * 0 + keys
    if span is not None:
        start, stop = tl.load(span + 2 * batch), tl.load(span + 2 * batch + 1)
    if picks is not None:
        block = tl.load(picks + which - 1, which > 0, other=-1)
        start = tl.where(which > 0, block, start)
        stop = tl.where(which > 0, tl.where(block < 0, 0, block + BLOCK), stop)
    return tl.maximum(start, 0).to(tl.int32), tl.minimum(stop, keys).to(tl.int32)


@inlined
def load_keys(k, v_tile, batch, head, index, there, TIED: tl.constexpr):
    """A tile of keys, whose first `TIED` strips are the values'."""
    tile = ()
    for i in tl.static_range(TIED):
        tile += (v_tile[i],)  # type: ignore[assignment]
    for i in tl.static_range(TIED, len(k)):
        tile += load((k[i],), batch, head, index, there)
    return tile


@triton.jit(do_not_specialize=["keys", "shares"])
def _decode(
    q, k, v, k_mix, v_mix, span, chosen, out, lse, keys, shares, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TOGETHER: tl.constexpr, INTERVALS: tl.constexpr,
    BLOCK: tl.constexpr, TIED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One share of one interval, for up to `ROWS` of the `TOGETHER` heads that read it."""
    # Neighbouring programs read the same tokens, so what they share comes from the L2 cache.
    TILES: tl.constexpr = (TOGETHER + ROWS - 1) // ROWS
    LANES: tl.constexpr = HEADS // TOGETHER * TILES
    lane, turn, parts = tl.program_id(0) % LANES, tl.program_id(0) // LANES, INTERVALS * shares
    batch, part = (turn // parts).to(tl.int64), turn % parts
    leader, within = lane // TILES * TOGETHER, lane % TILES * ROWS + tl.arange(0, ROWS)
    heads, real, kv_head = leader + within, within < TOGETHER, leader // GROUP

    picks = None
    if INTERVALS > 1:
        picks = chosen + (batch * HEADS + leader) * (INTERVALS - 1)
    start, stop = _interval(span, picks, batch, part // shares, keys, BLOCK)
    length = (tl.maximum(stop - start, 0) + shares * STEP - 1) // (shares * STEP) * STEP
    start += part % shares * length
    stop = tl.minimum(stop, start + length)

    # Transposed inside the loop, the queries would be copied to shared memory for every tile.
    q_tile = transposed(load(q, batch, kv_head, heads, real))
    values = transposed(zeros(v, ROWS))
    total, running_max = empty_total_and_max(ROWS)
    for first in range(start, stop, STEP):
        index = first + tl.arange(0, STEP)
        there = index < stop
        if k_mix is None:
            v_tile = load(v, batch, kv_head, index, there)
            k_tile = load_keys(k, v_tile, batch, kv_head, index, there, TIED)
            products = product(k_tile, q_tile, TRANSPOSE=False)
        else:
            products = mixed_products(q_tile, k, k_mix, batch, heads, real, index, there)
        weights, rescale, total, running_max = online_softmax(
            total, running_max, products, there[:, None], scale, 0
        )
        values = scaled(values, rescale[None, :])
        if v_mix is None:
            values = accumulate_transposed(values, weights, v_tile)
        else:
            values = mixed_values(values, weights, v, v_mix, batch, heads, real, index, there)

    factor, lse_tile = normaliser_and_lse(total, running_max)
    store(out, batch, part, heads, real, transposed(scaled(values, factor[None, :])))
    tl.store(lse + (batch * HEADS + heads) * parts + part, lse_tile, real)
