"""Multi-matrix Factorization Attention, arXiv 2412.19255.

One wide key and value, of width `w`, serve all heads, and the queries are low-rank:

    attend(rope(Wq₂ norm(Wq₁ x)), rope(Wk x), Wv x)

Cache: 2w.
"""

from typing import Self

from torch import Tensor

from zoo.attention.context import Context
from zoo.attention.contract import Attention, linear, split_heads
from zoo.attention.division import by_head, undivided
from zoo.attention.norm import RMSNorm
from zoo.attention.original import Original
from zoo.attention.rope import require_even
from zoo.attention.sharding import keep_outputs, share
from zoo.attention.site import Site
from zoo.attention.sizes import multiple_of_8, option
from zoo.attention.strategy import State


class MFA(Attention):
    """Multi-matrix Factorization Attention.

    Args:
        width: Width of each head. Default: 2 * head_dim.
        q_rank: Rank of the query projection. Default: 2 * d_model / 3.
    """

    paper = "arXiv 2412.19255"

    def __init__(self, site: Site, width: int | None = None, q_rank: int | None = None) -> None:
        d, w = site.d_model, option("width", width, 2 * site.head_dim)
        q_rank = option("q_rank", q_rank, multiple_of_8(2 * d / 3))
        require_even("attention_args.width", w)
        super().__init__(site, qk_dim=w, v_dim=w)
        self.width = w
        self.q_down = undivided(linear(d, q_rank))
        self.q_norm = RMSNorm(q_rank)
        self.q_up = by_head(linear(q_rank, site.n_heads * w), w)
        self.k = by_head(linear(d, w), w)
        self.v = by_head(linear(d, w), w)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        q = self.q_up(self.q_norm(self.q_down(x)))
        q, k, v = (split_heads(t, self.width) for t in (q, self.k(x), self.v(x)))
        return ctx.rope(q), {"k": ctx.rope(k), "v": v}

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer = self.copy_for_heads(heads)
        keep_outputs(layer.q_up, heads, self.width)
        return layer

    def start_from(self, original: Original) -> None:
        if original.heads is None:
            return
        heads = original.regroup(1, self.width, self.width if self.site.rope else 0)
        queries = heads.q.flatten(0, 1) / self.scale
        self.q_up.weight.copy_(original.queries_through(queries, self.q_down, self.q_norm))
        self.k.weight.copy_(heads.k[0])
        self.v.weight.copy_(heads.v[0])
        self.output.weight.copy_(heads.joined_output)
