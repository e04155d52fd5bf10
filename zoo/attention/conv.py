"""A short causal convolution, as in Canon layers (Allen-Zhu, Physics of Language Models 4.1)."""

import torch
from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.kernels import depthwise


class ShortConv(nn.Module):
    """Each column of `[batch, time, width]` as a weighted sum of its last `taps` values.

    Args:
        name: The name under which the cache keeps its past inputs.
        width: The number of columns.
        taps: The tokens that it sees, the present one first.
    """

    def __init__(self, name: str, width: int, taps: int = 4) -> None:
        super().__init__()
        self.name, bound = name, taps**-0.5
        # Vectors, so that neither weight decay nor Muon takes a filter for a matrix.
        self.taps = nn.ParameterList(
            torch.empty(width).uniform_(-bound, bound) for _ in range(taps)
        )

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        present, *past = self.taps
        if not ctx.packed and depthwise.serves(x):
            filters = torch.stack([*reversed(past), present], dim=1).to(x.dtype)
            return depthwise.convolve(ctx.with_past(self.name, x, len(past)), filters)
        out = x * present
        for tap, delayed in zip(past, ctx.lookback(self.name, x, len(past)), strict=True):
            out = out.addcmul(delayed, tap)
        return out.to(x.dtype)
