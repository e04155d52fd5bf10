"""Multi-Head, Multi-Query and Grouped-Query Attention.

arXiv 1706.03762, 1911.02150 and 2305.13245. With `g` key heads (`H`, 1, or in between):

    attend(rope(Wq x), rope(Wk x), Wv x)

Cache: 2gh.
"""

from typing import Self

from torch import Tensor

from zoo.attention.context import Context, State
from zoo.attention.contract import Attention, Site, linear, split_heads
from zoo.attention.rope import require_even
from zoo.attention.sharding import keep_outputs, serving, share
from zoo.attention.sizes import key_heads


class GQA(Attention):
    """Grouped-Query Attention.

    Args:
        kv_heads: Key and value heads. Default: the largest divisor of n_heads up to n_heads / 4.
    """

    paper = "arXiv 2305.13245"

    def __init__(self, site: Site, kv_heads: int | None = None) -> None:
        d, h, g = site.d_model, site.head_dim, key_heads(site, kv_heads)
        require_even("head_dim", h)
        super().__init__(site, qk_dim=h, v_dim=h)
        self.head_dim, self.per_group = h, site.n_heads // g
        self.q = linear(d, site.n_heads * h)
        self.k = linear(d, g * h)
        self.v = linear(d, g * h)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q, k, v = (split_heads(w(x), self.head_dim) for w in (self.q, self.k, self.v))
        return ctx.rope(q), {"k": ctx.rope(k), "v": v}

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer, groups = self.copy_for_heads(heads), serving(heads, self.per_group)
        for weights, kept in ((layer.q, heads), (layer.k, groups), (layer.v, groups)):
            keep_outputs(weights, kept, self.head_dim)
        return layer


class MHA(GQA):
    """Multi-Head Attention."""

    paper = "arXiv 1706.03762"

    def __init__(self, site: Site) -> None:
        super().__init__(site, kv_heads=site.n_heads)


class MQA(GQA):
    """Multi-Query Attention."""

    paper = "arXiv 1911.02150"

    def __init__(self, site: Site) -> None:
        super().__init__(site, kv_heads=1)
