"""The forward pass.

With routing, `_chosen_forward` first attends to each block that a query chose (see `plan.py`).
`_forward` then starts each query's softmax from those partial results and sweeps its own block, as
it otherwise sweeps its document.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.operators import empty_results
from zoo.kernels.triton_backend.launch import Launch, key_matrix, query_matrix, tilings_for
from zoo.kernels.triton_backend.plan import any_chosen, plan_routes, unpack
from zoo.kernels.triton_backend.softmax import (
    LOG2_E,
    absorb_keys,
    absorb_result,
    empty_softmax,
    finished,
)
from zoo.kernels.triton_backend.sweep import count, first_keys, keys_of, place, span, streamed
from zoo.kernels.triton_backend.tiles import Matrix, load, matrix, store

_PARTIALS_PER_OUTPUT = 2  # how much memory the partial results may take, beside the output's
_FEW_PARTIALS = 2**25  # numbers: these are not worth another round of launches


def forward(x: Operands) -> tuple[Tensor, Tensor]:
    (out, lse), queries = empty_results(x.q, x.v), x.q.size(1)
    if x.chosen is None or not x.chosen.numel():
        _attend(x, out, lse)
        return out, lse

    # A stretch of queries at a time, so that memory does not grow with top-k.
    allowed = max(_PARTIALS_PER_OUTPUT * out.numel(), _FEW_PARTIALS)
    step = triton.cdiv(queries, triton.cdiv(out.numel() * x.chosen.size(3), allowed))
    for first in range(0, queries, step):
        now, seen = slice(first, first + step), slice(x.past + first + step)
        stretch = x._replace(
            q=x.q[:, now],
            k=x.k[:, seen],
            v=x.v[:, seen],
            k_shared=None if x.k_shared is None else x.k_shared[:, seen],
            positions=None if x.positions is None else x.positions[:, seen],
            chosen=x.chosen[:, now],
        )
        _attend(stretch, out[:, now], lse[:, now])
    return out, lse


def _attend(x: Operands, out: Tensor, lse: Tensor) -> None:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    chosen = any_chosen(x)
    picks = 0 if chosen is None else chosen.size(3)
    partials = (None, None) if chosen is None else _attend_chosen(x, chosen)
    inputs = query_matrix(x), key_matrix(x), matrix(x.v), first_keys(x), *partials
    Launch(
        _forward,
        (*inputs, matrix(out), lse, lse.stride(0), queries, keys, x.scale),
        {"HEADS": heads, "GROUP": heads // kv_heads, "PICKS": picks},
        lambda rows: batch * heads * triton.cdiv(queries, rows),
        tilings_for("forward", x),
    ).run(x.q.device, x)


def _attend_chosen(x: Operands, chosen: Tensor) -> tuple[Matrix, Tensor]:
    """Each pair's output and log-sum-exp. That of a pick left empty is minus infinity."""
    batch, queries, heads, picks = chosen.shape
    pairs = plan_routes(x, chosen, x.k.size(2), list_pairs=True).entries
    out = matrix(x.q.new_empty(batch, queries, heads * picks, x.v.size(3)))
    lse = x.q.new_full(chosen.shape, -torch.inf, dtype=torch.float32)
    inputs = query_matrix(x), key_matrix(x), matrix(x.v), chosen, pairs
    Launch(
        _chosen_forward,
        (*inputs, out, lse, queries, x.scale),
        {"HEADS": heads, "GROUP": heads // x.k.size(2), "PICKS": picks, "BLOCK": x.block_size},
        lambda rows: len(pairs) // rows,
        [tiling.within(step=x.block_size) for tiling in tilings_for("chosen_forward", x)],
    ).run(x.q.device, x)
    return out, lse


@triton.jit(do_not_specialize=["lse_stride", "queries", "keys"])
def _forward(
    q, k, v, firsts, partial_out, partial_lse, out, lse, lse_stride, queries, keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PICKS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, rows, real = place(queries, HEADS, ROWS, LAST_FIRST=True)
    softmax = empty_softmax(v, ROWS)
    if PICKS > 0:
        lse_of_picks = partial_lse + ((batch * queries + rows) * HEADS + head) * PICKS
        for pick in range(PICKS):
            part_lse = tl.load(lse_of_picks + pick, real, other=-float("inf"))
            part = load(partial_out, batch, head * PICKS + pick, rows, part_lse != -float("inf"))
            softmax = absorb_result(softmax, part, part_lse)

    q_tile = load(q, batch, head, rows, real)
    low, high = keys_of(rows, firsts, batch, queries, keys)
    sweep = span(low, high, STEP)
    for masked in tl.static_range(2):
        for tile in range(count(sweep, STEP, masked)):
            index, there, visible = streamed(sweep, tile, low, high, STEP, masked)
            k_tile = load(k, batch, head // GROUP, index, there)
            v_tile = load(v, batch, head // GROUP, index, there)
            softmax = absorb_keys(softmax, q_tile, k_tile, v_tile, visible, scale)

    out_tile, lse_tile = finished(softmax)
    store(out, batch, head, rows, real, out_tile)
    tl.store(lse + batch * lse_stride + rows.to(tl.int64) * HEADS + head, lse_tile / LOG2_E, real)


@triton.jit(do_not_specialize=["queries"])
def _chosen_forward(
    q, k, v, chosen, pairs, out, lse, queries, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One tile of pairs. They all chose the same block, so the first tells which."""
    pairs += tl.program_id(0).to(tl.int64) * ROWS
    leader = tl.load(pairs)
    if leader >= 0:
        batch = leader // (HEADS * PICKS) // queries
        kv_head = leader // PICKS % HEADS // GROUP
        start = tl.load(chosen + leader)
        pair = tl.load(pairs + tl.arange(0, ROWS))
        rows, head = unpack(pair // PICKS, batch, queries, HEADS)
        q_tile = load(q, batch, head, rows, pair >= 0)

        softmax = empty_softmax(v, ROWS)
        for offset in range(0, BLOCK, STEP):
            index = offset + tl.arange(0, STEP)
            there = (index < BLOCK) | (BLOCK % STEP == 0)  # which folds to a constant if it can
            k_tile = load(k, batch, kv_head, start + index, there)
            v_tile = load(v, batch, kv_head, start + index, there)
            softmax = absorb_keys(softmax, q_tile, k_tile, v_tile, there[None, :], scale)

        out_tile, lse_tile = finished(softmax)
        store(out, batch, pair % (HEADS * PICKS), rows, pair >= 0, out_tile)
        tl.store(lse + pair, lse_tile, pair >= 0)
