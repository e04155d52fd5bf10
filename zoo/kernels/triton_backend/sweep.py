"""Which tile of queries a program holds, and which tiles of keys it loops over, or the reverse.

Causality, documents, windows and a routed query's own block all come to one rule: each row that a
program holds meets an interval `[low, high)` of the other side. Tiles outside every row's interval
are skipped, and tiles inside all of them, the *clear* ones, are not masked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Operands
from zoo.kernels.triton_backend.tiles import inlined
from zoo.kernels.triton_backend.tilings import NARROWEST

_HEADS_AT_ONCE = tl.constexpr(8)


def first_keys(x: Operands) -> Tensor | None:
    """`Operands.first_keys`, or None if that is always key 0."""
    if x.positions is None and not x.block_size and not x.window:
        return None
    return x.first_keys().contiguous()


def reader_ends(firsts: Tensor | None) -> Tensor | None:
    """`[B, S]`: for each key, the token after the last whose `first_keys` reaches back to it."""
    if firsts is None:
        return None
    token = torch.arange(firsts.size(1), dtype=firsts.dtype, device=firsts.device)
    return torch.searchsorted(firsts, token.repeat(len(firsts), 1), right=True, out_int32=True)


@inlined
def place(length, HEADS: tl.constexpr, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr):
    """This program's batch entry, head and rows, and which of the rows are real.

    A few heads run at a time, so that their keys stay in the L2 cache, and their longest sweeps
    start first, so that the launch does not end by waiting for one.
    """
    tiles = (length + ROWS - 1) // ROWS
    first = tl.program_id(0) // (tiles * _HEADS_AT_ONCE) * _HEADS_AT_ONCE
    together = tl.minimum(tl.num_programs(0) // tiles - first, _HEADS_AT_ONCE)
    turn = tl.program_id(0) - first * tiles
    sequence, tile = first + turn % together, turn // together
    if LAST_FIRST:
        tile = tiles - 1 - tile
    rows = tile * ROWS + tl.arange(0, ROWS)
    return (sequence // HEADS).to(tl.int64), sequence % HEADS, rows, rows < length


@inlined
def keys_of(rows, firsts, batch, queries, keys):
    """The interval of keys that each query reads. Padding copies the last query's."""
    token = tl.minimum(rows, queries - 1) + keys - queries
    low = token * 0
    if firsts is not None:
        low = tl.load(firsts + batch * keys + token)
    return low, token + 1


@inlined
def queries_of(rows, ends, batch, queries, keys):
    """The interval of queries that read each key. Padding copies the last key's."""
    token = tl.minimum(rows, keys - 1)
    end = token * 0 + keys
    if ends is not None:
        end = tl.load(ends + batch * keys + token)
    return tl.maximum(token + queries - keys, 0), tl.maximum(end + queries - keys, 0)


@inlined
def span(low, high, STEP: tl.constexpr):
    """Where the sweep starts and stops, where its clear tiles start, and how far they run."""
    start, stop = tl.min(low), tl.max(high)
    clear_start = start + (tl.max(low) - start + STEP - 1) // STEP * STEP
    return start, stop, clear_start, tl.maximum(tl.min(high) - clear_start, 0) // STEP * STEP


@triton.constexpr_function
def _tile_length(step, masked):
    """Masks take registers, so masked tiles are half as long as clear ones."""
    return max(step // 2, NARROWEST) if masked else step


@inlined
def count(sweep, STEP: tl.constexpr, MASKED: tl.constexpr):
    """How many masked tiles the sweep has, or how many clear ones."""
    start, stop, _, clear = sweep
    LENGTH: tl.constexpr = _tile_length(STEP, MASKED)
    return ((stop - start - clear if MASKED else clear) + LENGTH - 1) // LENGTH


@inlined
def streamed(sweep, tile, low, high, STEP: tl.constexpr, MASKED: tl.constexpr):
    """The indices of one of those tiles, which of them are real, and which rows meet them."""
    start, stop, clear_start, clear = sweep
    LENGTH: tl.constexpr = _tile_length(STEP, MASKED)
    if MASKED:
        first = start + tile * LENGTH
        index = tl.where(first < clear_start, first, first + clear) + tl.arange(0, LENGTH)
        real = index < stop
        visible = (index[None, :] >= low[:, None]) & (index[None, :] < high[:, None])
    else:  # constant masks compile to nothing
        index = clear_start + tile * LENGTH + tl.arange(0, LENGTH)
        real = tl.full((LENGTH,), 1, tl.int1)
        visible = real[None, :]
    return index, real, visible
