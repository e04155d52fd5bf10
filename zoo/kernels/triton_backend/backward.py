"""The backward pass, which recomputes the weights from the final log-sum-exp.

One kernel holds queries and one holds keys, so dense attention needs no atomics and repeats bit
for bit. With routing, `_chosen_backward` runs first, and those two start from its gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.blocks import slot_starts
from zoo.kernels.call import Call, Operands, Upstream
from zoo.kernels.triton_backend.launch import (
    Launch,
    key_matrix,
    planned_batch,
    query_matrix,
    tilings_for,
    total_width,
)
from zoo.kernels.triton_backend.plan import any_chosen, plan_routes, unpack
from zoo.kernels.triton_backend.softmax import weights_and_d_scores
from zoo.kernels.triton_backend.summary import load_summary, summarise
from zoo.kernels.triton_backend.sweep import (
    count,
    first_keys,
    keys_of,
    place,
    queries_of,
    reader_ends,
    span,
    streamed,
)
from zoo.kernels.triton_backend.tiles import (
    Matrix,
    accumulate,
    add_atomically,
    added,
    inlined,
    inner,
    joined,
    load,
    matrix,
    scaled,
    store,
    zeros,
)

_ENOUGH_LANES = 32  # over the batch: with fewer, the GPU idles while the longest sweeps finish
_WIDEST_TOGETHER = 320  # registers cannot hold the gradients of wider keys and values at once


def backward(x: Operands, upstream: Upstream) -> list[Tensor]:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    lanes = _lanes(planned_batch(batch), heads, kv_heads)
    firsts, d_out = first_keys(x), matrix(upstream.d_out)
    inputs = query_matrix(x), key_matrix(x), matrix(x.v), d_out, summarise(upstream, d_out)
    sizes = {"HEADS": heads, "GROUP": heads // kv_heads}
    dq_chosen, dk_chosen, dv_chosen = _chosen_gradients(x, inputs, lanes)

    dq = x.q.new_empty(x.q.shape)
    Launch(
        _query_backward,
        (*inputs, firsts, dq_chosen, query_matrix(x, dq), queries, keys, x.scale),
        sizes,
        lambda rows: batch * heads * triton.cdiv(queries, rows),
        tilings_for("query_backward", x),
    ).run(x.q.device, x)
    del dq_chosen  # before more is allocated: this is the pass's peak of memory

    dk, dv, dk_shared = _per_lane(x, lanes)
    ends, both = reader_ends(firsts), (joined(dk, dk_shared), matrix(dv))
    in_turn = (both[0], None), (None, both[1])
    for outputs in in_turn if total_width(x) > _WIDEST_TOGETHER else [both]:
        Launch(
            _key_backward,
            (*inputs, ends, dk_chosen, dv_chosen, *outputs, queries, keys, x.scale),
            sizes | {"LANES": lanes},
            lambda rows: batch * lanes * triton.cdiv(keys, rows),
            tilings_for("key_backward", x),
        ).run(x.q.device, x)
    if lanes > kv_heads:
        dk, dv = (grad.unflatten(2, (kv_heads, -1)).sum(dim=3) for grad in (dk, dv))
    return [dq, dk, dv] if dk_shared is None else [dq, dk, dv, dk_shared.sum(2, keepdim=True)]


def _lanes(batch: int, heads: int, kv_heads: int) -> int:
    """Into how many runs the query heads are split for dK and dV: one a key head, or more."""
    divisors = (n for n in range(kv_heads, heads, kv_heads) if heads % n == 0)
    return next((n for n in divisors if batch * n >= _ENOUGH_LANES), heads)


def batch_for_each_split(call: Call) -> list[int]:
    """One batch size for each number that `_lanes` can give."""
    batches = range(1, _ENOUGH_LANES + 1)
    return list({_lanes(batch, call.heads, call.kv_heads): batch for batch in batches}.values())


def _per_lane(x: Operands, lanes: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Room for each lane's gradients of k, v and `k_shared`."""
    shape = *x.k.shape[:2], lanes
    shared = None if x.k_shared is None else x.k.new_empty(*shape, x.k_shared.size(3))
    return x.k.new_empty(*shape, x.k.size(3)), x.v.new_empty(*shape, x.v.size(3)), shared


def _chosen_gradients(x: Operands, inputs: tuple[object, ...], lanes: int) -> tuple[Matrix, ...]:
    """What the chosen blocks add to the gradients of q, k and v, if there are any."""
    if (chosen := any_chosen(x)) is None:
        return None, None, None
    _, queries, heads, _ = x.q.shape
    plan = plan_routes(x, chosen, lanes, list_pairs=False)
    blocks = slot_starts(x.key_positions(), x.block_size).clamp(min=0).contiguous()
    dq = x.q.new_zeros(x.q.shape, dtype=torch.float32)
    dk, dv, dk_shared = (None if grad is None else grad.zero_() for grad in _per_lane(x, lanes))
    gradients = query_matrix(x, dq), joined(dk, dk_shared), joined(dv)
    Launch(
        _chosen_backward,
        (*inputs, blocks, *plan, *gradients, queries, blocks.size(1), x.scale),
        {"HEADS": heads, "GROUP": heads // x.k.size(2), "LANES": lanes, "BLOCK": x.block_size},
        lambda rows: len(plan.starts) * triton.cdiv(x.block_size, rows),
        [tiling.within(rows=x.block_size) for tiling in tilings_for("chosen_backward", x)],
        adds_to=dq,
    ).run(x.q.device, x)
    return gradients


@inlined
def _absorb_queries(dk, dv, k, v, readers, visible, scale):
    """Add a tile of queries to the unscaled gradients of the keys that a program holds."""
    q, d_out, lse, delta = readers
    weights, d_scores = weights_and_d_scores(
        inner(k, q), inner(v, d_out), lse[None, :], delta[None, :], visible, scale
    )
    return accumulate(dk, d_scores, q), accumulate(dv, weights, d_out), d_scores


@inlined
def _finish(target, batch, head, rows, real, tile, chosen_share):
    if target is not None:  # otherwise the compiler drops all the work on this tile
        if chosen_share is not None:
            tile = added(tile, load(chosen_share, batch, head, rows, real))
        store(target, batch, head, rows, real, tile)


@triton.jit(do_not_specialize=["queries", "keys"])
def _query_backward(
    q, k, v, d_out, summary, firsts, dq_chosen, dq, queries, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, rows, real = place(queries, HEADS, ROWS, LAST_FIRST=True)
    q_tile, d_out_tile = load(q, batch, head, rows, real), load(d_out, batch, head, rows, real)
    lse, delta = load_summary(summary + (batch * queries + rows) * HEADS + head, real)
    dq_tile = zeros(q, ROWS)
    low, high = keys_of(rows, firsts, batch, queries, keys)
    sweep = span(low, high, STEP)
    for masked in tl.static_range(2):
        for tile in range(count(sweep, STEP, masked)):
            index, there, visible = streamed(sweep, tile, low, high, STEP, masked)
            k_tile = load(k, batch, head // GROUP, index, there)
            v_tile = load(v, batch, head // GROUP, index, there)
            products, d_weights = inner(q_tile, k_tile), inner(d_out_tile, v_tile)
            d_scores = weights_and_d_scores(
                products, d_weights, lse[:, None], delta[:, None], visible, scale
            )[1]
            dq_tile = accumulate(dq_tile, d_scores, k_tile)
    _finish(dq, batch, head, rows, real, scaled(dq_tile, scale), dq_chosen)


@triton.jit(do_not_specialize=["queries", "keys"])
def _key_backward(
    q, k, v, d_out, summary, ends, dk_chosen, dv_chosen, dk, dv, queries, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, lane, rows, real = place(keys, LANES, ROWS, LAST_FIRST=False)
    first_head = lane * (HEADS // LANES)
    k_tile = load(k, batch, first_head // GROUP, rows, real)
    v_tile = load(v, batch, first_head // GROUP, rows, real)
    dk_tile, dv_tile = zeros(k, ROWS), zeros(v, ROWS)
    low, high = queries_of(rows, ends, batch, queries, keys)
    sweep = span(low, high, STEP)
    for masked in tl.static_range(2):
        # One flat loop over tiles and heads keeps the pipeline of loads full.
        for turn in range(count(sweep, STEP, masked) * (HEADS // LANES)):
            tile, head = turn // (HEADS // LANES), first_head + turn % (HEADS // LANES)
            index, there, visible = streamed(sweep, tile, low, high, STEP, masked)
            readers = load(q, batch, head, index, there), load(d_out, batch, head, index, there)
            readers += load_summary(summary + (batch * queries + index) * HEADS + head, there)
            dk_tile, dv_tile, _ = _absorb_queries(
                dk_tile, dv_tile, k_tile, v_tile, readers, visible, scale
            )
    _finish(dk, batch, lane, rows, real, scaled(dk_tile, scale), dk_chosen)
    _finish(dv, batch, lane, rows, real, dv_tile, dv_chosen)


@triton.jit(do_not_specialize=["queries", "slots"])
def _chosen_backward(
    q, k, v, d_out, summary, blocks, entries, starts, stops, dq, dk, dv, queries, slots, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One tile of a block's keys, against all the queries of a lane that chose the block."""
    bucket = tl.program_id(0) // ((BLOCK + ROWS - 1) // ROWS)
    start, stop = tl.load(starts + bucket), tl.load(stops + bucket)
    if start < stop:
        batch, lane = (bucket // slots // LANES).to(tl.int64), bucket // slots % LANES
        within = tl.program_id(0) % ((BLOCK + ROWS - 1) // ROWS) * ROWS + tl.arange(0, ROWS)
        rows = tl.load(blocks + batch * slots + bucket % slots) + within
        real = (within < BLOCK) | (BLOCK % ROWS == 0)  # which folds to a constant if it can
        k_tile = load(k, batch, lane * (HEADS // LANES) // GROUP, rows, real)
        v_tile = load(v, batch, lane * (HEADS // LANES) // GROUP, rows, real)
        dk_tile, dv_tile = zeros(k, ROWS), zeros(v, ROWS)
        for first in range(start, stop, STEP):
            reader = tl.load(entries + first + tl.arange(0, STEP))
            there = reader >= 0
            index, head = unpack(reader, batch, queries, HEADS)
            readers = load(q, batch, head, index, there), load(d_out, batch, head, index, there)
            readers += load_summary(summary + reader, there)
            dk_tile, dv_tile, d_scores = _absorb_queries(
                dk_tile, dv_tile, k_tile, v_tile, readers, real[:, None], scale
            )
            dq_tile = accumulate(zeros(q, STEP), tl.trans(d_scores), k_tile)
            add_atomically(dq, batch, head, index, there, scaled(dq_tile, scale))
        store(dk, batch, lane, rows, real, scaled(dk_tile, scale))
        store(dv, batch, lane, rows, real, dv_tile)
