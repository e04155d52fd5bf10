"""Turn each query's choice of blocks into each block's list of queries, on the device.

A counting sort groups the pairs by bucket, so that a block of keys meets dense tiles of queries.

    reader    one head of one query: a flat index into [B, T, H]
    pair      a reader with one of its picks: a flat index into `chosen`, [B, T, H, picks]
    lane      consecutive query heads that share a key head
    bucket    the pairs of one row and lane that chose the same block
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

_DEALT_AT_ONCE = 1024
_INT32_ROOM = 2**31 - _DEALT_AT_ONCE


class Plan(NamedTuple):
    entries: Tensor  # grouped by bucket, with -1 in the gaps
    starts: Tensor  # [buckets]: multiples of TALLEST, so that no tile spans two buckets
    stops: Tensor  # [buckets]


def any_chosen(x: Operands) -> Tensor | None:
    """`x.chosen`, contiguous, unless the shapes show that it can name no block."""
    if x.chosen is None or not x.chosen.numel() or x.k.size(1) <= x.block_size:
        return None
    return x.chosen.contiguous()


def plan_routes(x: Operands, chosen: Tensor, lanes: int, *, list_pairs: bool) -> Plan:
    """Each bucket's pairs, or only their readers. Every size follows from the shapes alone."""
    batch, queries, heads, picks = chosen.shape
    slots, divisor = x.k.size(1) // x.block_size, 1 if list_pairs else picks
    buckets = batch * lanes * slots
    room = (chosen.numel() // TALLEST + min(buckets, chosen.numel())) * TALLEST
    sizes = {"HEADS": heads, "LANES": lanes, "PICKS": picks, "BLOCK": x.block_size}

    def deal(cursors: Tensor, entries: Tensor | None) -> None:
        Launch(
            _deal,
            (chosen, cursors, entries, queries, slots),
            sizes | {"DIVISOR": divisor},
            lambda rows: batch * triton.cdiv(queries * heads * picks, rows),
            [Tiling(_DEALT_AT_ONCE, 0, 4, 1)],
        ).run(chosen.device)

    counts = chosen.new_zeros(buckets, dtype=_counting_to(room))
    deal(counts, None)
    padded = (counts + (TALLEST - 1)) & -TALLEST
    starts = padded.cumsum(0, dtype=counts.dtype) - padded
    stops = starts.clone()
    entries = chosen.new_full((room,), -1, dtype=_counting_to(chosen.numel() // divisor))
    deal(stops, entries)
    return Plan(entries, starts, stops)


def _counting_to(count: int) -> torch.dtype:
    return torch.int32 if count < _INT32_ROOM else torch.int64


@inlined
def unpack(readers, batch, queries, HEADS: tl.constexpr):
    """The query and the head of readers that lie in this batch entry."""
    return readers // HEADS - (batch * queries).to(readers.dtype), readers % HEADS


@triton.jit(do_not_specialize=["queries", "slots"])
def _deal(
    chosen, cursors, entries, queries, slots,
    HEADS: tl.constexpr, LANES: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
    DIVISOR: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A counting sort's pass: count each bucket's pairs or, given `entries`, also place them."""
    size = queries.to(cursors.dtype.element_ty) * (HEADS * PICKS)
    programs = (size + ROWS - 1) // ROWS
    batch = tl.program_id(0) // programs
    index = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)
    pair = batch * size + index
    start = tl.load(chosen + pair, index < size, other=-1)
    lane = index // PICKS % HEADS // (HEADS // LANES)
    bucket = (batch * LANES + lane) * slots + start // BLOCK
    place = tl.atomic_add(cursors + bucket, 1, start >= 0, sem="relaxed")
    if entries is not None:
        tl.store(entries + place, pair // DIVISOR, start >= 0)
