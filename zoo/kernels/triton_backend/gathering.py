"""Both passes over single keys that an index names.

A program serves one query, and the heads that share a key head. As in decoding they are few, so
scores are `[keys, heads]`. Any query may name any key, so keys' gradients are added atomically.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Operands, Upstream, is_tied
from zoo.kernels.triton_backend import launch
from zoo.kernels.triton_backend.decoding import load_keys, shares_for
from zoo.kernels.triton_backend.launch import Launch, key_matrix, padded_width, query_matrix
from zoo.kernels.triton_backend.merge import merge
from zoo.kernels.triton_backend.softmax import (
    empty_total_and_max,
    normaliser_and_lse,
    online_softmax,
    weights_and_d_scores,
)
from zoo.kernels.triton_backend.summary import load_summary, summarise
from zoo.kernels.triton_backend.tiles import (
    INTERPRETED,
    Matrix,
    accumulate_transposed,
    add_atomically,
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
from zoo.kernels.triton_backend.tilings import SMALLEST, Tiling
from zoo.kernels.validation import describe_operands

# For half precision, by the columns that a program loads for each key. Rows are query heads.
_FORWARD = {256: Tiling(32, 64, 4, 3), 640: Tiling(16, 64, 8, 2)}
_BACKWARD = {320: Tiling(16, 64, 8, 2), 640: Tiling(16, 32, 8, 2)}
_BACKWARD_ON_AMPERE = {320: Tiling(16, 16, 8, 2)}  # whose products take all operands in registers


def forward(x: Operands) -> tuple[Tensor, Tensor]:
    assert x.named is not None
    (batch, queries, heads, _), tilings = x.q.shape, _tilings(_FORWARD, x)
    # A decoding step's few queries would leave the card idle, so programs share their picks.
    call = describe_operands(x.q, x.k, x.v, x.k_shared, None)
    resident = launch.resident_programs(call._replace(tied=is_tied(x.k, x.v)))
    lanes = _lanes(x, tilings[0].rows) // batch
    shares = shares_for(batch, lanes, resident, x.named.size(2)) if queries == 1 else 1
    shape, dtype = (batch * queries, heads, shares), torch.float32 if shares > 1 else None
    out = x.q.new_empty(*shape, x.v.size(3), dtype=dtype)
    lse = x.q.new_empty(shape, dtype=torch.float32)
    _run(_gathered_forward, x, (_value_matrix(x, out), lse, shares), tilings, shares)
    if shares > 1:
        out, lse = merge(out, lse, x.q.dtype)
    return out.view(batch, queries, heads, -1), lse.view(batch, queries, heads)


def backward(x: Operands, upstream: Upstream, learning: Sequence[Tensor] = ()) -> list[Tensor]:
    _, *sources = x.differentiable().values()
    widths = [t.size(2) * t.size(3) for t in sources]
    totals = x.q.new_zeros(*x.k.shape[:2], sum(widths), dtype=torch.float32)
    dk, dv, *d_shared = (
        part.unflatten(2, t.shape[2:])
        for part, t in zip(totals.split(widths, dim=2), sources, strict=True)
    )
    dq, summary = x.q.new_empty(x.q.shape), summarise(upstream, matrix(upstream.d_out))
    grads = query_matrix(x, dq), joined(dk, *d_shared), _value_matrix(x, dv)
    arguments = _value_matrix(x, upstream.d_out), summary, *grads
    ampere = not INTERPRETED and launch.capability(x.q.device) < 90
    tilings = _tilings(_BACKWARD_ON_AMPERE if ampere else _BACKWARD, x)
    _run(_gathered_backward, x, arguments, tilings, adds_to=totals)
    return [dq, *(grad.to(x.q.dtype, copy=True) for grad in (dk, dv, *d_shared))]


def _run(
    kernel: Any, x: Operands, arguments: tuple[Any, ...], tilings: list[Tiling],
    shares: int = 1, adds_to: Tensor | None = None,
) -> None:  # fmt: skip
    assert x.named is not None
    (_, queries, heads, width), (_, keys, kv_heads, k_dim) = x.q.shape, x.k.shape
    tied = len(cut(k_dim)) if is_tied(x.k, x.v) else 0
    index = x.named.long().contiguous()  # one dtype, so one kernel to compile and check
    inputs = query_matrix(x), key_matrix(x), _value_matrix(x, x.v), index
    key = kernel.fn, x.q.device, x.q.dtype, width, k_dim, x.v.size(3), tied, tilings[0]
    Launch(
        kernel,
        (*inputs, *arguments, queries, keys, x.named.size(2), x.scale),
        {"HEADS": heads, "GROUP": heads // kv_heads, "TIED": tied},
        lambda rows: _lanes(x, rows) * shares,
        tilings,
        adds_to,
    ).run_untimed(x.q.device, key)


def _lanes(x: Operands, rows: int) -> int:
    (batch, queries, heads, _), kv_heads = x.q.shape, x.k.size(2)
    return batch * queries * kv_heads * triton.cdiv(heads // kv_heads, rows)


def _value_matrix(x: Operands, like_v: Tensor) -> Matrix:
    """In strips of which the first match the key's, if that is the value's first columns."""
    k_dim, v_dim = x.k.size(3), x.v.size(3)
    return matrix(like_v, (k_dim, v_dim - k_dim) if k_dim < v_dim and is_tied(x.k, x.v) else ())


def _tilings(by_width: dict[int, Tiling], x: Operands) -> list[Tiling]:
    """The best guess, and what fits if that does not."""
    assert x.named is not None
    width = launch.total_width(x) - (padded_width(x.k.size(3)) if is_tied(x.k, x.v) else 0)
    best = next((tiling for most, tiling in by_width.items() if width <= most), SMALLEST)
    if x.q.dtype == torch.float32 and not INTERPRETED:  # which uses no matrix units
        best = SMALLEST
    best = best.within(rows=x.q.size(2) // x.k.size(2), step=x.named.size(2))
    return [best, best.within(rows=16, step=32)]


@inlined
def _place(program, queries, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A program's batch entry, query, key head and query heads, and which of those are real.

    A key head's queries run together, so that its keys may stay in the L2 cache.
    """
    TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    within, turn = program % TILES * ROWS + tl.arange(0, ROWS), program // TILES
    query, sequence = turn % queries, turn // queries
    batch, kv_head = sequence // (HEADS // GROUP), sequence % (HEADS // GROUP)
    return batch.to(tl.int64), query, kv_head, kv_head * GROUP + within, within < GROUP


@inlined
def _named(index, first, stop, keys, STEP: tl.constexpr):
    """The keys of a tile of picks, and which picks name one."""
    pick = first + tl.arange(0, STEP)
    key = tl.load(index + pick, pick < stop, other=0)
    return key, (pick < stop) & (key >= 0) & (key < keys)


@triton.jit(do_not_specialize=["shares", "queries", "keys", "picks"])
def _gathered_forward(
    q, k, v, index, out, lse, shares, queries, keys, picks, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TIED: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    program, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    batch, query, kv_head, heads, real = _place(program, queries, HEADS, GROUP, ROWS)
    token, length = batch * queries + query, (picks + shares * STEP - 1) // (shares * STEP) * STEP
    stop = tl.minimum(picks, (share + 1) * length)

    q_tile = transposed(load(q, batch, heads, query, real))
    values = transposed(zeros(v, ROWS))
    total, running_max = empty_total_and_max(ROWS)
    for first in range(share * length, stop, STEP):
        key, there = _named(index + token * picks, first, stop, keys, STEP)
        v_tile = load(v, batch, kv_head, key, there)
        k_tile = load_keys(k, v_tile, batch, kv_head, key, there, TIED)
        weights, rescale, total, running_max = online_softmax(
            total, running_max, product(k_tile, q_tile, TRANSPOSE=False), there[:, None], scale, 0
        )
        values = accumulate_transposed(scaled(values, rescale[None, :]), weights, v_tile)

    factor, lse_tile = normaliser_and_lse(total, running_max)
    store(out, token, share, heads, real, transposed(scaled(values, factor[None, :])))
    tl.store(lse + (token * HEADS + heads) * shares + share, lse_tile, real)


@inlined
def _spread(total, batch, kv_head, key, there, weights, tile):
    """Add `weights @ tile` to the keys' rows, a strip at a time to spare registers."""
    weights = weights.to(tile[0].dtype)
    for i in tl.static_range(len(total)):
        terms = tl.dot(weights, tile[i], input_precision="ieee")
        add_atomically((total[i],), batch, kv_head, key, there, (terms,))


@triton.jit(do_not_specialize=["queries", "keys", "picks"])
def _gathered_backward(
    q, k, v, index, d_out, summary, dq, dk, dv, queries, keys, picks, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TIED: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, query, kv_head, heads, real = _place(tl.program_id(0), queries, HEADS, GROUP, ROWS)
    token = batch * queries + query
    q_tile, d_out_tile = load(q, batch, heads, query, real), load(d_out, batch, heads, query, real)
    q_columns, d_out_columns = transposed(q_tile), transposed(d_out_tile)
    lse, delta = load_summary(summary + token * HEADS + heads, real)
    dq_tile = transposed(zeros(q, ROWS))
    for first in range(0, picks, STEP):
        key, there = _named(index + token * picks, first, picks, keys, STEP)
        v_tile = load(v, batch, kv_head, key, there)
        k_tile = load_keys(k, v_tile, batch, kv_head, key, there, TIED)
        products = product(k_tile, q_columns, TRANSPOSE=False)
        d_weights = product(v_tile, d_out_columns, TRANSPOSE=False)
        weights, d_scores = weights_and_d_scores(
            products, d_weights, lse[None, :], delta[None, :], there[:, None], scale
        )
        d_products = d_scores * scale
        dq_tile = accumulate_transposed(dq_tile, d_products, k_tile)
        _spread(dv, batch, kv_head, key, there, weights, d_out_tile)
        _spread(dk, batch, kv_head, key, there, d_products, q_tile)
    store(dq, batch, heads, query, real, transposed(dq_tile))
