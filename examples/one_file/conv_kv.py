"""GQA whose keys and values each gain a short causal convolution of themselves.

    k = rope(z + conv(z)) for z = Wk x,  and likewise v without RoPE

Cache: GQA's, and the last `taps - 1` inputs of the convolution.
"""

import torch
from torch import Tensor

import zoo


class ConvKV(zoo.attention.GQA):
    """GQA with a convolution on its keys and values.

    Args:
        taps: The tokens that the convolution sees.
    """

    def __init__(self, site: zoo.Site, kv_heads: int | None = None, taps: int = 4) -> None:
        super().__init__(site, kv_heads)
        self.conv = zoo.attention.ShortConv("kv", 2 * self.kv_heads * site.head_dim, taps)

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, zoo.State]:
        kv = torch.cat([self.k(x), self.v(x)], dim=-1)
        kv = kv + self.conv(kv, ctx)  # which calls ctx.lookback
        k, v = zoo.attention.split_heads(kv, self.head_dim).chunk(2, dim=2)
        q = zoo.attention.split_heads(self.q(x), self.head_dim)
        return ctx.rope(q), {"k": ctx.rope(k), "v": v}
