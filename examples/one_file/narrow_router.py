"""A router that learns to rank blocks as MoBA does, from one narrow summary of each.

    I(t, block) = u(t) · mean(κ over the block),  with u = Wu x for each head, and one κ = Wκ x

Its loss is the cross-entropy of softmax(I) against p, the softmax of MoBA's scores. That is
logsumexp(I) - u · Σ p mean(κ), so no matrix of scores is ever held. Cache: a summary of each block.
"""

from typing import Any

from torch import Tensor, nn

import zoo


class NarrowRouter(zoo.Router):
    """Ranks blocks by narrow, learned summaries.

    Args:
        width: Width of a block's summary.
    """

    def __init__(
        self, site: zoo.attention.RouterSite, routing: zoo.kernels.Routing, width: int = 8
    ) -> None:
        super().__init__(site, routing)
        self.width = width
        self.index = zoo.by_head(nn.Linear(site.d_model, (site.n_heads + 1) * width, False), width)

    def project(self, x: Tensor, ctx: zoo.Context) -> tuple[Any, zoo.State]:
        heads = ctx.rope(zoo.attention.split_heads(self.index(x.detach()), self.width))
        u, kappa = heads.tensor_split([-1], dim=2)
        return (u, ctx.pool("summaries", self.block_size, lambda k: k.mean(dim=2), kappa)), {}

    def choose(
        self, q: Any, state: zoo.State, read: zoo.attention.Read, ctx: zoo.Context
    ) -> zoo.kernels.Blocks:
        (u, summaries), size = q, self.block_size
        u = u.repeat(1, 1, read.q.size(2) // u.size(2), 1)  # MLRA's branches repeat the heads
        if ctx.losses is not None:
            means = ctx.mean_keys(read, size).to(u.dtype)
            values = summaries.expand(-1, -1, means.size(2), -1)
            expected, _ = ctx.attend_pooled(read.q.detach(), means, values, size, scale=read.scale)
            _, lse = ctx.attend_pooled(u, summaries, summaries, size, scale=1.0)
            ctx.add_loss("ranking", (lse - (u * expected).sum(dim=-1)).where(lse.isfinite(), 0))
        return ctx.top_blocks(u, summaries, size, self.top_k - 1)
