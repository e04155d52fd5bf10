"""The choice of blocks: scoring fused with top-k.

Scores have float32's precision at the speed of half precision: a summary is split into three
half-precision terms that sum to it, and their products with a query are exact in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Operands, Ranking
from zoo.kernels.triton_backend.launch import Launch, tilings_for
from zoo.kernels.triton_backend.sweep import place
from zoo.kernels.triton_backend.tiles import inlined, inner, load, matrix


def top_blocks(x: Ranking) -> Tensor:
    (batch, queries, heads, _), kv_heads = x.q.shape, x.summaries.size(2)
    numbers = x.q.new_empty(batch, queries, heads, x.picks, dtype=torch.int32)
    terms = _terms(x.summaries, x.q.dtype)
    bounds = (bound.contiguous() for bound in x.candidates())
    # It is tiled and tuned like attention over the summaries.
    like = Operands(x.q, x.summaries, x.summaries, block_size=x.size)
    Launch(
        _top_blocks,
        (matrix(x.q), matrix(terms.flatten(2, 3)), *bounds, numbers, queries),
        {"HEADS": heads, "GROUP": heads // kv_heads, "TERMS": terms.size(3)}
        | {"PICKS": x.picks, "PADDED_PICKS": max(triton.next_power_of_2(x.picks), 2)},
        lambda rows: batch * heads * triton.cdiv(queries, rows),
        tilings_for("top_blocks", like),
    ).run(x.q.device, like)
    return numbers


def _terms(summaries: Tensor, dtype: torch.dtype) -> Tensor:
    """`[B, slots, G, terms, width]` in `dtype`, largest term first."""
    if dtype == torch.float32:
        return summaries[:, :, :, None]
    terms = [summaries.to(dtype)]
    for _ in range(2):
        summaries = summaries - terms[-1]
        terms.append(summaries.to(dtype))
    return torch.stack(terms, dim=3)


@triton.jit(do_not_specialize=["queries"])
def _top_blocks(
    q, summaries, firsts, ends, numbers, queries,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TERMS: tl.constexpr,
    PICKS: tl.constexpr, PADDED_PICKS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, rows, real = place(queries, HEADS, ROWS, LAST_FIRST=True)
    q_tile = load(q, batch, head, rows, real)
    query = batch * queries + tl.minimum(rows, queries - 1)  # padding copies the last query
    low, high = tl.load(firsts + query), tl.load(ends + query)
    stop = tl.max(high)

    best = tl.full((ROWS, PADDED_PICKS), -float("inf"), tl.float32)
    winners = tl.full((ROWS, PADDED_PICKS), -1, tl.int32)
    ranks = tl.broadcast_to(tl.arange(0, PADDED_PICKS)[None, :], (ROWS, PADDED_PICKS))
    for first in range(tl.min(low), stop, STEP):
        slot = first + tl.arange(0, STEP)
        scores = _score(q_tile, summaries, batch, head // GROUP, slot, slot < stop, TERMS)
        # Only scores above a row's worst pick so far matter, and later tiles have few of those.
        worst = tl.max(tl.where(ranks == PICKS - 1, best, -float("inf")), 1)
        earlier = (slot[None, :] >= low[:, None]) & (slot[None, :] < high[:, None])
        contends = earlier & (scores > worst[:, None])
        scores = tl.where(contends, scores, -float("inf"))
        for _ in range(tl.minimum(tl.max(tl.sum(contends.to(tl.int32), 1)), PICKS)):
            score = tl.max(scores, 1)[:, None]
            winner = tl.min(tl.where(scores == score, slot[None, :], stop), 1)[:, None]
            scores = tl.where(slot[None, :] == winner, -float("inf"), scores)
            best, winners, ranks = _insert(best, winners, ranks, score, winner, PADDED_PICKS)

    number = tl.where(winners >= 0, winners - low[:, None], -1)
    here = ((batch * queries + rows) * HEADS + head) * PICKS
    tl.store(numbers + here[:, None] + ranks, number, real[:, None] & (ranks < PICKS))


@inlined
def _score(q, summaries, batch, kv_head, slots, real, TERMS: tl.constexpr):
    """`[q | q | q] · [the summaries' terms]`, with the smallest term first."""
    repeated, terms = (), ()
    for term in tl.static_range(TERMS):
        repeated += q
        terms = load(summaries, batch, kv_head * TERMS + term, slots, real) + terms
    return inner(repeated, terms)


@inlined
def _insert(best, winners, ranks, score, winner, PADDED_PICKS: tl.constexpr):
    """Add one candidate to each row's unsorted top-k, in place of its worst. Ties rank later."""
    rank = tl.sum((best >= score).to(tl.int32), 1)[:, None]
    ranks += (ranks >= rank).to(tl.int32)
    free = ranks == PADDED_PICKS
    return tl.where(free, score, best), tl.where(free, winner, winners), tl.where(free, rank, ranks)
