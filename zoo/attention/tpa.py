"""Tensor Product Attention, arXiv 2501.06425.

Each of q, k and v is a product of two factors of rank `R`, which both depend on the token:

    A = Wa x as [H, R]      B = Wb x as [R, h]      heads = A B / R

RoPE rotates `B` for q and k. Cache: the factors of k and v, 2R(H + h).
"""

import math
from typing import Self

from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import Attention, any_order, linear, split_heads
from zoo.attention.division import by_head, undivided
from zoo.attention.keys import Factored, whole
from zoo.attention.rope import require_even
from zoo.attention.sharding import keep_outputs, share
from zoo.attention.site import Site
from zoo.attention.strategy import State
from zoo.errors import require_positive


class TPA(Attention):
    """Tensor Product Attention.

    Args:
        q_rank: Rank of the queries.
        kv_rank: Rank of the keys, and of the values.
    """

    paper = "arXiv 2501.06425"

    def __init__(self, site: Site, q_rank: int = 6, kv_rank: int = 2) -> None:
        require_positive(**{"attention_args.q_rank": q_rank, "attention_args.kv_rank": kv_rank})
        require_even("head_dim", site.head_dim)
        super().__init__(site, qk_dim=site.head_dim, v_dim=site.head_dim)
        self.q = Factors(site, q_rank)
        self.k = Factors(site, kv_rank)
        self.v = Factors(site, kv_rank)

    def init_weights(self) -> None:
        d, heads, h = self.site.d_model, self.site.n_heads, self.site.head_dim
        for factors in (self.q, self.k, self.v):
            a_bound = math.sqrt(6 / (factors.rank * (heads + d)))
            b_bound = math.sqrt(6 / (h * (factors.rank + d)))
            nn.init.uniform_(factors.a.weight, -a_bound, a_bound)
            nn.init.uniform_(factors.b.weight, -b_bound, b_bound)

    def project(self, x: Tensor, ctx: Context) -> tuple[Tensor, State]:
        (q_a, q_b), (k_a, k_b), (v_a, v_b) = self.q(x), self.k(x), self.v(x)
        state = {"k_a": k_a, "k_b": ctx.rope(k_b), "v_a": v_a, "v_b": v_b}
        return whole(Factored(q_a, ctx.rope(q_b))), state

    @any_order
    def mix(self, q: Tensor, state: State, ctx: Context) -> Tensor:
        k, v = Factored(state["k_a"], state["k_b"]), Factored(state["v_a"], state["v_b"])
        return ctx.attend(q, k, v, scale=self.scale)

    def shard(self, rank: int, ranks: int) -> Self:
        heads = share(self.site.n_heads, rank, ranks)
        layer = self.copy_for_heads(heads)
        for factors in (layer.q, layer.k, layer.v):
            keep_outputs(factors.a, heads, factors.rank)
        return layer


class Factors(nn.Module):
    """The two projections behind q, k or v."""

    def __init__(self, site: Site, rank: int) -> None:
        super().__init__()
        self.rank, self.head_dim = rank, site.head_dim
        self.a = undivided(linear(site.d_model, site.n_heads * rank))
        self.b = by_head(linear(site.d_model, rank * site.head_dim), site.head_dim)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A / R and B."""
        return split_heads(self.a(x), self.rank) / self.rank, split_heads(self.b(x), self.head_dim)
