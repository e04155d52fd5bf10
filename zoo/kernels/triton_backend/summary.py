"""The two numbers that the backward pass keeps of each query's softmax.

They are its log-sum-exp in base 2 and `delta = out · d_out - d_lse`, packed into one 64-bit word:
routed kernels gather them query by query, and one load costs half as much as two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.call import Upstream
from zoo.kernels.triton_backend.launch import Launch
from zoo.kernels.triton_backend.softmax import LOG2_E
from zoo.kernels.triton_backend.sweep import place
from zoo.kernels.triton_backend.tiles import Matrix, inlined, load, matrix
from zoo.kernels.triton_backend.tilings import Tiling


def summarise(upstream: Upstream, d_out: Matrix) -> Tensor:
    """`[B, T, H, 1]` int64."""
    out, lse = upstream.out, upstream.lse.contiguous()
    d_lse = None if upstream.d_lse is None else upstream.d_lse.contiguous()
    batch, queries, heads = lse.shape
    summary = lse.new_empty(*lse.shape, 2)
    Launch(
        _summarise,
        (matrix(out), d_out, lse, d_lse, summary, queries),
        {"HEADS": heads},
        lambda rows: batch * heads * triton.cdiv(queries, rows),
        [Tiling(32, 0, 4, 1)],
    ).run(out.device)
    return summary.view(torch.int64)


@inlined
def load_summary(pointers, real):
    """`lse` and `delta`. Padding gets zeros, which with its zero `d_out` give no gradient."""
    word = tl.load(pointers, real, other=0)
    lse = word.to(tl.int32).to(tl.float32, bitcast=True)
    return lse, (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["queries"])
def _summarise(
    out, d_out, lse, d_lse, summary, queries,
    HEADS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, rows, real = place(queries, HEADS, ROWS, LAST_FIRST=False)
    out_tile, d_out_tile = load(out, batch, head, rows, real), load(d_out, batch, head, rows, real)
    delta = tl.full((ROWS,), 0.0, tl.float32)
    for i in tl.static_range(len(out)):
        delta += tl.sum(out_tile[i].to(tl.float32) * d_out_tile[i].to(tl.float32), 1)
    here = (batch * queries + rows) * HEADS + head
    if d_lse is not None:
        delta -= tl.load(d_lse + here, real, other=0.0)
    tl.store(summary + 2 * here, tl.load(lse + here, real) * LOG2_E, real)
    tl.store(summary + 2 * here + 1, delta, real)
