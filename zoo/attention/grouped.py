"""Multi-Head, Multi-Query and Grouped-Query Attention.

arXiv 1706.03762, 1911.02150 and 2305.13245. With `g` key heads (`H`, 1, or in between):

    attend(rope(Wq x), rope(Wk x), Wv x)

Cache: 2gh.
"""

from typing import Self

from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention, split_heads
from zoo.attention.norm import RMSNorm
from zoo.attention.rope import require_even
from zoo.attention.sharding import keep_outputs, serving, share
from zoo.attention.site import Site
from zoo.attention.sizes import key_heads, option
from zoo.attention.strategy import State
from zoo.errors import ZooError


class GQA(Attention):
    """Grouped-Query Attention.

    Args:
        kv_heads: Key and value heads. Default: the largest divisor of n_heads up to n_heads / 4.
        qk_norm: RMS-norm each head of the queries and keys, before RoPE.
        rope_dim: How many of a head's first columns RoPE turns. Default: all.
        bias: Give the query, key and value projections a bias.
    """

    paper = "arXiv 2305.13245"

    def __init__(
        self,
        site: Site,
        kv_heads: int | None = None,
        qk_norm: bool = False,
        rope_dim: int | None = None,
        bias: bool = False,
    ) -> None:
        d, h, g = site.d_model, site.head_dim, key_heads(site, kv_heads)
        r = option("rope_dim", rope_dim, h)
        if r > h:
            raise ZooError(f"attention_args.rope_dim ({r}) must be at most head_dim ({h}).")
        if site.rope:
            require_even("head_dim" if rope_dim is None else "attention_args.rope_dim", r)
        super().__init__(site, qk_dim=h, v_dim=h, rope_dim=r)
        self.head_dim, self.kv_heads, self.per_group = h, g, site.n_heads // g
        self.q = nn.Linear(d, site.n_heads * h, bias)
        self.k = nn.Linear(d, g * h, bias)
        self.v = nn.Linear(d, g * h, bias)
        self.q_norm = RMSNorm(h, eps=site.norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(h, eps=site.norm_eps) if qk_norm else None

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q, k, v = (split_heads(w(x), self.head_dim) for w in (self.q, self.k, self.v))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (ctx.rope(heads, first=self.rope_dim) for heads in (q, k))
        return q, {"k": k, "v": v}

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer, groups = self.copy_for_heads(heads), serving(heads, self.per_group)
        for weights, kept in ((layer.q, heads), (layer.k, groups), (layer.v, groups)):
            keep_outputs(weights, kept, self.head_dim)
        layer.kv_heads = len(groups)
        return layer


class MHA(GQA):
    """Multi-Head Attention."""

    paper = "arXiv 1706.03762"

    def __init__(
        self, site: Site, qk_norm: bool = False, rope_dim: int | None = None, bias: bool = False
    ) -> None:
        super().__init__(site, site.n_heads, qk_norm, rope_dim, bias)


class MQA(GQA):
    """Multi-Query Attention."""

    paper = "arXiv 1911.02150"

    def __init__(
        self, site: Site, qk_norm: bool = False, rope_dim: int | None = None, bias: bool = False
    ) -> None:
        super().__init__(site, 1, qk_norm, rope_dim, bias)
