"""Join a decoding step's partial results: a softmax over their log-sum-exps weighs them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton_backend.launch import Launch
from zoo.kernels.triton_backend.softmax import (
    empty_total_and_max,
    normaliser_and_lse,
    online_softmax,
)
from zoo.kernels.triton_backend.tilings import Tiling

# A few columns to a program, so that even one row's few heads spread over the card.
_TILING = Tiling(32, 128, 4, 1)


def merge(partial_out: Tensor, partial_lse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From contiguous `[B, H, parts, width]` and `[B, H, parts]`."""
    batch, heads, parts, width = partial_out.shape
    out = partial_out.new_empty(batch, heads, width, dtype=dtype)
    lse = partial_lse.new_empty(batch, heads)
    Launch(
        _merge,
        (partial_out, partial_lse, out, lse, parts),
        {"WIDTH": width},
        lambda columns: batch * heads * triton.cdiv(width, columns),
        [_TILING],
    ).run(out.device)
    return out, lse


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partial_out, partial_lse, out, lse, parts,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`ROWS` columns of one head's output."""
    TILES: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    head = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    values = tl.full((ROWS,), 0.0, tl.float32)
    total, running_max = empty_total_and_max(1)
    for first in range(0, parts, STEP):
        part = first + tl.arange(0, STEP)[:, None]
        here, there = head * parts + part, part < parts
        scores = tl.load(partial_lse + here, there)
        tile = tl.load(partial_out + here * WIDTH + columns, there & (columns < WIDTH), other=0.0)
        weights, rescale, total, running_max = online_softmax(
            total, running_max, scores, there, 1.0, 0
        )
        values = values * rescale + tl.sum(weights * tile, 0)

    factor, whole_lse = normaliser_and_lse(total, running_max)
    tl.store(out + head * WIDTH + columns, values * factor, columns < WIDTH)
    if tl.program_id(0) % TILES == 0:
        tl.store(lse + head + tl.arange(0, 1), whole_lse)
