"""The interface of a dense kernel, on which windows, documents and chosen blocks are built."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.call import Upstream, widen

HUGE = 1e30  # a log-sum-exp that leaves padding no weight, without the NaNs of infinity

Mask = bool | Tensor
"""True for causal attention with as many queries as keys, False for no mask, or `[B or 1, T, S]`
to add to the scores. A tensor hides keys with minus infinity, but never a query's own token.
"""

Dense = Callable[[Tensor, Tensor, Tensor, Mask, float], tuple[Tensor, Tensor]]
"""`(q, k, v, mask, scale) -> (out, lse)`, in the layouts of `Operands`."""

DenseBackward = Callable[[Tensor, Tensor, Tensor, Upstream, Mask, float], list[Tensor]]
"""`(q, k, v, upstream, mask, scale) -> [dq, dk, dv]`."""


def with_lse_gradient(backward: DenseBackward) -> DenseBackward:
    """Add the log-sum-exp's gradient to a library's backward pass, which takes only `d_out`.

    There dS = P (d_out · v - d_out · out), and it should be P (d_out · v - d_out · out + d_lse).
    Nothing else reads `out`, so it is changed until `d_out · out` has fallen by `d_lse`.
    """

    def extended(
        q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, mask: Mask, scale: float
    ) -> list[Tensor]:
        out, lse, d_out, d_lse = upstream
        if d_lse is None:
            return backward(q, k, v, upstream, mask, scale)
        if (moved := _shifted_output(out, d_out, d_lse)) is not None:
            return backward(q, k, v, Upstream(moved, lse, d_out), mask, scale)
        # A new column always works: 0 in the values, -1 in `out` and `d_lse` in `d_out`.
        # Eight are added, so that widths which were equal, or multiples of 8, stay so.
        qk_dim, v_dim = q.size(3), v.size(3)
        out, d_out = F.pad(out, (0, 8), value=-1), F.pad(d_out, (0, 8))
        d_out[..., v_dim] = d_lse
        q, k = (widen(t, qk_dim + 8) if qk_dim == v_dim else t for t in (q, k))
        dq, dk, dv = backward(q, k, widen(v, v_dim + 8), Upstream(out, lse, d_out), mask, scale)
        return [dq[..., :qk_dim], dk[..., :qk_dim], dv[..., :v_dim]]

    return extended


def _shifted_output(out: Tensor, d_out: Tensor, d_lse: Tensor) -> Tensor | None:
    """`out`, moved along `d_out` until their product has fallen by `d_lse`.

    None if some `d_out` is nearly zero, or on a GPU, where finding that out would stall it.
    """
    if not out.is_cpu or out.dtype == torch.float16:
        return None
    squares = torch.linalg.vector_norm(d_out, dim=-1, dtype=d_lse.dtype).square()
    if not ((squares > 1e-30 * d_lse.abs().clamp(min=1)) | (d_lse == 0)).all():
        return None
    steps = d_lse / squares.clamp(min=1e-30)
    return torch.addcmul(out, d_out, steps[..., None], value=-1).to(out.dtype)
