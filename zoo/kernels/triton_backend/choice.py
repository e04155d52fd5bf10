"""MoBA's choice of blocks: their mean keys, then scoring fused with top-k.

Scores have float32's precision at the speed of half precision: a mean is stored as three
half-precision terms that sum to it, and their products with a query are exact in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Operands, Routing
from zoo.kernels.routing import slot_starts
from zoo.kernels.triton_backend.launch import Launch, key_matrix, query_matrix, tilings_for
from zoo.kernels.triton_backend.sweep import first_keys, keys_of, place
from zoo.kernels.triton_backend.tiles import added, inlined, inner, load, store, zeros
from zoo.kernels.triton_backend.tilings import Tiling


def choose_blocks(x: Operands, routing: Routing) -> Tensor:
    (batch, queries, heads, width), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    block, picks = routing.block_size, routing.top_k - 1
    chosen = x.q.new_empty(batch, queries, heads, picks, dtype=torch.int32)
    if not picks or keys <= block:
        return chosen.fill_(-1)
    starts, slots = slot_starts(x.key_positions(), block).contiguous(), keys // block
    terms = 1 if x.q.dtype == torch.float32 else 3
    means = query_matrix(x, x.k.new_empty(batch, slots, kv_heads * terms, width))
    Launch(
        _block_means,
        (key_matrix(x), starts, means, slots),
        {"KV_HEADS": kv_heads, "BLOCK": block, "TERMS": terms},
        lambda _: batch * slots * kv_heads,
        [Tiling(0, 32, 8, 1).within(step=block)],
    ).run(x.q.device)
    sizes = {"HEADS": heads, "GROUP": heads // kv_heads, "BLOCK": block, "TERMS": terms}
    Launch(
        _top_blocks,
        (query_matrix(x), means, first_keys(x), chosen, queries, keys),
        sizes | {"PICKS": picks, "SEATS": max(triton.next_power_of_2(picks), 2)},
        lambda rows: batch * heads * triton.cdiv(queries, rows),
        tilings_for("top_blocks", x),
    ).run(x.q.device, x)
    return chosen


@triton.jit(do_not_specialize=["slots"])
def _block_means(
    k, starts, means, slots,
    KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, TERMS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    batch = slot // slots
    start = tl.maximum(tl.load(starts + slot), 0)  # no query scores a slot without a block
    sums = zeros(k, STEP)
    for offset in range(0, BLOCK, STEP):
        index = offset + tl.arange(0, STEP)
        sums = added(sums, load(k, batch, head, start + index, index < BLOCK))
    row = slot % slots + tl.arange(0, 1)
    for i in tl.static_range(len(k)):
        rest = tl.sum(sums[i], 0)[None, :] / BLOCK
        for term in tl.static_range(TERMS):
            rounded = rest.to(means[i].data.dtype.element_ty)
            store((means[i],), batch, head * TERMS + term, row, row >= 0, (rounded,))
            rest -= rounded.to(tl.float32)


@triton.jit(do_not_specialize=["queries", "keys"])
def _top_blocks(
    q, means, documents, chosen, queries, keys,
    HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, TERMS: tl.constexpr,
    PICKS: tl.constexpr, SEATS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, rows, real = place(queries, HEADS, ROWS, LAST_FIRST=True)
    q_tile = load(q, batch, head, rows, real)
    document, end = keys_of(rows, documents, batch, queries, keys)
    own_block = end - 1 - (end - 1 - document) % BLOCK
    # A document's blocks lie in consecutive slots.
    low, high = document // BLOCK, own_block // BLOCK
    stop = tl.max(high)

    best = tl.full((ROWS, SEATS), -float("inf"), tl.float32)
    winners = tl.full((ROWS, SEATS), -1, tl.int32)
    ranks = tl.broadcast_to(tl.arange(0, SEATS)[None, :], (ROWS, SEATS))
    for first in range(tl.min(low), stop, STEP):
        slot = first + tl.arange(0, STEP)
        scores = _score(q_tile, means, batch, head // GROUP, slot, slot < stop, TERMS)
        # Only what beats a row's last pick matters, and soon that is next to nothing.
        bar = tl.max(tl.where(ranks == PICKS - 1, best, -float("inf")), 1)
        earlier = (slot[None, :] >= low[:, None]) & (slot[None, :] < high[:, None])
        contends = earlier & (scores > bar[:, None])
        scores = tl.where(contends, scores, -float("inf"))
        for _ in range(tl.minimum(tl.max(tl.sum(contends.to(tl.int32), 1)), PICKS)):
            score = tl.max(scores, 1)[:, None]
            winner = tl.min(tl.where(scores == score, slot[None, :], keys), 1)[:, None]
            scores = tl.where(slot[None, :] == winner, -float("inf"), scores)
            best, winners, ranks = _seat(best, winners, ranks, score, winner, SEATS)

    start = tl.where(winners >= 0, winners * BLOCK + (document % BLOCK)[:, None], -1)
    here = ((batch * queries + rows) * HEADS + head) * PICKS
    tl.store(chosen + here[:, None] + ranks, start, real[:, None] & (ranks < PICKS))


@inlined
def _score(q, means, batch, kv_head, slots, real, TERMS: tl.constexpr):
    """`[q | q | q] · [the means' terms]`, with the smallest term first."""
    repeated, terms = (), ()
    for term in tl.static_range(TERMS):
        repeated += q
        terms = load(means, batch, kv_head * TERMS + term, slots, real) + terms
    return inner(repeated, terms)


@inlined
def _seat(best, winners, ranks, score, winner, SEATS: tl.constexpr):
    """Rank a newcomer after its equals, in the seat of whoever drops out. Nothing else moves."""
    rank = tl.sum((best >= score).to(tl.int32), 1)[:, None]
    ranks += (ranks >= rank).to(tl.int32)
    free = ranks == SEATS
    return tl.where(free, score, best), tl.where(free, winner, winners), tl.where(free, rank, ranks)
