"""Turn each query's choice of blocks into each block's list of queries, on the device.

A *pair* is an index into the flattened `chosen`: one query head and one of its picks. A *bucket*
is one slot of one *lane*, a run of query heads that share a key head. A counting sort groups the
pairs by bucket, so that a block of keys meets dense tiles of queries.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.triton_backend.launch import Launch
from zoo.kernels.triton_backend.tiles import inlined
from zoo.kernels.triton_backend.tilings import TALLEST, Tiling

_INT32_ROOM = 2**31 - 1024  # less one tile of `_deal`


class Plan(NamedTuple):
    chosen: Tensor  # contiguous
    pairs: Tensor  # grouped by bucket, with -1 in the gaps
    starts: Tensor  # [buckets]: multiples of TALLEST, so that no tile of pairs spans two buckets
    stops: Tensor  # [buckets]


def plan_routes(x: Operands, lanes: int) -> Plan | None:
    """None if no query can have chosen a block. Every size follows from the shapes alone."""
    if x.chosen is None or not x.chosen.numel() or x.k.size(1) <= x.block_size:
        return None
    chosen = x.chosen.contiguous()
    batch, queries, heads, picks = chosen.shape
    slots = x.k.size(1) // x.block_size
    buckets = batch * lanes * slots
    room = (chosen.numel() // TALLEST + min(buckets, chosen.numel())) * TALLEST
    dtype = torch.int32 if room < _INT32_ROOM else torch.int64

    def deal(cursors: Tensor, pairs: Tensor | None) -> None:
        Launch(
            _deal,
            (chosen, cursors, pairs, queries, slots),
            {"HEADS": heads, "LANES": lanes, "PICKS": picks, "BLOCK": x.block_size},
            lambda rows: batch * triton.cdiv(queries * heads * picks, rows),
            [Tiling(1024, 0, 4, 1)],
        ).run(chosen.device)

    counts = chosen.new_zeros(buckets, dtype=dtype)
    deal(counts, None)
    padded = (counts + (TALLEST - 1)) & -TALLEST
    starts = padded.cumsum(0, dtype=dtype) - padded
    stops, pairs = starts.clone(), chosen.new_full((room,), -1, dtype=dtype)
    deal(stops, pairs)
    return Plan(chosen, pairs, starts, stops)


@inlined
def unpack(pairs, batch, queries, HEADS: tl.constexpr, PICKS: tl.constexpr):
    """The query and the head of pairs that lie in this batch entry."""
    rows = pairs // PICKS
    return rows // HEADS - (batch * queries).to(rows.dtype), rows % HEADS


@triton.jit(do_not_specialize=["queries", "slots"])
def _deal(
    chosen, cursors, pairs, queries, slots,
    HEADS: tl.constexpr, LANES: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Advance each pair's bucket's cursor and, given `pairs`, put the pair where it pointed."""
    size = queries.to(cursors.dtype.element_ty) * (HEADS * PICKS)
    programs = (size + ROWS - 1) // ROWS
    batch = tl.program_id(0) // programs
    index = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)
    pair = batch * size + index
    start = tl.load(chosen + pair, index < size, other=-1)
    lane = index // PICKS % HEADS // (HEADS // LANES)
    bucket = (batch * LANES + lane) * slots + start // BLOCK
    seat = tl.atomic_add(cursors + bucket, 1, start >= 0, sem="relaxed")
    if pairs is not None:
        tl.store(pairs + seat, pair, start >= 0)
