"""DeepSeek Sparse Attention, arXiv 2512.02556: a router that chooses single tokens.

An indexer has a few queries `u` with signed weights `w = Ww x`, and one key `κ = LayerNorm(Wk x)`.
The queries come from MLA's query latent, or from `x`. RoPE turns the first columns of `u` and `κ`.

    I(t, s) = Σ over j of w_j(t) · relu(u_j(t) · κ(s)) / √(heads · width)

All heads read the same `top_k` tokens. The indexer learns only from KL(attention ‖ softmax(I)).

Cache: the attention layer's own, and `κ` for each token.
"""

from typing import Any, Self

from torch import Tensor, nn

from zoo.attention.context import Context
from zoo.attention.contract import linear, split_heads
from zoo.attention.division import by_head, undivided
from zoo.attention.indexing import Index
from zoo.attention.keys import Read, Tokens
from zoo.attention.router import Router, RouterSite
from zoo.attention.sizes import option
from zoo.attention.strategy import State
from zoo.errors import ZooError
from zoo.kernels import Routing


class DSA(Router):
    """DeepSeek Sparse Attention's indexer.

    Args:
        heads: The indexer's query heads. Default: n_heads / 2, and at least 4.
        width: Width of the indexer's queries and key. Default: head_dim.
        rope_dim: The columns that RoPE turns. Default: as in the attention, and at most half.
    """

    paper = "arXiv 2512.02556"

    def __init__(
        self,
        site: RouterSite,
        routing: Routing,
        heads: int | None = None,
        width: int | None = None,
        rope_dim: int | None = None,
    ) -> None:
        super().__init__(site, routing)
        if routing.block_size != 1:
            raise ZooError("dsa chooses top_k single tokens, so routing.block_size must be 1.")
        heads = option("heads", heads, max(4, site.n_heads // 2), "routing.router_args")
        self.width = option("width", width, site.head_dim, "routing.router_args")
        half = min(site.rope_dim, max(2, self.width // 4 * 2))
        self.rope_dim = option("rope_dim", rope_dim, half, "routing.router_args")
        self.q = by_head(linear(site.query_latent_dim, heads * self.width), self.width)
        self.k = by_head(linear(site.d_model, self.width), self.width)
        self.k_norm = nn.LayerNorm(self.width, eps=1e-6)
        self.weights = undivided(linear(site.d_model, heads))

    @classmethod
    def defaults_for(cls, seq_len: int | None) -> dict[str, Any]:
        tokens = {} if seq_len is None else {"top_k": min(2048, max(16, seq_len // 8))}
        return {"block_size": 1, "warmup": 0.01, **tokens}

    def project(self, x: Tensor, ctx: Context) -> tuple[Any, State]:
        x = x.detach()
        u = split_heads(self.q(ctx.query_latent(x).detach()), self.width)
        kappa = self.k_norm(self.k(x))[:, :, None].to(u.dtype)
        u, kappa = (ctx.rope(heads, first=self.rope_dim) for heads in (u, kappa))
        return (u, self.weights(x)), {"k": kappa}

    def choose(self, q: Any, state: State, read: Read, ctx: Context) -> Tokens:
        index = Index(weighted_relu, state["k"], q)
        chosen = ctx.top_keys(index, self.top_k)
        ctx.train_index("indexer", index, read._replace(chosen=chosen))
        return chosen

    def shard(self, rank: int, ranks: int) -> Self:
        return self  # one choice serves all heads


def weighted_relu(kappa: Tensor, u: Tensor, w: Tensor) -> Tensor:
    """The index scores I, as `[batch, queries, 1, keys]`."""
    _, queries, heads, width = u.shape
    dots = (u.flatten(1, 2) @ kappa[:, :, 0].mT).relu_().unflatten(1, (queries, heads))
    return (w * (heads * width) ** -0.5)[:, :, None] @ dots
